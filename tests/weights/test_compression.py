"""Teachers, PHM copies, and the command that joins them."""

import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file
from scipy.special import log_softmax, softmax

import hyperjax as hj
from hyperjax import data
from hyperjax.models.classifier import initial_variables
from hyperjax.tasks import Classification
from hyperjax.tasks.base import Recipe
from hyperjax.testing import assert_close, random_like
from hyperjax.training import steps, transfer
from hyperjax.training.config import resolve
from hyperjax.training.validate import variable_shapes
from tests.data.formats import examples
from tests.data.refusals import refused
from tests.results.commands import assert_refused, command
from tests.training import runs
from tests.training.test_trained import dark_and_light
from tests.weights.attentive import Attentive, NNXAttentive

STORED = Path(__file__).parents[1] / "training" / "stored" / "version1"


class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(2, (1, 1))(x)  # Of three channels, which two does not divide.
        x = nn.Conv(4, (2, 1), padding="VALID")(x).reshape(len(x), -1)
        x = nn.relu(nn.Dense(8)(x))
        return nn.Dense(self.num_classes)(x)


class NNXNet(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.body = nnx.List([nnx.Conv(2, 4, (3, 2), padding="VALID", rngs=rngs)])
        self.hidden, self.head = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.hidden(self.body[0](x)[:, 0, 0]))


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, use_bias=False, name="dense")(x[:, 0, 0])


def test_a_step_with_a_teacher_descends_hintons_loss():
    images, labels = examples(6, (1, 1, 3))
    ours, theirs = random_like((np.zeros((3, 3), "f"),) * 2)
    variables = [{"params": {"dense": {"kernel": kernel}}} for kernel in (ours, theirs)]
    task = Classification().fitted("abc", recipe=Recipe(teacher_weight=0.7, teacher_temperature=3))
    learner = steps.Learner(Linear(), optax.sgd(1.0), task, data.Preprocessing(1, 1, 3))
    state = jax.jit(learner.initial_state)(0, variables[0])
    teacher = steps.Teacher(
        variables[1], Linear(), data.Preprocessing(1, 1, 3, (0.5,), (0.25,)), task
    )
    step = learner.jitted_step()
    raw = steps.RawBatch(images[None], labels[None], np.arange(6)[None])
    state, losses = steps.scan_steps(step, 1)(state, raw, 0, teacher)

    x, hot = images[:, 0, 0] / 255, np.eye(3)[labels]
    logits, taught = x @ ours, softmax((x - 0.5) / 0.25 @ theirs / 3, 1)
    divergence = np.sum(taught * (np.log(taught) - log_softmax(logits / 3, 1)))
    assert_close(
        losses[0], (-0.3 * np.sum(hot * log_softmax(logits, 1)) + 0.7 * 9 * divergence) / 6
    )
    slope = 0.3 * (softmax(logits, 1) - hot) + 0.7 * 3 * (softmax(logits / 3, 1) - taught)
    assert_close(state.variables["params"]["dense"]["kernel"], ours - x.T @ slope / 6)


def test_scores_of_zero_give_a_finite_gradient():
    def loss(logits):
        return Classification().distilled(0.0, nn.softmax(logits), np.float32([0, 1, 0]))

    assert np.isfinite(jax.jit(jax.grad(loss))(np.float32([200, 0, 135]))).all()


def test_a_phm_copy_is_its_model_with_kronecker_sums():
    copy = resolve({"phm": 2}, model=Net).build_model(2)
    x = random_like(np.zeros((2, 3, 2, 3), "f"))
    shapes = jax.eval_shape(lambda key: initial_variables(copy, key, (3, 2, 3)), jax.random.key(0))
    has_rule = {name: "rule" in layer for name, layer in shapes["params"].items()}
    assert has_rule == {"Conv_0": False, "Conv_1": True, "Dense_0": True, "Dense_1": False}
    variables = random_like(shapes)
    real = jax.jit(Net(2).apply)(hj.to_real(copy, variables, x), x)
    assert_close(jax.jit(copy.apply)(variables, x), real, 1e-5)


def test_the_copy_of_an_nnx_model_starts_from_the_real_ones_weights(tmp_path):
    shapes = {"body/0": (3, 2, 1, 2), "hidden": (2, 3), "head": (3, 1)}
    # A product of one term, so that nothing is lost.
    parts = random_like({name: np.zeros(shape, "f") for name, shape in shapes.items()})
    real = {
        f"{name}/kernel": np.kron(np.float32([[1, 2], [3, -1]]), x) for name, x in parts.items()
    }
    real |= {f"{name}/bias": np.ones(2 * shape[-1], "f") for name, shape in shapes.items()}
    np.savez(tmp_path / "real.npz", **real)
    settings = resolve({"phm": 2, "init_from": tmp_path / "real.npz"}, model=NNXNet)
    variables = transfer.starting_weights(settings, (3, 2, 2), "ab")
    with_rules = [place[1] for place in flatten_dict(variables) if place[-1] == "rule"]
    assert sorted(with_rules) == ["body", "hidden"]
    y = x = random_like(np.zeros((2, 3, 2, 2), "f"))
    for name in shapes:
        y = y.reshape(2, -1) @ real[f"{name}/kernel"].reshape(y[0].size, -1) + 1
    assert_close(jax.jit(settings.build_model(2).apply)(variables, x), y, 1e-5)


def test_one_command_compresses_a_users_network(tmp_path):
    images, labels = examples(40, (3, 2, 3), classes=2)
    np.savez(tmp_path / "data.npz", x=images // 4 + 128 * labels[:, None, None, None], y=labels)
    name, real = f"{__file__}:Net", tmp_path / "real"
    keys = {"model.name": name, "epochs": 1, "data.validation_fraction": 0, "freeze": "Conv_0"}
    hj.train(keys | {"data.layout": "NHWC"}, tmp_path / "data.npz", workdir=real)
    flags = f"--workdir={real}", f"--model={name}"
    _, out, err = command("compress", *flags, "--n=2")
    assert "Fitted 2 layers" in err and "Original: 182 parameters" in out
    assert "Copy: 126 parameters" in out
    copy = hj.load(tmp_path / "real_phm2", model=name)
    assert (copy.config["teacher"], copy.config["freeze"]) == ("", [])
    taught = tmp_path / "taught"
    teaching = "--n=2", f"--output={taught}", f"--config.teacher={real}"
    assert command("compress", *flags, *teaching).status == 0
    copy = hj.load(taught, model=name)
    assert copy.config["teacher"] == str(real)

    assert_refused(command("compress", flags[0]), "name it again")
    assert_refused(command("compress", *flags, "--n=5"), "no smaller")
    with refused("--config.teacher_model"):
        hj.train({"teacher": real})
    shutil.rmtree(real)  # A finished copy needs its teacher no more.
    assert hj.train(copy.config, workdir=copy.workdir).result == copy.result


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Attentive, NNXAttentive])
def test_the_command_fits_attention_to_an_algebra_as_convert_does(kind, tmp_path):
    np.savez(tmp_path / "data.npz", **dark_and_light())
    name = f"{kind.__module__}:{kind.__name__}"
    real = hj.train({"epochs": 1}, tmp_path / "data.npz", workdir=tmp_path / "real", model=name)
    flags = "compress", f"--workdir={real.workdir}", f"--model={name}"
    outcome = command(*flags, "--algebra=quaternion", "--config.optimiser.learning_rate=1e-12")
    assert "Not converted: head, because it has an output for each class." in outcome.err
    copy, x = hj.load(tmp_path / "real_quaternion", model=name), np.ones((1, 12, 12, 1), "f")
    assert copy.variables["params"]["attention"]["query"]["kernel"].shape == (4, 2, 2)
    small = hj.convert(real.model, real.variables, x, algebra="quaternion")
    for found, expected in zip(
        *map(jax.tree.leaves, (copy.variables, small.variables)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    copy.export(tmp_path / "real.safetensors", real=True)
    assert load_file(tmp_path / "real.safetensors")["attention.query.kernel"].shape == (8, 2, 4)
    assert_refused(command(*flags, "--algebra=real"), "2 or more")
    assert_refused(command(*flags, "--algebra=quarternion"), "--algebra", "octonion")


@pytest.mark.slow
def test_the_command_gives_a_resnet_an_algebra(tmp_path):
    np.savez(tmp_path / "data.npz", **dark_and_light())
    hj.train(runs.SMALLEST, tmp_path / "data.npz", workdir=tmp_path / "real")
    outcome = command("compress", f"--workdir={tmp_path / 'real'}", "--algebra=complex")
    assert "Fitted 3 layers" in outcome.err
    stem = hj.load(tmp_path / "real_complex").variables["params"]["stem"]["conv"]
    assert {name: array.shape[0] for name, array in stem.items()} == {"kernel": 2}


def test_a_config_names_one_rule():
    with refused("--config.phm", "not both"):
        resolve({"phm": 4, "algebra": "quaternion"})
    with refused("--config.algebra", "'quarternion'"):
        resolve({"algebra": "quarternion"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Attentive, NNXAttentive])
def test_a_run_of_format_2_keeps_its_attention_real_and_resumes(kind, tmp_path):
    """These folders are as the release wrote them, with ``phm=4``. Never change one."""
    stored = Path(__file__).with_name("stored") / kind.__name__
    config, old = (
        json.loads((stored / "run.json").read_text())["config"],
        hj.load(stored, model=kind),
    )
    params = old.variables["params"]
    assert "rule" in params["hidden"] and "rule" not in params["attention"]["query"]
    assert old.config["convert"] == "plain"

    workdir = shutil.copytree(stored, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / str(runs.saved_steps(stored)[-1]))
    (workdir / "result.json").unlink()
    hj.train(config, dark_and_light(), workdir=workdir, model=kind)
    resumed, expected = (runs.last_state(x)["variables"] for x in (workdir, stored))
    for found, wanted in zip(*map(jax.tree.leaves, (resumed, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert hj.train(old.config, dark_and_light(), workdir=workdir, model=kind).result

    old.export(tmp_path / "old.safetensors")
    assert hj.load(tmp_path / "old.safetensors", model=kind).model == old.model
    # A new run converts more, and takes the old weights whole only if it is told not to.
    settings = resolve(config, {"init_from": stored, "convert": "plain"}, model=kind)
    start = transfer.starting_weights(settings, (12, 12, 1), old.class_names)
    jax.tree.map(np.testing.assert_array_equal, start, old.variables)
    shapes = variable_shapes(resolve(config, model=kind).build_model(2), (12, 12, 1))
    assert "rule" in shapes["params"]["attention"]["query"]


@pytest.mark.parametrize(
    ("names", "side", "phrase"),
    [(["dark", "dim"], 12, "'dim', 'light'"), (["dark", "light"], 10, "(12, 12, 1)")],
)
def test_a_teacher_of_other_data_is_refused(names, side, phrase, tmp_path):
    arrays = {"x": np.zeros((20, side, side), np.uint8), "y": names * 10}
    with refused("The teacher", phrase):
        hj.train({"teacher": STORED, "model.width": 2}, arrays, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
