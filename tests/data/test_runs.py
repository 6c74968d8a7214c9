"""What a config and a stored run say about reading data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hyperjax as hj
from hyperjax import recipes
from hyperjax.data import Options, open_dataset, read_images
from hyperjax.training.config import packaged_configs, resolve
from hyperjax.training.workdir import Run, WorkFolder
from tests.data.formats import as_arrays, examples, two_splits, write_folder, write_image
from tests.data.refusals import refused

STORED = Path(__file__).parents[1] / "training" / "stored"
VERSION_1 = STORED / "version1"
GREY, LABELS = examples(12, (12, 12))
MEAN = (0.1, 0.2, 0.3)


def preprocessing_for(config, overrides, shape=(8, 6, 3)):
    options = resolve(resolve(config, overrides).to_dict()).data
    return open_dataset(as_arrays(two_splits(shape)), options).preprocessing


@pytest.mark.parametrize("config", ["qphm_cifar10", "qphm_cifar100"])
def test_a_mean_that_the_user_gives_holds_whatever_the_classes(config):
    measured = preprocessing_for(config, {})
    for mean in (MEAN, (0.4914, 0.4822, 0.4465)):
        given = preprocessing_for(config, {"data.mean": mean})
        assert (given.mean, given.std) == (mean, measured.std)
        assert measured.mean != mean
    assert preprocessing_for(config, {"data": {"std": 0.5}}, (8, 6)).std == (0.5,)


def test_a_mean_in_a_config_that_starts_from_a_recipe_holds():
    config = recipes.resnet_paper_cifar("qphm18", "tfds:cifar10")
    config.data.mean = MEAN
    assert preprocessing_for(config, {}).mean == MEAN


def test_no_packaged_config_forces_its_statistics_on_other_data():
    assert not any(resolve(name).data.fixed_statistics for name in packaged_configs())


def test_a_mean_that_is_not_used_is_refused():
    with refused("--config.data.mean", "--config.data.normalise"):
        preprocessing_for("quickstart", {"data.mean": MEAN})
    assert preprocessing_for("qphm_cifar10", {"data.normalise": False}).mean == (0,)


def test_a_loaded_model_reads_images_on_its_stored_scale(tmp_path):
    deep = np.uint16(GREY) * 4
    path = shutil.copytree(VERSION_1, tmp_path / "run") / "run.json"
    run = json.loads(path.read_text())
    run["preprocessing"]["pixel_ranges"] = [["uint16", 0, 1023]]
    path.write_text(json.dumps(run))
    model = hj.load(path.parent)
    file = write_image(tmp_path / "deep.png", deep[2])
    np.testing.assert_array_equal(model.scores([file]), model.scores(GREY[2:3]))

    deep[0, 0, 0] = 4095  # New data would be taken for 12 bits.
    arrays = as_arrays(dict.fromkeys(["train", "test"], (deep, LABELS)))
    run = WorkFolder(path.parent).read_run()
    dataset = open_dataset(arrays, run.config.data, preprocessing=run.preprocessing)
    np.testing.assert_array_equal(dataset.test.images[1:, ..., 0], GREY[1:])


def test_format_1_predicts_with_the_values_that_it_had(tmp_path):
    preprocessing = WorkFolder(VERSION_1).read_run().preprocessing
    file = write_image(tmp_path / "a.png", np.uint16(GREY[2]) * 4)
    for given, expected in [
        ([file], GREY[2:3] // 64),
        (np.uint16(GREY), GREY),
        (np.uint16(GREY) * 4, GREY // 64),
        (np.int64(GREY % 2), GREY % 2),
        (GREY / 255, GREY),
    ]:
        np.testing.assert_array_equal(read_images(given, preprocessing)[..., 0], expected)


def reopened(version, source, *, class_names=(), keys=(), **preprocessing):
    """``source`` as a run of that format opens it, before and after this version rewrites it."""
    stored = json.loads((STORED / f"version{version}" / "run.json").read_text())
    stored["config"]["data"] |= {"validation_fraction": 0, **dict(keys)}
    stored["preprocessing"] |= preprocessing
    stored["class_names"] = class_names or stored["class_names"]
    run = Run.from_json(stored, Path())
    again = Run.from_json(json.loads(json.dumps(run.to_json())), Path())
    assert (again.config.data, again.preprocessing) == (run.config.data, run.preprocessing)
    return open_dataset(source, run.config.data, ancestors=None, preprocessing=run.preprocessing)


def twice(images, labels=LABELS):
    return as_arrays(dict.fromkeys(["train", "test"], (images, labels)))


def test_format_1_opens_its_data_with_the_values_that_it_had(tmp_path):
    np.testing.assert_array_equal(reopened(1, twice(GREY % 2)).test.images[..., 0], GREY % 2)
    assert (reopened(1, twice(100 + GREY / 1000)).test.images == 100).all()
    assert reopened(1, twice(GREY, LABELS - 1)).class_names == ("-1", "0", "1")
    x = examples(12, (9, 9, 12))[0]
    found = reopened(1, twice(x), height=9, width=12, channels=9).test.images
    np.testing.assert_array_equal(found, x.transpose(0, 2, 3, 1))
    names = ("TestSet", "TrainSet")
    for split, value in zip(names, (255, 1023), strict=True):
        write_folder(tmp_path / split, np.full((12, 8, 8), value, np.uint16), LABELS)
    dataset = reopened(1, tmp_path, class_names=names)
    assert dataset.class_names == names
    np.testing.assert_array_equal(dataset.train.images[:, 0, 0, 0], 3 * dataset.train.labels)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_run_opens_folders_that_a_new_one_is_refused(tmp_path, version):
    names = ("Cat", "cat", "cat ")
    for inside in ("2023", "2024"):
        write_folder(tmp_path, GREY, LABELS, [f"{name}/{inside}" for name in names])
    with refused("ambiguous"):
        open_dataset(tmp_path)
    keys = {"exclude_classes": ["absent"], "normalise": False, "statistics_of": ""}
    assert reopened(version, tmp_path, keys=keys).class_names == names


def test_format_2_reads_a_table_and_a_test_source_as_it_did(tmp_path):
    deep, names = np.uint16(GREY) * 4, np.array(["0.5", "a", "a|b"])
    rows = [
        f"{write_image(tmp_path / f'{i:02}.png', deep[i])},{names[LABELS[i]]},{split}"
        for i, split in enumerate(["train"] * 9 + ["test"] * 3)
    ]
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,class,data set", *rows]))
    np.savez(tmp_path / "cast.npz", x=np.int64(deep), y=names[LABELS])
    keys = {"test_source": str(tmp_path / "cast.npz")}
    dataset = reopened(2, table, keys=keys, pixel_ranges=[["uint16", 0, 1023]])
    assert dataset.class_names == tuple(names)
    for split in (dataset.train, dataset.test):
        np.testing.assert_array_equal(split.images[..., 0], GREY)
    assert len(open_dataset(table, Options(exact_labels=True, validation_fraction=0)).train) == 9


def test_an_earlier_run_of_the_asl_config_has_the_keys_of_today():
    stored = json.loads((STORED / "version2" / "run.json").read_text())
    stored["config"]["data"]["statistics_of"] = "asl"
    wanted = resolve("qphm_asl").data.statistics_of
    assert Run.from_json(stored, Path()).request.data.statistics_of == wanted
