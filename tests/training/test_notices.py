"""What a run says of its recipe, and what it advises."""

import numpy as np
import pytest

import hyperjax as hj
from hyperjax.training.evaluation import Evaluation
from tests.results.commands import command
from tests.training import runs


@pytest.mark.slow
def test_the_first_lines_name_the_augmentations(source, tmp_path):
    said = command("train", *runs.flags(source, tmp_path, mixup=0.2)).err.partition("Epoch 1")[0]
    for words in ("horizontal flips (data.flip=0.5)", "shifts (data.pad_crop=1)", "mixup=0.2"):
        assert words in said


@pytest.mark.slow
def test_mirrored_classes_are_told_to_stop_flipping(caplog):
    images = np.random.default_rng(0).integers(0, 20, (1000, 8, 8), np.uint8)
    images[:, :, 0] = 255
    images[1::2] = images[1::2, :, ::-1]
    arrays = {"x": images, "y": ["b", "d"] * 500}
    config = {
        "model": {"name": runs.NET},
        "epochs": 1,
        "batch_size": 16,
        "optimiser": {"learning_rate": 0.03},
    }
    hj.train(config, arrays, overrides={"data.flip": 0.5})
    assert "--config.data.flip=0" in caplog.text
    assert hj.train(config, arrays).result["accuracy"] > 0.9


@pytest.mark.parametrize(("right", "is_cautioned"), [(100, True), (106, True), (130, False)])
def test_an_accuracy_that_luck_explains_gets_a_caution(right, is_cautioned):
    labels = np.arange(200) % 2
    arrays = {"x": np.zeros((200, 2, 2), np.uint8), "y": labels}
    split = hj.data.open_evaluation(arrays, ["0", "1"], hj.data.Preprocessing(2, 2, 1))
    scores = np.eye(2)[np.where(np.arange(200) < right, labels, 1 - labels)]
    task = hj.tasks.Classification().fitted("01")
    assert bool(Evaluation(split, task, scores, np.zeros(200)).caution()) == is_cautioned
