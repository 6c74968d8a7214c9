"""Limits, terminals, pipes and bad files: a message or the result, and never a traceback."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hyperjax as hj
from hyperjax.cli import main, process
from hyperjax.data import Split
from hyperjax.training import loop, validate
from hyperjax.training.config import defaults, packaged_configs
from hyperjax.training.trained import TrainedModel
from tests.data.formats import write_image
from tests.results.commands import assert_refused, command
from tests.training import runs

STORED = Path(__file__).parent / "stored" / "version1"


@pytest.mark.parametrize("name", ["train", "compare"])
def test_a_model_too_large_is_refused_before_the_images_are_loaded(tmp_path, monkeypatch, name):
    monkeypatch.setattr(validate, "host_memory", lambda: 16 * 2**30)
    monkeypatch.delattr(Split, "_load")
    flags = "--config=quickstart", "--config.data.image_size=224", "--config.data.channels=3"
    outcome = command(name, *flags, "--config.model.width=256", f"--workdir={tmp_path / 'run'}")
    assert_refused(outcome, "qcn has 728,", "16.0", "--config.data.image_size")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("library", [np, jnp])
def test_running_out_of_memory_gets_a_remedy(source, tmp_path, unbroken, monkeypatch, library):
    def exhaust(*_, **__):
        jax.block_until_ready(library.zeros((2**25, 2**25), np.uint8))

    monkeypatch.setattr(loop, "Loop", exhaust)
    monkeypatch.setattr(TrainedModel, "evaluate", exhaust)
    assert_refused(command("train", *runs.flags(source, tmp_path)), "Out of memory", "accumulate")
    assert_refused(command("eval", f"--workdir={unbroken}"), "Out of memory", "JAX_PLATFORMS")


def test_axis_name_is_refused(source, tmp_path):
    flags = runs.flags(source, tmp_path, **{"model.axis_name": "x"})
    assert_refused(command("train", *flags), "--config.model.axis_name", "Leave it out")


def test_predict_reports_bad_files_and_scores_the_rest(tmp_path):
    good = write_image(tmp_path / "c.png", np.full((12, 12), 230, np.uint8))
    (tmp_path / "a.png").write_bytes(good.read_bytes()[:50])
    (tmp_path / "b.jpg").touch()
    outcome = command("predict", f"--workdir={STORED}", tmp_path / "gone.png", tmp_path, "--json")
    assert (json.loads(outcome.out)["file"], json.loads(outcome.out)["class"]) == (
        str(good),
        "light",
    )
    assert all(name in outcome.err for name in ("a.png", "b.jpg", "gone.png"))
    assert_refused(outcome, "Scored 1, and could not read 3")
    assert_refused(command("predict", f"--workdir={STORED}", tmp_path / "b.jpg"), "b.jpg")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "run"))
    assert command("export", "--workdir=~/run").status == 0
    assert (tmp_path / "run" / "model.jaxexport.json").exists()
    (tmp_path / "mine.py").write_text("def get_config():\n    return {'epochs': 0}\n")
    assert_refused(command("train", "--config=~/mine.py"), "epochs must be")
    shutil.copytree(STORED, "~draft")
    assert command("summary", "--workdir=~draft").status == 0


@pytest.fixture
def show(tmp_path):
    """A quick command that prints a name in Chinese."""
    stored = json.loads((Path(__file__).parents[2] / "results/affine/qcn.json").read_text("utf-8"))
    stored["variants"][0]["model"] = "é猫"
    (tmp_path / "result.json").write_text(json.dumps(stored))
    return ["compare", "--show", str(tmp_path / "result.json")]


@pytest.mark.parametrize(("encoding", "shown"), [("cp1252", "é\\u732b"), ("ascii", "\\xe9\\u732b")])
def test_what_a_terminal_cannot_show_is_escaped(show, monkeypatch, encoding, shown):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(show) == 0
    assert shown in terminal.buffer.getvalue().decode(encoding)


def test_a_closed_pipe_ends_a_command_quietly(show, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(show) == 141
        process.drop_unwanted_output()  # Or closing it would raise.
    assert capsys.readouterr().err == ""


FILL_CACHE = """
import jax
from hyperjax.cli import process
process._MOST_COMPILED_BYTES = 10_000
process.cache_compilations()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for size in range(1, 13):
    assert jax.jit(lambda x: x + 1)(jax.numpy.zeros(size)).sum() == size
"""


@pytest.mark.slow
def test_the_compilation_cache_has_a_bound_at_a_path_that_is_not_utf8(tmp_path):
    home = tmp_path / os.fsdecode(b"caf\xe9")
    environment = {key: x for key, x in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(home)
    subprocess.run([sys.executable, "-W", "error", "-c", FILL_CACHE], env=environment, check=True)
    assert 0 < sum(path.stat().st_size for path in home.rglob("*-cache")) <= 10_000


def test_list_has_every_model_config_and_key_with_its_meaning():
    listed = command("list").out
    for name in [*hj.models.names(), *packaged_configs(), *defaults()]:
        assert re.search(rf"^  {name}(=\S*)? +\S", listed, re.MULTILINE), name
    assert re.search(r"data.flip=0.0 +The probability of a horizontal flip.\n", listed)
    assert re.search(r"vphm50 +ResNet-50: vectormap convolutions, PHM head\n", listed)
    assert "qphm18" not in command("list", "keys").out
