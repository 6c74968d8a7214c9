"""A class for each pixel, or for each step of a series."""

import colorsys

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax import data
from hyperjax.data.examples import SEGMENTATION
from hyperjax.tasks.base import Breakdown, Figures, Task, by_name, mean_of_known, shares

_IGNORED_COLOUR = (160, 160, 160)
_GOLDEN_TURN = 0.381966  # Hues this far apart differ most, however many there are.


class Segmentation(Task):
    """Cross-entropy, as a mean over an example's pixels that are not ignored.

    The scores are ``(examples, height, width, classes)``, and a prediction is a mask with the
    values that training's had. An IoU counts the pixels of a whole split together, and
    ``mean_iou`` is the mean over the classes that occur or are predicted.

    >>> targets = hj.data.Targets("segmentation", mask_values=(0, 255))
    >>> task = hj.tasks.Segmentation().fitted(["sky", "bird"], targets)
    >>> task.predictions(np.array([[[[0.9, 0.1], [0.3, 0.7]]]])).tolist()
    [[[0, 255]]]
    """

    reads, noun = SEGMENTATION, "class"
    maximise = ("mean_iou", "pixel_accuracy")
    monitor = "mean_iou"
    gives = "for each pixel, a probability for each of class_names"
    recipe_keys = ("class_weights", "label_smoothing")

    def encode(self, targets: jax.Array) -> jax.Array:
        """One-hot pixels. An ignored one is all zeros."""
        return jnp.float32(targets == np.arange(1, 1 + len(self.class_names), dtype=np.uint8))

    as_scores = encode

    def training_examples(
        self, keys: jax.Array, inputs: jax.Array, targets: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array | float]:
        targets = self.encode(targets) * jnp.float32(self.recipe.class_weights or 1)
        smoothing = self.recipe.label_smoothing
        return inputs, (1 - smoothing) * targets + smoothing * targets.mean(-1, keepdims=True), 1.0

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        axes = tuple(range(1, targets.ndim))
        total = -jnp.sum(targets * jax.nn.log_softmax(outputs), axes, where=targets > 0)
        weight = targets.sum(axes)
        return total / jnp.where(weight > 0, weight, 1)

    def class_counts(self, split: data.Split) -> np.ndarray:
        assert split.paired
        places = 1 + len(self.class_names)
        counts = sum(
            np.bincount(masks.ravel(), minlength=places) for masks in split.paired.sample()
        )
        return np.asarray(counts)[1:]

    def scores(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def keep(self, scores: jax.Array, truth: jax.Array) -> jax.Array:
        """``(examples, 3, classes)``: the pixels that are found, that are predicted, and all."""
        present, pixels = truth > 0, tuple(range(1, truth.ndim - 1))
        chosen = jax.nn.one_hot(scores.argmax(-1), truth.shape[-1], dtype=bool)
        chosen &= present.any(-1, keepdims=True)
        return jnp.stack([each.sum(pixels) for each in (chosen & present, chosen, present)], 1)

    def metrics(self, scores: np.ndarray, targets: np.ndarray) -> Figures:
        found, chosen, present = scores.sum(0, dtype=np.int64)
        return {
            "mean_iou": mean_of_known(shares(found, chosen + present - found)),
            "pixel_accuracy": found.sum() / max(present.sum(), 1),
        }

    def breakdown(self, scores: np.ndarray, targets: np.ndarray) -> Breakdown:
        found, chosen, present = scores.sum(0, dtype=np.int64)
        return by_name(
            self.class_names, pixels=present, iou=shares(found, chosen + present - found)
        )

    def caution(self, scores: np.ndarray, targets: np.ndarray) -> str:
        _, chosen, present = scores.sum(0, dtype=np.int64)
        if np.count_nonzero(chosen) != 1 or np.count_nonzero(present) < 2:
            return ""
        return f"The model gives every pixel the class {self.class_names[chosen.argmax()]!r}."

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        values = np.array(self.targets.mask_values)
        are_bytes = values.min() >= 0 and values.max() <= 255
        return values.astype(np.uint8 if are_bytes else np.int32)[scores.argmax(-1)]

    def show(self, scores: np.ndarray) -> np.ndarray:
        """The first class is black, and an ignored pixel grey."""
        hues = (_GOLDEN_TURN * np.arange(scores.shape[-1] - 1) + 0.08) % 1
        colours = [(0, 0, 0), *(colorsys.hsv_to_rgb(hue, 0.75, 255) for hue in hues)]
        picture = np.where(
            scores.any(-1, keepdims=True), np.array(colours)[scores.argmax(-1)], _IGNORED_COLOUR
        )
        return picture.reshape(-1, *picture.shape[-2:]).astype(np.uint8)
