"""What the trainer does differently for a GPU, as far as a CPU can show it."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hyperjax import cli
from hyperjax.cli import process
from hyperjax.cli import train as train_command
from hyperjax.training import devices, loop, steps
from hyperjax.training.config import Config


@pytest.fixture
def jax_options():
    """Puts back what a command may set for its whole process."""
    names = "jax_enable_compilation_cache", "jax_compilation_cache_dir", "jax_platforms"
    earlier = {name: jax.config.values[name] for name in names}
    yield jax.config
    for name, value in earlier.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(
    ("given", "side", "epoch", "platform", "count"),
    [
        (0, 32, 32, "cpu", 1),
        (1000, 32, 32, "cpu", 1),
        (7, 32, 32, "gpu", 7),
        (0, 32, 32, "gpu", 16),
        (0, 32, 450, "gpu", 15),
        (0, 32, 391, "gpu", 16),
        (0, 224, 32, "gpu", 4),
        (0, 999, 32, "tpu", 1),
    ],
)
def test_only_an_accelerator_takes_several_steps_a_call(given, side, epoch, platform, count):
    config = Config(steps_per_call=given, batch_size=100)
    assert loop.steps_per_call(config, (side, side, 3), epoch, platform) == count


def test_a_call_takes_its_batches_in_order():
    step = jax.jit(lambda state, raw, seed: (10 * state + raw.rows[1, 0], raw.rows.sum() + seed))
    rows = np.arange(6).reshape(6, 1)
    state, losses = steps.scan_steps(step, 2)(jnp.int32(0), steps.RawBatch(*[rows] * 3), 100)
    assert (state, losses.tolist()) == (135, [101, 105, 109])


@pytest.mark.parametrize(
    ("name", "preallocates"),
    [
        ("train", None),
        ("compare", None),
        *((n, "false") for n in ("eval", "predict", "export", "report")),
    ],
)
def test_only_training_takes_most_of_a_card(monkeypatch, name, preallocates):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "argv", ["hyperjax", name])
    for setting in ("keep_freed_memory", "cache_compilations"):
        monkeypatch.setattr(process, setting, lambda: None)
    monkeypatch.setattr(cli, "main", lambda _: os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
    with pytest.raises(SystemExit) as ended:
        cli.program()
    assert ended.value.code == preallocates


@pytest.mark.parametrize("processes", [1, 2])
def test_several_processes_use_no_compilation_cache(monkeypatch, jax_options, processes):
    def train(*_, **__):
        sys.exit(jax_options.values["jax_enable_compilation_cache"])

    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(train_command, "train", train)
    with pytest.raises(SystemExit) as ended:
        cli.main(["train", "--config=quickstart"])
    assert ended.value.code == (processes == 1)


def test_a_cache_that_cannot_be_written_is_not_used(tmp_path, monkeypatch, jax_options, caplog):
    (tmp_path / "home").touch()  # Unlike permissions, this stops root too.
    jax_options.update("jax_compilation_cache_dir", str(tmp_path / "home" / "compiled"))
    process.cache_compilations()
    assert not jax_options.values["jax_enable_compilation_cache"]
    assert "JAX_COMPILATION_CACHE_DIR" in caplog.text


@pytest.mark.parametrize(
    ("driver", "platforms", "visible", "warns"),
    [
        (".", "", "0", True),
        ("none", "", "0", False),
        (".", "cpu", "0", False),
        (".", "", "", False),
    ],
)
def test_a_gpu_that_jax_cannot_see_gets_a_warning(
    tmp_path, monkeypatch, jax_options, caplog, driver, platforms, visible, warns
):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(devices, "_DRIVER_FILES", [tmp_path / driver])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    jax_options.update("jax_platforms", platforms)
    devices.warn_of_unused_gpu()
    assert ("jax[cuda13]" in caplog.text) == warns
