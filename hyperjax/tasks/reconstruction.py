"""An image or a series for each example: itself, or its partner in a pair."""

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax import data
from hyperjax.data.examples import RECONSTRUCTION
from hyperjax.tasks.base import Figures, Task

_LEAST_ERROR = 1e-10  # A perfect image counts as 100 dB.


class Reconstruction(Task):
    """The mean squared error, on a scale on which the targets run from 0 to 1.

    Scores are images in the targets' own units, and pixels are clipped to black and white.
    ``psnr`` is the mean of the examples' own, in decibels. Its peak is white less black or, for
    unscaled floats, the widest range of a channel in training.

    >>> hj.tasks.Reconstruction().metrics(np.array([0.01, 0.001]), None)
    {'psnr': 25.0}
    """

    reads = RECONSTRUCTION
    maximise = ("psnr",)
    monitor = "psnr"
    gives = "images in the targets' own units, not rounded"

    def encode(self, targets: jax.Array) -> jax.Array:
        if self._are_pixels:
            return targets.astype(jnp.float32) / 255
        return (targets - self._offset) / self._scale

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.square(outputs - targets).mean(range(1, targets.ndim))

    def scores(self, outputs: jax.Array) -> jax.Array:
        return self._offset + self._scale * (
            jnp.clip(outputs, 0, 1) if self._are_pixels else outputs
        )

    def as_scores(self, targets: jax.Array) -> jax.Array:
        return self._offset + self._scale * self.encode(targets)

    def keep(self, scores: jax.Array, truth: jax.Array) -> jax.Array:
        """Each example's mean squared error, in units of the peak."""
        return jnp.square((scores - truth) / self._scale.max()).mean(range(1, truth.ndim))

    def metrics(self, scores: np.ndarray, targets: np.ndarray) -> Figures:
        errors = np.maximum(scores.astype(np.float64), _LEAST_ERROR)
        return {"psnr": float(np.mean(-10 * np.log10(errors)))}

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        """uint8 where the targets ran from 0 to 255, and otherwise float32."""
        are_bytes = self._are_pixels and (self.targets.offset, self.targets.scale) == ((0,), (255,))
        return np.rint(scores).astype(np.uint8) if are_bytes else scores

    def show(self, scores: np.ndarray) -> np.ndarray:
        layout = "NTC" if scores.ndim == 2 else ""
        unscaled = data.Preprocessing(1, 1, scores.shape[-1], layout=layout, dtype="float32")
        return data.as_picture((scores - self._offset) / self._scale, unscaled)

    @property
    def _are_pixels(self) -> bool:
        """Whether a split holds the targets as bytes."""
        return bool(self.targets.pixel_ranges)

    @property
    def _offset(self) -> np.ndarray:
        return np.array(self.targets.offset, np.float32)

    @property
    def _scale(self) -> np.ndarray:
        return np.array(self.targets.scale, np.float32)
