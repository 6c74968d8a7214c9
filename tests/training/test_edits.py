"""A run is known by what its model, its optimiser and its teacher compute."""

import json
import shutil

import flax.linen as nn
import numpy as np
import optax
import pytest

import hyperjax as hj
from hyperjax.training.checkpoints import Checkpoint
from hyperjax.training.config import resolve
from hyperjax.training.workdir import Run, WorkFolder
from tests.data.refusals import refused
from tests.layers.test_shared_rules import OVER_PARAMS, Step
from tests.results.commands import assert_refused, command
from tests.training import nets, runs

pytestmark = pytest.mark.slow

SMALL = runs.SMALLEST | {"epochs": 2}


@pytest.fixture
def run(own_run, tmp_path):
    return shutil.copytree(own_run, tmp_path / "run")


def cut_short(workdir):
    shutil.rmtree(workdir / "checkpoints" / str(runs.saved_steps(workdir)[-1]))
    (workdir / "result.json").unlink()


def edited(folder, *pairs):
    text = runs.NETS.read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    (folder / "nets.py").write_text(text)
    return f"{folder / 'nets.py'}:Net"


def train(source, workdir, model):
    return command("train", *runs.own_flags(source, workdir, **{"model.name": model}))


@pytest.mark.parametrize("is_finished", [True, False])
def test_another_activation_is_refused_everywhere(run, source, tmp_path, is_finished):
    hj.load(run, model=nets.Net).export(tmp_path / "model.safetensors")
    if not is_finished:
        cut_short(run)
    before, model = runs.contents(run), edited(tmp_path, ("nn.relu", "nn.gelu"))
    assert_refused(train(source, run, model), "Net has changed", "other scores", "init_from")
    for place in (run, tmp_path / "model.safetensors"):
        with refused("Net has changed"):
            hj.load(place, model=model)
    assert runs.contents(run) == before


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (("Dropout(self.rate)", "Dropout(2 * self.rate)"), "training losses"),
        (("momentum=0.5", "momentum=0.9"), "running statistics"),
        (("x = nn.relu(", "x = jax.lax.stop_gradient(x)\n        x = nn.relu("), "gradients"),
    ],
)
def test_an_edit_of_training_alone_opens_but_does_not_resume(run, source, tmp_path, edit, what):
    model = edited(tmp_path, edit)
    assert hj.load(run, model=model).result
    assert_refused(train(source, run, model), f"other {what}")


@pytest.mark.parametrize(
    "edits",
    [
        [("    width: int = 8\n", "    width: int = 8\n    unused: int = 3\n")],
        [("rate: float = 0.25", "rate: float = 0.5"), ("width: int = 8", "width: int = 16")],
        [("    rate: float = 0.25\n", ""), ("self.rate", "0.25")],
    ],
    ids=["a new field", "other defaults", "a field less"],
)
def test_an_edit_that_changes_nothing_resumes_exactly(run, own_run, source, tmp_path, edits):
    cut_short(run)
    model = edited(tmp_path, *edits)
    assert train(source, run, model).status == 0
    runs.assert_same_run(run, own_run)
    assert "already finished" in train(source, run, model).err
    assert command("summary", f"--workdir={run}", f"--model={model}").status == 0


def test_a_folder_of_format_2_is_judged_by_its_recorded_loss(run, source, tmp_path):
    for path in run.glob("checkpoints/*/progress.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"probe": None}))
    assert "already finished" in train(source, run, runs.NET).err
    assert_refused(train(source, run, edited(tmp_path, ("nn.relu", "nn.tanh"))), "other losses")


def test_a_function_that_is_edited_in_a_notebook(tmp_path):
    activation = nn.relu

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(activation(nn.Dense(4)(x.reshape(len(x), -1) - 0.5)))

    def train(name):
        return hj.train({"epochs": 1}, runs.arrays(), workdir=tmp_path / name, model=Net)

    train("first")
    activation = nn.tanh
    with refused("Net has changed"):
        train("first")
    trained = train("second")
    scored = trained.evaluate(runs.arrays())
    hj.testing.assert_close(scored.scores, trained.scores(runs.arrays()["x_test"]))


def test_a_grid_does_not_mix_runs_from_before_and_after_an_edit(source, tmp_path):
    def compare(seeds, *edits):
        model = {"model.name": edited(tmp_path, *edits), "epochs": 1}
        return command("compare", *runs.own_flags(source, tmp_path / "grid", **model), seeds)

    assert compare("--seeds=1").status == 0
    assert (
        compare("--seeds=1", ("    width: int", "    unused: int = 3\n    width: int")).status == 0
    )
    assert_refused(compare("--seeds=2", ("nn.relu", "nn.tanh")), "Net has changed")
    assert_refused(compare("--seeds=2", ("= 0.25", "= 0.5")), "model.rate was 0.25")


def test_another_optimiser_or_schedule_is_refused(tmp_path):
    def train(optimiser, steps=2):
        schedule = optax.linear_schedule(0.01, 0.001, steps)
        return hj.train(SMALL, runs.arrays(), workdir=tmp_path, optimiser=optimiser(schedule))

    assert train(optax.adam).result == train(optax.adam).result
    for other in ((optax.adam, 50), (lambda rate: optax.adam(rate, b1=0.0, eps=0.1),)):
        with refused("optimiser or schedule takes other steps"):
            train(*other)


@pytest.mark.parametrize(
    ("key", "is_finished"), [("teacher", False), ("teacher", True), ("init_from", True)]
)
def test_a_replaced_parent_is_a_change(tmp_path, key, is_finished):
    parent, child = tmp_path / "parent", tmp_path / "child"
    hj.train(SMALL, runs.arrays(), workdir=parent)
    hj.train(SMALL | {key: parent}, runs.arrays(), workdir=child)
    if not is_finished:
        cut_short(child)
    shutil.rmtree(parent)
    hj.train(SMALL | {"seed": 1}, runs.arrays(), workdir=parent)
    with refused(f"The {key}", "has other weights"):
        hj.train(SMALL | {key: parent}, runs.arrays(), workdir=child)


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Step, length=3, **OVER_PARAMS)(hj.PHMRule(2, name="rule"), name="stack")
        return stack(x.reshape(len(x), 4), None)[0]


def test_a_run_of_format_2_whose_shared_rule_was_stacked_still_opens(tmp_path):
    rules, kernels = np.random.default_rng(0).normal(size=(2, 3, 2, 2, 2)).astype(np.float32)
    params = {"rule": {"rule": rules}, "stack": {"dense": {"kernel": kernels}}}
    config = resolve({}, model=Stacked)
    folder = WorkFolder(tmp_path)
    folder.write_run(Run(config, tuple("abcd"), hj.data.Preprocessing(2, 2, 1), "", True))
    folder.checkpoints.save(Checkpoint(1, {"variables": {"params": params}}, []))

    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1)
    x = images.reshape(2, 4) / np.float32(255)
    for rule, kernel in zip(rules, kernels, strict=True):
        layer = hj.PHMDense(4, n=2, use_bias=False)
        x = layer.apply({"params": {"rule": rule, "kernel": kernel}}, x)
    hj.testing.assert_close(hj.load(tmp_path, model=Stacked).scores(images), nn.softmax(x))
