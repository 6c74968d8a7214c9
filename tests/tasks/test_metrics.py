"""Each loss and metric, against scikit-learn or a formula written out."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import hyperjax as hj
from hyperjax import data
from hyperjax.tasks.base import Recipe
from hyperjax.testing import assert_close

SEEDS = pytest.mark.parametrize("seed", range(4))


@SEEDS
def test_classification(seed):
    random = np.random.default_rng(seed)
    scores, labels = random.dirichlet(np.ones(8), 200), random.integers(8, size=200)
    assert hj.tasks.Classification().fitted("abcdefgh").metrics(scores, labels) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, scores.argmax(1)),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, scores.argmax(1)),
            "top5_accuracy": metrics.top_k_accuracy_score(labels, scores, k=5),
        }
    )


@SEEDS
def test_several_labels_with_ties_and_a_class_that_has_no_examples(seed):
    random, task = np.random.default_rng(seed), hj.tasks.Multilabel().fitted("abcd")
    present = np.uint8(random.random((60, 4)) < [0.5, 0.2, 0.8, 0])
    scores = (0.3 * present + 0.7 * random.random((60, 4))).round(1)
    assert task.metrics(scores, present) == pytest.approx(
        {
            "mean_average_precision": metrics.average_precision_score(
                present[:, :3], scores[:, :3]
            ),
            "f1": metrics.f1_score(present, scores > 0.5, average="micro"),
            "exact_match": metrics.accuracy_score(present, scores > 0.5),
        }
    )
    each = task.breakdown(scores, present)
    assert each["b"]["f1"] == pytest.approx(metrics.f1_score(present[:, 1], scores[:, 1] > 0.5))
    assert each["d"]["average_precision"] is None
    logits = random.normal(size=(60, 4)).astype(np.float32)
    expected = metrics.log_loss(present.ravel(), expit(logits).ravel())
    assert task.loss(logits, np.float32(present)).mean() == pytest.approx(expected, rel=1e-5)


@SEEDS
def test_regression_with_a_constant_target(seed):
    random = np.random.default_rng(seed)
    targets = random.normal([5, 900, 2], [1, 50, 0], (40, 3))
    scores = targets + random.normal(0, [0.5, 70, 1], (40, 3))
    assert hj.tasks.Regression().fitted("abc").metrics(scores, targets) == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(targets, scores),
            "rmse": metrics.root_mean_squared_error(targets, scores),
            "r2": metrics.r2_score(targets, scores),
        }
    )


@SEEDS
def test_segmentation_leaves_out_ignored_pixels_and_an_absent_class(seed):
    random, task = np.random.default_rng(seed), hj.tasks.Segmentation().fitted("abcd")
    masks = random.integers(4, size=(5, 6, 7, 1), dtype=np.uint8)  # 0 is ignored.
    masks[0] = 0
    logits = np.float32(random.normal(size=(5, 6, 7, 4)) - [0, 0, 0, 100])
    kept = jax.jit(lambda: task.keep(task.scores(logits), task.as_scores(masks)))()
    counted = masks[..., 0] > 0
    truth, guess = masks[..., 0][counted] - 1, logits.argmax(-1)[counted]
    assert task.metrics(np.asarray(kept), None) == pytest.approx(
        {
            "mean_iou": metrics.jaccard_score(truth, guess, average="macro"),
            "pixel_accuracy": metrics.accuracy_score(truth, guess),
        }
    )


@pytest.mark.parametrize("weights", [(), (1.0, 5.0, 0.5)])
def test_the_loss_of_masks_is_a_weighted_mean_over_the_pixels_that_count(weights):
    random = np.random.default_rng(0)
    task = hj.tasks.Segmentation().fitted("abc", recipe=Recipe(class_weights=weights))
    masks, logits = (
        random.integers(4, size=(2, 6, 7, 1), dtype=np.uint8),
        random.normal(size=(2, 6, 7, 3)),
    )
    masks[0] = 0

    def losses(logits):
        return task.loss(logits, task.training_examples(None, None, masks, None)[1])

    counted = masks[1, ..., 0] > 0
    truth, shares = masks[1, ..., 0][counted] - 1, softmax(logits[1], -1)[counted]
    expected = metrics.log_loss(truth, shares, sample_weight=np.array(weights or (1, 1, 1))[truth])
    assert_close(jax.jit(losses)(np.float32(logits)), np.float32([0, expected]))
    gradient = jax.jit(jax.grad(lambda x: losses(x).sum()))(np.float32(logits))
    assert np.array_equal(np.abs(gradient).sum(-1) > 0, masks[..., 0] > 0)


def test_psnr_is_the_mean_of_each_clipped_images_own():
    random = np.random.default_rng(0)
    targets = data.Targets("reconstruction", (0.0,), (255.0,), pixel_ranges=(("uint8", 0, 255),))
    task = hj.tasks.Reconstruction().fitted("rgb", targets)
    clean = random.integers(256, size=(3, 5, 4, 3), dtype=np.uint8)
    outputs = np.float32(clean / 255 + (random.normal(size=clean.shape).T * [0.01, 0.1, 0.5]).T)
    kept = jax.jit(lambda: task.keep(task.scores(outputs), task.as_scores(clean)))()
    each = [
        20 * np.log10(255 / metrics.root_mean_squared_error(x.ravel(), 255 * y.clip(0, 1).ravel()))
        for x, y in zip(clean, outputs, strict=True)
    ]
    assert task.metrics(np.asarray(kept), None)["psnr"] == pytest.approx(np.mean(each), rel=1e-5)


def test_the_peak_of_unscaled_floats_is_their_range_in_training():
    clean = np.random.default_rng(0).uniform(-3, 5, (30, 16, 1)).astype(np.float32)
    options = data.Options(dtype="float32", layout="NTC")
    dataset = data.open_dataset({"x": clean}, options, targets=data.Targets("reconstruction"))
    task = hj.tasks.Reconstruction().fitted(dataset.class_names, dataset.targets)
    kept = task.keep(clean + 0.5, task.as_scores(clean))
    expected = 20 * np.log10(np.ptp(dataset.train.images) / 0.5)
    assert task.metrics(np.asarray(kept), None)["psnr"] == pytest.approx(expected, rel=1e-4)
