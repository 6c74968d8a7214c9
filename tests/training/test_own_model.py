"""A user's model gets all that ours do, and a work folder never runs it unasked."""

import json
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from typing import Literal

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from PIL import Image

import hyperjax as hj
from hyperjax.testing import assert_close
from hyperjax.training.config import parse_value, resolve
from hyperjax.training.validate import require_trainable
from tests.data.refusals import refused
from tests.results.commands import assert_refused, command
from tests.training import nets, runs
from tests.training.runs import NET, assert_same_run, own_flags, saved_steps


@pytest.mark.slow
def test_it_is_killed_and_resumes_bit_for_bit(source, tmp_path, own_run):
    flags = own_flags(source, tmp_path, checkpoint_seconds=0)
    with runs.start(flags) as process:
        while max(saved_steps(tmp_path), default=0) < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming from step" in command("train", *own_flags(source, tmp_path)).err
    assert_same_run(tmp_path, own_run)


def test_it_is_evaluated_reported_summarised_and_exported(own_run, tmp_path):
    flags, images = (f"--workdir={own_run}", f"--model={NET}"), runs.arrays()["x_test"]
    trained = hj.load(own_run, model=nets.Net)
    inputs = trained.preprocessing.normalise(images / 255)
    scores = nn.softmax(nets.Net(3).apply(trained.variables, inputs, train=False))
    accuracy = np.mean(scores.argmax(-1) == runs.arrays()["y_test"])

    assert json.loads(command("eval", *flags, "--json").out)["accuracy"] == pytest.approx(accuracy)
    assert_close(trained.scores(images), scores)
    assert command("export", *flags, f"--output={tmp_path / 'model'}").status == 0
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_close(exported.call(images), scores)
    assert command("report", *flags, f"--output={tmp_path / 'page'}").status == 0
    page = (tmp_path / "page").read_text()
    assert f"{accuracy:.2%}" in page and "model.rate" in page and nets.__file__ not in page
    summary = json.loads(command("summary", *flags, "--json").out)
    assert (summary["parameters"], summary["multiply_adds"]) == (392 + 16 + 27, 192 * 8 + 8 * 3)


@pytest.mark.parametrize("words", ["eval", "predict a.png", "export", "report", "summary"])
@pytest.mark.parametrize("place", ["model", "config"])
def test_a_work_folder_never_imports_the_code_that_it_names(own_run, tmp_path, words, place):
    code, folder = tmp_path / "code.py", shutil.copytree(own_run, tmp_path / "run")
    code.write_text("open(__file__ + '.ran', 'w')")
    stored = json.loads((folder / "run.json").read_text())
    stored["config"]["model"]["name"] = f"{code}:Net"
    stored["config"] = stored["config"] if place == "model" else str(code)
    (folder / "run.json").write_text(json.dumps(stored))
    outcome = command(*words.split(), f"--workdir={folder}")
    assert_refused(outcome, *(["--model", "model="] if place == "model" else ["damaged"]))
    assert not (tmp_path / "code.py.ran").exists()


def test_another_model_or_an_edited_one_is_refused(own_run, unbroken, tmp_path):
    with refused("and not", "Squares"):
        hj.load(own_run, model=nets.Squares)
    with refused("hyperjax's qphm18"):
        hj.load(unbroken, model=nets.Net)
    edited = tmp_path / "nets.py"
    edited.write_text(runs.NETS.read_text().replace('"head"', '"top"'))
    with refused("params/head/bias is (3,) in the checkpoint, and now absent"):
        hj.load(own_run, model=f"{edited}:Net")


@pytest.mark.parametrize("key", ["label_smoothing", "mixup", "cutmix"])
def test_soft_targets_that_the_loss_would_ignore_are_refused(key):
    with refused("does not read batch.targets"):
        hj.train({key: 0.1}, runs.arrays(), model=nets.Squares)


def test_a_classifier_brings_its_loss_pictures_streams_and_state(tmp_path):
    def train():
        overrides = {"epochs": 2, "batch_size": 20, "accumulate": 2}
        given = {"model": nets.Squares, "optimiser": optax.lion, "schedule": lambda step: 0.01}
        return hj.train({}, runs.arrays(), workdir=tmp_path, overrides=overrides, **given)

    trained, state = train(), runs.last_state(tmp_path)
    assert sorted(state["variables"]) == ["notes", "params"]
    notes = state["variables"]["notes"]
    assert notes["calls"] == len(set(notes["noise"][:12])) == 12  # 3 steps an epoch, of 2 parts.
    assert notes["least_spread"] > 0.1  # An epoch's last part is all padding, and no one image.
    assert trained.history[0]["learning_rate"] == 0.01
    scored = trained.evaluate(runs.arrays())
    assert_close(scored.losses, np.square(scored.scores - np.eye(3)[scored.split.labels]).sum(-1))
    sheet = np.asarray(Image.open(tmp_path / "negatives.png"))[::10, ::10]
    np.testing.assert_array_equal(sheet[2:10, 10:18], 255 - runs.arrays()["x_test"][0])

    shutil.rmtree(tmp_path / "checkpoints" / "6")
    (tmp_path / "result.json").unlink()
    with refused("optimiser=..."):
        hj.train(trained.config, runs.arrays(), workdir=tmp_path, model=nets.Squares)
    train()
    jax.tree.map(np.testing.assert_array_equal, runs.last_state(tmp_path), state)


class Typed(nn.Module):
    width: float = 1.0  # Our own models' is a whole number.
    sizes: Sequence[int] = (1,)
    pair: tuple[str, bool] = ("a", True)
    tag: "str | None" = None
    pool: Literal["max", "mean"] = "max"
    act: Callable = nn.relu


def typed(field, text):
    overrides = {f"model.{field}": parse_value(f"model.{field}", text)}
    return getattr(resolve({}, overrides, Typed).build_model(2), field)


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("width", "2", 2.0),
        ("width", "1e-1", 0.1),
        ("sizes", "3", (3,)),
        ("sizes", "[3,4]", (3, 4)),
        ("pair", "('b',False)", ("b", False)),
        ("tag", "12", "12"),
        ("pool", "mean", "mean"),
    ],
)
def test_fields_are_typed_keys(field, text, value):
    assert repr(typed(field, text)) == repr(value)


@pytest.mark.parametrize(
    "flag", ["width=wide", "width=true", "sizes=1.5,2", "pair=a", "pool=min", "act=gelu", "depth=2"]
)
def test_a_wrong_field_is_refused(flag):
    with refused(f"--config.model.{flag.partition('=')[0]}"):
        typed(*flag.split("="))


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("def __call__(self, x): return nn.Dense(3)(x.mean((1, 2)))", None),
        ("def __call__(self, x, train): return nn.Dense(10)(x.mean((1, 2)))", "must be (3, 3)"),
        ("def __call__(self, x, train): return nn.Dense(3)(x)", "must return logits"),
        ("def __call__(self, x, train): return x.mean((1, 2))", "no parameters"),
        ("def __call__(self, x, training=False): return x", "argument 'train'"),
        ("def __call__(self, x, train): return oops", "net.py, line 4: NameError"),
        ("def __call__(self, x, train) return x", "SyntaxError"),
    ],
)
def test_a_fault_in_a_model_is_named_before_training(tmp_path, body, phrase):
    file = tmp_path / "net.py"
    file.write_text(f"import flax.linen as nn\nclass Net(nn.Module):\n  @nn.compact\n  {body}\n")

    def check():
        resolved = resolve({"model.name": f"{file}:Net"})
        require_trainable(resolved, (4, 4, 3), 3)

    if phrase is None:
        check()
        return
    with refused(phrase):
        check()


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        ("gone.py:Net", "no Python file"),
        ("tests.training.nets:Nett", "Net, Squares"),
        ("tests.training.gone:Net", "ModuleNotFoundError"),
        ("tests.training.nets:jax", "subclass of flax.linen.Module or flax.nnx.Module"),
        (nets.Net(3), "class itself"),
    ],
)
def test_a_model_that_is_not_there_is_refused(model, phrase):
    with refused(phrase):
        hj.train({}, model=model)
