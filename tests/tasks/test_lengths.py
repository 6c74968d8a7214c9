"""A series scores the same alone as in any batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import soundfile
from flax import nnx

import hyperjax as hj
from hyperjax.layers.norms import BatchNorm
from hyperjax.testing import assert_close, random_like
from tests.data.refusals import refused
from tests.results.commands import command
from tests.tasks.problems import SERIES, tones
from tests.training.runs import assert_same_run

LENGTHS = np.array([21, 8, 13])
FIELDS = [{"name": "qphm18"}, {"name": "resnet26", "stem": "imagenet", "remat": True}]


def resnet(name, **fields):
    model = hj.models.create(name, 4, width=4, blocks=(1, 1), method="block", **fields)
    x = np.random.default_rng(0).normal(size=(3, 40, 2)).astype(np.float32)
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), x))
    return model, variables | {"batch_stats": jax.tree.map(abs, variables["batch_stats"])}, x


@pytest.mark.parametrize("fields", FIELDS, ids=lambda fields: fields["name"])
def test_a_resnet_gives_a_padded_series_what_it_gives_the_series_itself(fields):
    model, variables, x = resnet(**fields)
    x[0, 21:] = np.nan
    together = jax.jit(model.apply)(variables, x, lengths=LENGTHS)
    for index in (0, 1):
        assert_close(
            together[index], jax.jit(model.apply)(variables, x[index, None, : LENGTHS[index]])[0]
        )


@pytest.mark.slow
@pytest.mark.parametrize("fields", FIELDS, ids=lambda fields: fields["name"])
def test_padding_changes_neither_its_gradients_nor_its_statistics(fields):
    model, variables, x = resnet(**fields)

    @jax.jit
    def step(x, lengths, mask):
        def loss(params):
            given = variables | {"params": params}
            y, state = model.apply(
                given, x, True, mask=mask, lengths=lengths, mutable="batch_stats"
            )
            return jnp.square(y[:2]).sum(), state

        return jax.grad(loss, has_aux=True)(variables["params"])

    padded = step(x, np.array([21, 21, 30]), np.array([True, True, False]))
    assert_close(padded, step(x[:2, :21], None, None), 1e-3)


@pytest.mark.parametrize("method", ["block", "auto"])
def test_batch_norm_counts_each_real_step_once(method):
    x = np.random.default_rng(0).normal(3, 2, (3, 40, 2)).astype(np.float32)
    norm, mask = BatchNorm(2, momentum=0.0, method=method), np.arange(40) < LENGTHS[:, None]
    variables = norm.init(jax.random.key(0), x, False)
    _, state = jax.jit(lambda: norm.apply(variables, x, True, mask, mutable="batch_stats"))()
    assert_close(state["batch_stats"], {"mean": x[mask].mean(0), "var": x[mask].var(0)}, 1e-4)


class Recurrent(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, lengths):
        cell = hj.HyperRNN(hj.HyperGRUCell(8), return_carry=True)
        return nn.Dense(self.num_classes)(cell(nn.Dense(4)(x), seq_lengths=lengths)[0])


class Pooled(nnx.Module):
    def __init__(self, num_classes, *, rngs):
        self.conv = nnx.Conv(2, 8, 3, use_bias=False, padding="CAUSAL", rngs=rngs)
        self.head = nnx.Linear(8, num_classes, rngs=rngs)

    def __call__(self, x, lengths):
        is_real = jnp.arange(x.shape[1]) < lengths[:, None]
        return self.head(jnp.abs(self.conv(x)).mean(1, where=is_real[..., None]))


class Unaware(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(10 * jnp.abs(nn.Conv(8, 3, use_bias=False)(x)).mean(1))


RESNET = {"model": {"name": "quat18", "width": 4, "blocks": (1, 1), "method": "block"}}


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, Recurrent, Pooled, Unaware])
def test_a_run_learns_and_every_way_to_score_agrees(model, tmp_path, caplog):
    arrays = tones()
    config = SERIES | ({"epochs": 20} if model is Recurrent else {} if model else RESNET)
    trained = hj.train(config, arrays, model=model, workdir=tmp_path)
    assert trained.result["accuracy"] > 0.8
    assert ("no argument lengths" in caplog.text) == (model is Unaware)
    series = [*arrays["x"][:6], np.tile(arrays["x"][0], (9, 1))]  # The last is longer than any.
    together = trained.scores(series)
    assert_close(together, np.concatenate([trained.scores([each]) for each in series]), 1e-4)
    scored = trained.evaluate({"x": series, "y": [*arrays["y"][:6], "low"]}, include_seen=True)
    assert_close(scored.scores, together, 1e-4)
    assert trained.predict(series) == [trained.class_names[best] for best in together.argmax(1)]
    if model is not Recurrent:  # Unrolling its 90 steps would only take long.
        trained.export(tmp_path / "m.onnx")
        padded = np.stack([np.resize(each, (90, 2)) for each in series[:6]])
        given = {"inputs": padded, "lengths": np.int32(list(map(len, series[:6])))}
        assert_close(
            onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, given)[0],
            together[:6],
            1e-4,
        )


@pytest.mark.slow
def test_recordings_from_the_command_line(tmp_path):
    def train(workdir, *more):
        keys = {"data.source": tmp_path / "sounds", "epochs": 3, "batch_size": 8, "accumulate": 2}
        keys |= {f"model.{key}": value for key, value in RESNET["model"].items()}
        flags = (f"--config.{key}={value}" for key, value in keys.items())
        return command("train", "--config=quickstart", f"--workdir={workdir}", *flags, *more)

    for index, (series, label) in enumerate(zip(*tones().values(), strict=True)):
        (tmp_path / "sounds" / label).mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "sounds" / label / f"{index}.wav", series / 3, 8000)
    for name in ("whole", "resumed"):
        assert train(tmp_path / name, "--config.data.pad_crop=2").status == 0
    (tmp_path / "resumed" / "result.json").unlink()
    (tmp_path / "resumed" / "checkpoints" / "24" / "progress.json").unlink()
    assert "Resuming from step 16" in train(tmp_path / "resumed", "--config.data.pad_crop=2").err
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    workdir = f"--workdir={tmp_path / 'whole'}"
    assert len(command("predict", workdir, tmp_path / "sounds").rows()) == 90
    assert command("report", workdir).status == command("eval", workdir).status == 0


def test_series_of_different_lengths_are_not_mixed():
    with refused("mixup=0"):
        hj.train(SERIES | RESNET | {"mixup": 0.2}, tones())
