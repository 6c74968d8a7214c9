"""A user's own task, the monitored metric, and what does not go together."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest

import hyperjax as hj
from hyperjax.training.config import resolve
from hyperjax.training.validate import require_trainable
from tests.data.refusals import refused
from tests.results.commands import assert_refused, command
from tests.tasks import problems
from tests.tasks.problems import Quantile

NAMED = f"{problems.__file__}:Quantile"


class Linear(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


def noisy():
    random = np.random.default_rng(0)
    images = np.uint8(
        random.integers(200, size=(500, 1, 1)) + random.integers(50, size=(500, 5, 5))
    )
    return {"x": images, "y": images.mean((1, 2)) / 255 + random.uniform(-1, 1, 500)}


CONFIG = {"epochs": 5, "batch_size": 20, "optimiser": {"learning_rate": 0.05}}


@pytest.mark.slow
def test_it_trains_reports_and_is_told_from_another(tmp_path):
    np.savez(source := tmp_path / "data.npz", **noisy())
    keys = {"workdir": tmp_path / "run", "model": Linear}
    trained = hj.train(CONFIG, source, task=Quantile(), **keys)
    assert trained.result["coverage"] == pytest.approx(0.8, abs=0.1)
    assert trained.result["width"] == pytest.approx(1.6, abs=0.15)
    assert trained.predict(noisy()["x"][:3]).shape == (3, 2)
    with refused("Quantile", "other losses"):
        hj.train(CONFIG, source, task=Quantile(0.6), **keys)
    with refused("never imports code", "task="):
        hj.load(keys["workdir"], model=Linear)
    assert (
        hj.load(keys["workdir"], model=Linear, task=Quantile).evaluate().width
        == trained.result["width"]
    )
    assert "coverage" in hj.report(**keys, task=Quantile()).read_text()


@pytest.mark.slow
def test_the_command_line_names_it(tmp_path):
    np.savez(tmp_path / "data.npz", **noisy())
    keys = {
        "task": NAMED,
        "epochs": 1,
        "data.source": tmp_path / "data.npz",
        "model.name": "resnet18",
    }
    keys |= {"model.width": 2, "model.blocks": (1,)}
    flags, workdir = (
        [f"--config.{k}={value}" for k, value in keys.items()],
        f"--workdir={tmp_path / 'run'}",
    )
    assert "Test width: " in command("train", "--config=quickstart", workdir, *flags).out
    assert_refused(command("eval", workdir), "--task=FILE.py:CLASS")
    assert "coverage" in command("eval", workdir, f"--task={NAMED}").out
    export = tmp_path / "m.safetensors"
    assert command("export", workdir, f"--task={NAMED}", f"--output={export}").status == 0
    assert problems.__file__.encode() not in export.read_bytes()
    assert hj.load(export, task=Quantile).task.level == 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("monitor", "choose"), [("width", np.argmin), ("coverage", np.argmax)])
def test_monitor_chooses_the_best_epoch_and_drives_patience(monitor, choose):
    keys = {"monitor": monitor, "patience": 3, "epochs": 30, "optimiser.learning_rate": 0.003}
    trained = hj.train(CONFIG, noisy(), model=Linear, task=Quantile(), overrides=keys)
    values = [epoch[f"validation_{monitor}"] for epoch in trained.history]
    assert values[trained.result["epoch"] - 1] == values[choose(values)]
    assert len(values) == min(choose(values) + 4, 30)


def test_tasks_that_differ_share_no_compiled_code():
    @dataclasses.dataclass
    class Weighted(hj.Task):
        weights: object = None

    weights = np.ones(2)
    assert Weighted(weights).fitted("a") == Weighted(weights).fitted("a")
    assert len({Weighted().fitted("a"), Weighted().fitted("b"), Weighted(weights).fitted("a")}) == 3


@pytest.mark.parametrize(
    ("task", "key", "value"),
    [
        ("regression", "label_smoothing", 0.1),
        ("regression", "class_weights", "balanced"),
        ("regression", "teacher", "runs/a"),
        ("regression", "data.per_class", 3),
        ("multilabel", "label_smoothing", 0.1),
        ("segmentation", "mixup", 0.2),
        ("reconstruction", "cutmix", 1),
        ("classification", "data.ignore_index", 255),
        ("regression", "monitor", "accuracy"),
        ("clustering", "task", "clustering"),
    ],
)
def test_a_key_that_makes_no_sense_for_a_task_is_refused(task, key, value):
    with refused(key, task):
        resolve({"task": task, key: value})


class Lossless(hj.Task):
    pass


class Summed(hj.Task):
    def loss(self, outputs, targets):
        return (outputs - targets).sum()


class Hinge(hj.tasks.Classification):
    def loss(self, outputs, targets):
        return nn.relu(1 - (2 * targets - 1) * outputs).sum(-1)


@pytest.mark.parametrize(
    ("task", "model", "phrase"),
    [
        ("segmentation", "qphm18", "model.name=unet"),
        ("classification", "unet", "task=segmentation"),
        ("regression", "qcn", "qphm18"),
        ("segmentation", Linear, "(3, 12, 12, 2); got (3, 2)"),
        (Lossless, Linear, "Lossless needs a method loss"),
        (Summed, Linear, "Summed's losses must be (3,)"),
        (Hinge, "qcn", "Both qcn and Hinge"),
    ],
)
def test_a_model_that_does_not_suit_the_task_is_refused_before_any_data(task, model, phrase):
    with refused(phrase):
        require_trainable(resolve({}, model=model, task=task), (12, 12, 1), 2)
