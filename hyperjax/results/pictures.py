"""A report's pictures, each as a ``data:`` URL that the page holds within itself."""

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from hyperjax.training import curves
from hyperjax.training.evaluation import Evaluation
from hyperjax.training.sheets import as_image, png_bytes
from hyperjax.training.trained import TrainedModel

NUDGES = np.linspace(-0.25, 0.25, 11, dtype=np.float32)
_LARGEST_SIDE = 128


def data_url(picture: Image.Image) -> str:
    return curves.data_url("image/png", png_bytes(picture))


def thumbnail(pixels: np.ndarray) -> str:
    """``pixels`` is uint8 ``(height, width, channels)``."""
    picture = as_image(pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return data_url(picture)


def heat_map(shares: np.ndarray) -> str:
    """A pixel for each share. The square root keeps rare mistakes visible."""
    return data_url(Image.fromarray(colormaps["Blues"](np.sqrt(shares), bytes=True)[..., :3]))


def chart(scored: Evaluation) -> str | None:
    """What the task draws of a whole split, if anything."""
    figure = Figure(layout="constrained")
    scored.task.draw(figure, scored.scores, scored.split.targets)
    return curves.svg_url(figure) if figure.axes else None


def capsule_dimensions(trained: TrainedModel, pixels: np.ndarray) -> np.ndarray:
    """An image rebuilt with each dimension of its longest capsule moved by each of `NUDGES`.

    Gives uint8 ``(dimensions, nudges, height, width, channels)``.
    """
    image = trained.preprocessing.normalise(trained.preprocessing.as_values(pixels))
    images = np.repeat(np.asarray(image)[None], len(NUDGES), 0)
    apply = jax.jit(trained.model.apply)
    dimensions = apply.eval_shape(trained.variables, images).capsules.shape[-1]
    rebuilt = [
        apply(trained.variables, images, nudge=np.outer(NUDGES, direction)).reconstruction
        for direction in np.eye(dimensions, dtype=np.float32)
    ]
    return np.round(255 * np.clip(np.asarray(rebuilt, np.float32), 0, 1)).astype(np.uint8)
