"""The examples run as they stand, and their models learn."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile
from scipy import signal

import hyperjax as hj
from hyperjax.data import open_dataset
from hyperjax.data.sources import tfds
from hyperjax.errors import UserError
from tests.data import formats
from tests.data.isolation import isolated
from tests.results.commands import Outcome

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys):
    def output(name):
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return output


def results(output):
    """Each reported model's parameter count and accuracy."""
    found = re.findall(r"([\d,]+) parameters, accuracy ([\d.]+)%", output)
    return [(int(size.replace(",", "")), float(accuracy)) for size, accuracy in found]


@pytest.mark.parametrize("name", ["linen_model", "nnx_model", "equinox_model", "phm_transformer"])
def test_model_learns(run, name):
    ((_, accuracy),) = results(run(name))
    assert accuracy > 70


def test_custom_algebra(run):
    assert "Algebra('cyclic', n=3)" in run("custom_algebra")


def test_compression_keeps_most_of_the_accuracy(run):
    (dense_size, dense), (_, nearest), (size, tuned) = results(run("compress_to_phm"))
    assert size < 0.3 * dense_size
    assert dense > 80
    assert nearest > 50
    assert tuned > dense - 3


def test_the_lstms_tell_tones_from_speakers_that_they_have_not_heard(run, monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    for speaker, label, take in itertools.product(range(4), range(2), range(32)):
        seconds = np.linspace(0, 0.3, random.integers(1500, 2400))
        sweep = signal.chirp(seconds, 500 + 50 * speaker, 0.3, 2500)[:: 2 * label - 1]
        soundfile.write(tmp_path / f"{label}_s{speaker}_{take}.wav", sweep / 2, 8000)
    flags = [str(tmp_path), "--folds=2", "--epochs=4", f"--workdir={tmp_path / 'runs'}"]
    monkeypatch.setattr(sys, "argv", ["spoken_digits.py", *flags])
    quaternion, real = Outcome(0, run("spoken_digits"), "").rows()
    sizes = [int(row["Parameters"].replace(",", "")) for row in (quaternion, real)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)
    assert all(float(row["Test %"].split()[0]) > 90 for row in (quaternion, real))


def test_pmap_names_the_remedy_when_it_has_no_data(run, monkeypatch):
    def offline(*_):
        raise UserError("Cannot download fashion_mnist.")

    monkeypatch.setattr(tfds, "read_tfds", offline)
    monkeypatch.setattr(sys, "argv", ["pmap_tfds.py", "--source=tfds:fashion_mnist"])
    with pytest.raises(SystemExit, match=r"Cannot download.*\n.*--source=sample"):
        run("pmap_tfds")


def test_pmap_learns_from_tfds_and_four_devices_agree_with_one(tmp_path):
    def as_svhn(split, count):
        padded = np.pad(split.images[:count], [(0, 0), (2, 2), (2, 2), (0, 0)])
        return padded.repeat(3, -1), split.labels[:count]

    def train(devices, epochs):
        flags = "--source=tfds:svhn_cropped", f"--mirror={url}", f"--epochs={epochs}", "--width=8"
        simulated = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, ROOT / "examples" / "pmap_tfds.py", *flags]
        done = subprocess.run(command, env=os.environ | simulated, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert f"Devices: {devices}" in done.stdout
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)], done.stdout

    sample = open_dataset("sample")
    splits = {"train": as_svhn(sample.train, 1024), "test": as_svhn(sample.test, 203)}
    served = formats.write_svhn(tmp_path / "served", splits)
    with isolated(tmp_path), formats.serving(served) as (url, _):
        (losses, output), (alone, _) = train(devices=4, epochs=8), train(devices=1, epochs=1)
    assert losses[0] == pytest.approx(alone[0], abs=2e-3)
    assert float(re.search(r"accuracy ([\d.]+)% on 203 images", output)[1]) > 50


class TestAuthorsQCN:
    pixels = np.random.default_rng(0).random((3, 12, 12, 3), np.float32)
    batch = hj.Batch(pixels, np.array([0, 3, 1]), pixels)
    departures = ("raw_input", "raw_target", "softmax_lengths", "route_over_inputs")

    def create(self, **fields):
        return runpy.run_path(str(ROOT / "examples" / "authors_qcn.py"))["AuthorsQCN"](4, **fields)

    def start(self, model):
        return model.init_with_output(jax.random.key(0), self.batch, True, method="losses")

    def test_without_its_departures_it_is_qcn(self):
        plain = self.create(**dict.fromkeys(self.departures, False))
        hj.testing.assert_close(self.start(plain), self.start(hj.models.create("qcn", 4)))

    def test_it_computes_what_the_authors_code_does(self):
        model = self.create()
        (losses, scores), variables = self.start(model)
        params = variables["params"]
        assert np.std(params["routing"]["transform"]) == pytest.approx(1, abs=0.05)
        raw = 255 * self.pixels
        library = hj.models.create("qcn", 4, softmax_over="inputs")
        decoder = self.start(library)[1]["params"]["decoder"]
        out = library.apply({"params": params | {"decoder": decoder}}, raw)
        expected = np.exp(out.lengths) / np.exp(out.lengths).sum(-1, keepdims=True)
        hj.testing.assert_close(scores, expected)
        hj.testing.assert_close(model.apply(variables, self.pixels, method="scores"), expected)
        # A fresh sigmoid draws about one half everywhere.
        errors = np.square(raw.mean(-1) - 0.5).sum((1, 2))
        margins = hj.capsules.margin_loss(expected, self.batch.labels)
        np.testing.assert_allclose(losses, margins + 0.0005 * errors, rtol=1e-4)
