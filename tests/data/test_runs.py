"""What a config and a stored run say about reading data."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hyperjax as hj
from hyperjax import recipes
from hyperjax.data import open_dataset, read_images
from hyperjax.training.config import packaged_configs, resolve
from hyperjax.training.workdir import WorkFolder
from tests.data.formats import as_arrays, examples, two_splits, write_folder, write_image

VERSION_1 = Path(__file__).parents[1] / "training" / "stored" / "version1"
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


def test_a_mean_that_is_not_used_is_reported(caplog):
    assert preprocessing_for("quickstart", {"data.mean": MEAN}).mean == (0,)
    assert "--config.data.normalise" in caplog.text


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


def test_format_1_opens_its_data_with_the_values_that_it_had(tmp_path):
    run = WorkFolder(VERSION_1).read_run()
    reopen = functools.partial(
        open_dataset, options=run.config.data, preprocessing=run.preprocessing
    )

    def test_images(images, labels=LABELS):
        return reopen(as_arrays(dict.fromkeys(["train", "test"], (images, labels))))

    np.testing.assert_array_equal(test_images(GREY % 2).test.images[..., 0], GREY % 2)
    assert (test_images(100 + GREY / 1000).test.images == 100).all()
    assert test_images(GREY, LABELS - 1).class_names == ("-1", "0", "1")
    assert test_images(examples(12, (9, 9, 12))[0]).preprocessing.shape == (9, 12, 9)
    for split in ("TrainSet", "TestSet"):
        write_folder(tmp_path / split, np.full((12, 8, 8), 1023, np.uint16), LABELS)
    dataset = reopen(tmp_path)
    assert dataset.class_names == ("TestSet", "TrainSet")
    assert (dataset.train.images == 3).all()
    assert dataset.preprocessing.pixel_ranges == ()
