"""What an earlier run of a model has seen stays out of its validation and test scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hyperjax as hj
from tests.data.formats import examples, write_folder
from tests.data.refusals import refused
from tests.training import runs

pytestmark = pytest.mark.slow

CONFIG = runs.SMALLEST


def names(split):
    return {Path(split.name(i)).name for i in range(len(split))}


def add_files(folder, seed):
    suffix = (".bmp", ".tif")[seed - 1]
    write_folder(folder, *examples(3, (8, 8, 3), seed=seed), suffix=suffix)


@pytest.fixture
def first(tmp_path):
    """The files that a run on a folder with no splits trained on, and those it validated on."""
    write_folder(tmp_path / "data", *examples(90, (8, 8, 3)))
    hj.train(CONFIG, tmp_path / "data", workdir=tmp_path / "first")
    dataset = hj.data.open_dataset(tmp_path / "data")
    return names(dataset.train), names(dataset.validation)


def assert_new(trained, first):
    (training, chose_epoch), test = first, names(trained.evaluate().split)
    assert not test & (training | chose_epoch)
    assert trained.result["examples"] == len(test) >= 18
    validation = names(trained.evaluate_validation().split)
    assert not validation & training and len(validation) >= 6


@pytest.mark.parametrize(
    ("key", "form", "changes"),
    [
        ("init_from", "first", {}),
        ("teacher", "first", {}),
        ("init_from", "first.safetensors", {"data.split_seed": 7}),
        ("init_from", "real.safetensors", {"data.split_seed": 7}),
        ("init_from", "first", {"data.image_size": 6, "data.stream": True}),
    ],
)
def test_a_parents_images_are_not_held_out(first, tmp_path, key, form, changes):
    if form != "first":
        hj.load(tmp_path / "first").export(tmp_path / form, real=form.startswith("real"))
    add_files(tmp_path / "data", 1)
    assert_new(
        hj.train(CONFIG, tmp_path / "data", overrides={key: tmp_path / form} | changes), first
    )


def test_nor_are_a_grandparents_when_its_folder_is_gone(first, tmp_path):
    other = write_folder(tmp_path / "other", *examples(30, (8, 8, 3), seed=9))
    hj.train(CONFIG | {"init_from": tmp_path / "first"}, other, workdir=tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    add_files(tmp_path / "data", 1)
    config, third = CONFIG | {"init_from": tmp_path / "second", "epochs": 2}, tmp_path / "third"
    trained = hj.train(config, tmp_path / "data", workdir=third)
    assert_new(trained, first)
    assert names(hj.load(tmp_path / "second").evaluate(tmp_path / "data").split).isdisjoint(
        first[0]
    )

    shutil.rmtree(tmp_path / "second")
    shutil.rmtree(third / "checkpoints" / "2")
    (third / "result.json").unlink()
    resumed = hj.train(config, tmp_path / "data", workdir=third)
    assert resumed.result["loss"] == trained.result["loss"]


def test_a_parent_of_format_2_is_known_by_its_examples(first, tmp_path):
    (tmp_path / "first" / "seen.npz").unlink()
    add_files(tmp_path / "data", 1)
    assert_new(hj.train(CONFIG | {"init_from": tmp_path / "first"}, tmp_path / "data"), first)


def test_a_parent_of_format_1_is_known_by_its_data_or_refused(first, tmp_path):
    runs.forget_examples(tmp_path / "first")
    config = CONFIG | {"init_from": tmp_path / "first"}
    add_files(shutil.copytree(tmp_path / "data", tmp_path / "more"), 1)
    assert_new(hj.train(config, tmp_path / "more"), first)
    add_files(tmp_path / "data", 2)
    with refused("does not record its images", "Put that data back"):
        hj.train(config, tmp_path / "data")


def test_a_fine_tuned_run_of_format_2_keeps_its_split_and_is_scored_on_less(first, tmp_path):
    add_files(tmp_path / "data", 1)
    old = tmp_path / "old"
    config = CONFIG | {"data": {"test_fraction": 0.6}}
    drawn = names(hj.train(config, tmp_path / "data", workdir=old).evaluate().split)
    stored = json.loads((old / "run.json").read_text())
    stored["config"]["init_from"], stored["keeps_out_seen"] = str(tmp_path / "first"), False
    (old / "run.json").write_text(json.dumps(stored))
    (old / "seen.npz").unlink()
    scored = hj.load(old).evaluate()
    assert names(scored.whole.split) == drawn != names(scored.split) == drawn - first[0] - first[1]

    before = hj.load(old).result
    (tmp_path / "data").rename(tmp_path / "away")
    with refused("counts images that were used in training", "Put the data back"):
        hj.train(stored["config"], workdir=old)
    assert hj.load(old).result == before

    (tmp_path / "away").rename(tmp_path / "data")
    after = hj.train(stored["config"], workdir=old).result
    assert (after["examples"], after["loss"]) == (len(scored.split), pytest.approx(scored.loss))
    assert after["whole_split"].items() <= before.items()
    assert hj.load(old).result == after


@pytest.mark.parametrize("inherited", [{"dtype": "float32"}, {"layout": "NCT"}])
def test_augmentation_follows_the_kind_of_data_that_is_inherited(tmp_path, inherited):
    """Floats and series have no black, so a shift repeats their edge: a constant stays one."""
    shape = (2, 8) if "layout" in inherited else (8, 8, 1)
    levels = np.random.default_rng(0).uniform(0.5, 1, 40).astype(np.float32)
    arrays = {"x": np.multiply.outer(levels, np.ones(shape, np.float32)), "y": np.arange(40) % 2}
    config = {"model": {"name": runs.NET}, "epochs": 1}
    hj.train(config | {"data": inherited}, arrays, workdir=tmp_path)
    config |= {"init_from": tmp_path}
    plain, shifted = (hj.train(config, arrays, overrides={"data.pad_crop": n}) for n in (0, 3))
    assert shifted.history[0]["train_loss"] == pytest.approx(plain.history[0]["train_loss"])
