"""``init_from`` and ``freeze``."""

import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from flax.traverse_util import flatten_dict

import hyperjax as hj
from hyperjax import data
from hyperjax.tasks import Classification
from hyperjax.testing import assert_close
from hyperjax.training import steps, transfer
from hyperjax.training.config import resolve
from hyperjax.training.workdir import Run
from tests.data.formats import examples
from tests.data.refusals import refused
from tests.results.commands import command
from tests.training import nets, runs

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "stored" / "version1"


def test_a_run_is_tuned_on_other_classes_and_then_needs_its_origin_no_more(own_run, tmp_path):
    images, labels = examples(60, (16, 20), classes=2)  # Grey, larger, and in fewer classes.
    np.savez(tmp_path / "other.npz", x=images // 2, y=labels)
    origin, folder = shutil.copytree(own_run, tmp_path / "origin"), tmp_path / "run"
    keys = {"init_from": origin, "freeze": "body*,norm", "epochs": 2, "mixup": 0}
    flags = runs.own_flags(tmp_path / "other.npz", folder, **keys)
    messages = command("train", *flags).err
    assert "Loaded 408 of the model's 426 parameters" in messages
    assert "Replaced, to suit the classes: head." in messages

    then, now = (hj.load(path, model=nets.Net) for path in (own_run, folder))
    assert now.preprocessing == then.preprocessing
    for place, array in flatten_dict(now.variables).items():
        is_kept = array.tobytes() == flatten_dict(then.variables)[place].tobytes()
        assert is_kept == (place[1] != "head"), place
    state = runs.last_state(folder)
    assert list(state["optimiser"]["0"]["mu"]) == ["head"]
    assert now.evaluate().accuracy == now.result["accuracy"]

    shutil.rmtree(origin)
    shutil.rmtree(folder / "checkpoints" / str(runs.saved_steps(folder)[-1]))
    (folder / "result.json").unlink()
    assert "Resuming" in command("train", *flags).err
    jax.tree.map(np.testing.assert_array_equal, runs.last_state(folder), state)


def stored_settings(source=STORED, **changes):
    return resolve(hj.load(STORED).config, {"init_from": source} | changes)


def layers_loaded(classes, source=STORED, **changes):
    weights = transfer.starting_weights(stored_settings(source, **changes), (12, 12, 1), classes)
    original = flatten_dict(hj.load(STORED).variables)
    assert all(np.array_equal(x, original[place]) for place, x in flatten_dict(weights).items())
    return {name: sorted(layers) for name, layers in weights.items()}


BODY = ["stage1_block0", "stage2_block0", "stem"]


@pytest.mark.parametrize(
    ("classes", "head"), [(("dark", "light"), ["head"]), (("light", "dark"), []), ("abcde", [])]
)
def test_the_head_stays_only_for_the_same_classes_in_order(classes, head):
    assert layers_loaded(classes) == {"batch_stats": BODY, "params": head + BODY}


def test_what_only_one_side_has_is_named_and_another_width_is_refused(caplog):
    with caplog.at_level(logging.INFO, "hyperjax"):
        assert layers_loaded("ab", **{"model.blocks": (2,)})["params"] == ["stage1_block0", "stem"]
    assert "Left as initialised" in caplog.messages[2] and "stage1_block1" in caplog.messages[2]
    assert "Left out" in caplog.messages[3] and "stage2_block0" in caplog.messages[3]
    with refused("this model needs", "--config.model"):
        layers_loaded("ab", **{"model.width": 8})


def test_weights_files(tmp_path):
    variables = hj.load(STORED).variables
    (tmp_path / "all.msgpack").write_bytes(serialization.to_bytes(variables))
    np.savez(tmp_path / "params.npz", **flatten_dict(variables["params"], sep="/"))
    assert layers_loaded("ab", tmp_path / "all.msgpack") == layers_loaded(("dark", "light"))
    assert layers_loaded("abcdefgh", tmp_path / "params.npz") == {"params": BODY}

    np.savez(tmp_path / "data.npz", x=np.zeros(3))
    np.savez(tmp_path / "nan.npz", x=np.nan)
    np.savez(tmp_path / "pickle.npz", x={})
    (tmp_path / "short").write_bytes(serialization.to_bytes(variables)[:99])
    (tmp_path / "empty.npz").touch()
    faults = {"data.npz": "none of this", "nan.npz": "not finite", "gone": "there is no"}
    faults |= dict.fromkeys(["pickle.npz", "short", "empty.npz"], "no weights file")
    for name, phrase in faults.items():
        with refused(name, phrase):
            layers_loaded("ab", tmp_path / name)


def test_a_key_wins_over_what_would_carry_over():
    then = hj.load(STORED).preprocessing
    options = transfer.inherited_options(stored_settings(**{"data.image_size": 20, "data.std": 2}))
    assert (options["mean"], options["std"], "image_size" in options) == (then.mean, (2,), False)


IMAGENET = {"image_size": 224, "crop_fraction": 0.95, "channels": 3, "normalise": True}
IMAGENET |= {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def test_the_finetune_config_takes_the_size_and_statistics_of_a_work_folder(unbroken, tmp_path):
    parent = hj.load(unbroken)
    keys = {f"model.{key}": x for key, x in parent.config["model"].items()} | {"epochs": 1}

    def finetuned(weights, **more):
        overrides = keys | {"init_from": weights} | more
        return hj.train("resnet18_finetune", runs.arrays(), overrides=overrides)

    tuned = finetuned(unbroken)
    assert tuned.preprocessing == parent.preprocessing
    assert tuned.config["data"]["mean"] == list(parent.preprocessing.mean)
    np.savez(tmp_path / "bare.npz", **flatten_dict(parent.variables, sep="/"))
    bare = finetuned(tmp_path / "bare.npz", **{"data.image_size": 6}).preprocessing
    assert (bare.shape, bare.mean, bare.crop_fraction) == ((6, 6, 3), IMAGENET["mean"], 0.95)


def test_a_run_that_spelt_out_imagenets_preprocessing_is_the_finetune_configs():
    spelt = {"default_preprocessing": "", "data": IMAGENET}
    run = Run(
        resolve("resnet18_finetune", spelt), ("a", "b"), data.Preprocessing(1, 1, 3), "", True
    )
    assert run.changes(resolve("resnet18_finetune")) == {}
    smaller = resolve("resnet18_finetune", {"data.image_size": 64})
    assert run.changes(smaller) == {"data.image_size": ([224], [64])}


def test_a_trained_models_config_resumes_it_and_another_inherited_key_does_not(unbroken, tmp_path):
    config = hj.load(unbroken).config | {"init_from": unbroken, "epochs": 1}
    trained = hj.train(config, workdir=tmp_path)
    assert trained.config["data"]["image_size"] == [8, 8]
    assert hj.train(trained.config, workdir=tmp_path).result == trained.result
    with refused("data.image_size was [], now [9]"):
        hj.train(config, workdir=tmp_path, overrides={"data.image_size": 9})


@pytest.mark.parametrize("name", ["resnet", "own"])
def test_a_frozen_body_runs_as_in_evaluation_with_no_backward_pass(name):
    model = nets.Net(3, rate=0)
    if name == "resnet":
        model = hj.models.create("resnet18", 3, width=2, blocks=(1,), method="block", remat=True)
    preprocessing, (images, labels) = data.Preprocessing(4, 4, 3), examples(6, (4, 4, 3))
    freeze = "st*", "body", "norm"
    learner = steps.Learner(
        model, optax.sgd(1.0), Classification().fitted("abc"), preprocessing, freeze=freeze
    )
    state = jax.jit(learner.initial_state)(0)
    raw = steps.RawBatch(images[None], labels[None], np.arange(6)[None])
    step = learner.jitted_step()
    if name == "resnet":
        forward = steps.eval_step.lower(model, preprocessing, learner.task, state.variables, raw)
        counts = [p.as_text().count("convolution(") for p in (step.lower(state, raw, 0), forward)]
        assert 0 < counts[0] <= counts[1]
    losses, _ = steps.eval_step(model, preprocessing, learner.task, state.variables, raw)
    assert_close(step(state, raw, 0)[1], np.mean(losses))
