"""Tasks together with the trainer's other keys and commands."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hyperjax as hj
from hyperjax.testing import assert_close
from tests.results.commands import command
from tests.tasks.problems import RECIPE, RESNET, SERIES, UNET, blobs, problem

pytestmark = pytest.mark.slow


def test_balanced_weights_count_pixels_and_16_bits_learn_masks():
    config, arrays = problem("segmentation")
    keys = {"class_weights": "balanced", "label_smoothing": 0.05, "dtype": "bfloat16", "ema": 0.5}
    trained = hj.train(config, arrays, overrides=keys | {"model.remat": True, "accumulate": 2})
    assert trained.result["mean_iou"] > 0.6
    train = hj.data.open_dataset(arrays, targets=hj.data.Targets("segmentation")).train
    expected = np.bincount(arrays["y"][train.examples.rows].ravel() // 10)
    np.testing.assert_array_equal(trained.task.class_counts(train), expected)


def test_an_autoencoder_of_unscaled_series_predicts_in_their_units(tmp_path):
    phases = np.random.default_rng(0).uniform(0, 6, (200, 1, 1))
    x = np.float32([1000, -5] + [100, 1] * np.sin(phases + np.arange(17)[:, None] / 2))
    keys = {"task": "reconstruction", "model.skips": False, "data.pad_crop": 0, "epochs": 12}
    trained = hj.train(SERIES | UNET, {"x": x}, overrides=keys, workdir=tmp_path)
    assert (np.abs(trained.predict(x) - x).mean((0, 1)) < [20, 0.2]).all()
    assert "Worst examples" in hj.report(tmp_path, data={"x": x}).read_text()


def test_the_steps_of_series_are_segmented(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 15, 2)).astype(np.float32)
    arrays = {"x": x, "y": x[..., 0] > x[..., 1]}
    trained = hj.train(SERIES | UNET, arrays, task="segmentation", workdir=tmp_path)
    assert np.mean(trained.predict(x) == arrays["y"]) > 0.9
    assert "Worst examples" in hj.report(tmp_path, data=arrays).read_text()


def test_a_capsule_network_learns_several_labels_under_mixup(tmp_path):
    arrays = problem("multilabel")[1]
    config = {
        "task": "multilabel",
        "batch_size": 10,
        "mixup": 0.2,
        "model": {"name": "qcn", "width": 16},
    }
    trained = hj.train(
        config, arrays, workdir=tmp_path, overrides={"optimiser.learning_rate": 0.003}
    )
    assert trained.result["mean_average_precision"] > 0.95
    assert "capsule dimension" in hj.report(tmp_path, data=arrays).read_text()


def test_a_classifier_is_fine_tuned_for_values_with_a_new_head(tmp_path):
    images, masks = blobs()
    first = hj.train(RECIPE | RESNET, {"x": images, "y": masks.max((1, 2))}, workdir=tmp_path)
    keys = {"init_from": tmp_path, "freeze": "st*"}
    tuned = hj.train(*problem("regression"), overrides=keys).variables["params"]
    assert_close(tuned["stem"], first.variables["params"]["stem"], 0)
    assert tuned["head"]["kernel"].shape == (8, 2)


def test_a_model_of_values_is_compressed_and_a_unet_summarised_and_timed(tmp_path):
    config, arrays = problem("regression")
    np.savez(source := tmp_path / "data.npz", **arrays)
    hj.train(config, source, workdir=tmp_path / "real", overrides={"model.name": "resnet18"})
    outcome = command("compress", f"--workdir={tmp_path / 'real'}", "--algebra=quaternion")
    assert outcome.out.count("test MAE") == 2
    summary = hj.summary(config=problem("segmentation")[0], image=(9, 11, 3), classes=3)
    assert summary.figures["layers"][-1]["output"] == (9, 11, 3)
    keys = "task=reconstruction", "model.name=unet", "model.width=2", "model.depth=1"
    flags = [f"--workdir={tmp_path / 'times'}", *(f"--config.{key}" for key in keys)]
    (row,) = command("compare", "--config=quickstart", "--time-only", *flags).rows()
    assert float(row["Training ms"]) > 0


LOSSES = """
import hyperjax as hj
from tests.tasks.problems import RESNET, SERIES, problem, tones
for config, arrays in (problem("segmentation"), (SERIES | RESNET, tones())):
    trained = hj.train(config, arrays, overrides={"epochs": 1, "optimiser.name": "sgd"})
    print(trained.history[0]["train_loss"], trained.result["loss"])
"""


def test_four_devices_give_the_losses_of_one(request):
    def losses(devices):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        printed = subprocess.check_output(
            [sys.executable, "-c", LOSSES], env=environment, cwd=request.config.rootpath
        )
        return np.float32(printed.split())

    assert_close(losses(4), losses(1), 1e-3)
