"""The keys that describe data, through the commands."""

import json

import numpy as np
import pytest

import hyperjax as hj
from hyperjax.errors import UserError
from tests.data.formats import examples, write_folder
from tests.results.commands import assert_refused, command
from tests.training import runs

pytestmark = pytest.mark.slow


def test_a_10_bit_run_scores_12_bit_pictures_once_it_is_told(tmp_path):
    images, labels = examples(30, (8, 8))
    ten = write_folder(tmp_path / "ten", np.uint16(images) * 4, labels)
    twelve = write_folder(tmp_path / "twelve", np.uint16(images) * 16, labels)
    trained = hj.train(runs.SMALLEST, ten, workdir=tmp_path / "run")
    run, key = f"--workdir={tmp_path / 'run'}", "--config.data.pixel_range=0,4095"

    assert_refused(command("eval", run, f"--data={twelve}"), "0 to 1023", "data.pixel_range")
    assert_refused(command("predict", run, twelve / "cat"), "data.pixel_range")
    # They are the pictures that it trained on, so only the same few are held out.
    expected = trained.evaluate(ten)
    scored = trained.evaluate(twelve, overrides={"data.pixel_range": (0, 4095)})
    assert len(scored.split) == len(expected.split) == 6
    np.testing.assert_array_equal(scored.split.images, expected.split.images)
    assert command("eval", run, f"--data={twelve}", key).status == 0

    def scores(*arguments):
        lines = command("predict", run, "--json", *arguments).out.splitlines()
        return [json.loads(line)["top"] for line in lines]

    assert len(scores(ten)) == 30
    assert scores(twelve, key) == scores(ten)


def test_a_fourth_band_is_not_alpha_because_of_init_from(tmp_path):
    hj.train(runs.SMALLEST, runs.arrays(), workdir=tmp_path / "first")
    config = runs.SMALLEST | {"init_from": str(tmp_path / "first")}
    bands = dict(zip("xy", examples(30, (8, 8, 4)), strict=True))
    with pytest.raises(UserError, match=r"(?s)4 channels.*data\.alpha"):
        hj.train(config, bands, workdir=tmp_path / "second")
    trained = hj.train(config | {"data": {"alpha": True}}, bands, workdir=tmp_path / "second")
    assert trained.preprocessing.channels == 3
    assert len(trained.predict(bands["x"])) == 30  # The run's own key still holds.


def test_predict_takes_a_fourth_band_as_alpha_only_when_told(tmp_path):
    trained = hj.train(runs.SMALLEST, runs.arrays(), workdir=tmp_path / "run")
    colour = examples(5, (8, 8, 3))[0]
    opaque = np.concatenate([colour, np.full((5, 8, 8, 1), 255, np.uint8)], axis=3)
    with pytest.raises(UserError, match=r"(?s)4 channels.*data\.alpha"):
        trained.scores(opaque)
    told = trained.scores(opaque, overrides={"data.alpha": True})
    np.testing.assert_array_equal(told, trained.scores(colour))

    np.save(tmp_path / "bands.npy", opaque)
    arguments = "predict", f"--workdir={tmp_path / 'run'}", tmp_path / "bands.npy"
    assert_refused(command(*arguments), "could not read 1.", "4 channels", "data.alpha")
    assert len(command(*arguments, "--json", "--config.data.alpha=True").out.splitlines()) == 5
