"""Series of floats, from training to export."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import hyperjax as hj
from hyperjax.data import open_dataset
from hyperjax.training.config import resolve
from hyperjax.training.transfer import inherited_options
from tests.results.commands import assert_refused, command
from tests.results.pages import of_class, pixels, read_page

pytestmark = pytest.mark.slow

NAMES = np.array(["rest", "walk", "fall"])
SERIES = "--config=quickstart", "--config.data.dtype=float32", "--config.data.layout=NCT"


def motion(seed):
    """Noisy waves between 99.8 and 100.2. The frequency tells the class, and one class is rare."""
    random = np.random.default_rng(seed)
    labels = np.repeat([0, 1, 2], [200, 60, 12])
    turns = np.array([1, 4, 10])[labels, None, None] * np.arange(32) / 32
    waves = np.sin(2 * np.pi * (turns + random.random((len(labels), 3, 1))))
    return 100 + 0.15 * waves + random.uniform(-0.05, 0.05, waves.shape), NAMES[labels]


X, Y = motion(1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "motion.npz"
    x, y = motion(0)
    np.savez(path, x_train=x, y_train=y, x_test=X, y_test=Y)
    return path


@pytest.fixture(scope="module")
def run(source):
    keys = "model.name=qphm18 model.width=8 model.blocks=(1,) model.method=block epochs=16"
    keys += " batch_size=32 optimiser.learning_rate=0.02 data.normalise=True"
    keys += " data.validation_fraction=0"
    flags = [f"--config.{key}" for key in keys.split()]
    workdir = source.parent / "run"
    outcome = command(
        "train", *SERIES, *flags, f"--config.data.source={source}", f"--workdir={workdir}"
    )
    assert outcome.status == 0, outcome.err
    return workdir


def test_a_narrow_series_far_from_zero_is_learnt_and_predicted_with_its_rare_class(run, tmp_path):
    np.save(tmp_path / "new.npy", X)
    lines = command("predict", f"--workdir={run}", "--json", tmp_path / "new.npy").out.splitlines()
    guesses = np.array([json.loads(line)["class"] for line in lines])
    assert np.mean([np.mean(guesses[name == Y] == name) for name in NAMES]) > 0.9
    assert hj.load(run).result["accuracy"] == pytest.approx(np.mean(guesses == Y))


def test_the_export_takes_the_values_as_they_are(run):
    assert command("export", f"--workdir={run}").status == 0
    exported = jax.export.deserialize(bytearray((run / "model.jaxexport").read_bytes()))
    scores = exported.call(np.float32(X.swapaxes(1, 2)))
    np.testing.assert_allclose(scores, hj.load(run).evaluate().scores, atol=1e-5)


def test_a_report_plots_the_mistaken_series(run, tmp_path):
    np.savez(tmp_path / "wrong.npz", x=X[:3], y=["fall"] * 3)
    assert command("report", f"--workdir={run}", f"--data={tmp_path / 'wrong.npz'}").status == 0
    (mistakes,) = of_class(read_page(run / "report.html"), "mistakes")
    assert [pixels(image).shape for image in mistakes.iter("img")] == [(96, 128, 3)] * 3


def test_a_run_that_starts_from_it_reads_series_as_it_did(run):
    settings = resolve("quickstart", {"init_from": run})
    options = dataclasses.replace(settings.data, **inherited_options(settings))
    now, then = (
        open_dataset({"x": X + 1, "y": Y}, options).preprocessing,
        hj.load(run).preprocessing,
    )
    assert (now.shape, now.dtype, now.mean) == ((32, 3), "float32", then.mean)


def test_the_statistics_of_pixels_do_not_carry_over_to_floats(doctest_namespace):
    keys = {"init_from": doctest_namespace["stored_run"], "data.dtype": "float32"}
    assert inherited_options(resolve("quickstart", keys)) == {}


def test_a_capsule_network_refuses_series(source, tmp_path):
    outcome = command("train", *SERIES, f"--config.data.source={source}", f"--workdir={tmp_path}")
    assert_refused(outcome, "series of 32×3", "use a ResNet")
    assert "image_size" not in outcome.err
