"""A report's pictures, each as a ``data:`` URL that the page holds within itself."""

import base64
import io
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure
from PIL import Image

from hyperjax.training.checkpoints import History
from hyperjax.training.evaluation import as_image
from hyperjax.training.trained import TrainedModel

NUDGES = np.linspace(-0.25, 0.25, 11, dtype=np.float32)
_LARGEST_SIDE = 128
_MOST_MARKERS = 30


def data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return _data_url("image/png", file)


def thumbnail(pixels: np.ndarray) -> str:
    """``pixels`` is uint8 ``(height, width, channels)``."""
    picture = as_image(pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return data_url(picture)


def heat_map(shares: np.ndarray) -> str:
    """A pixel for each share. The square root keeps rare mistakes visible."""
    return data_url(Image.fromarray(colormaps["Blues"](np.sqrt(shares), bytes=True)[..., :3]))


def colour(run: int) -> str:
    """Ten strong colours, then their pale twins."""
    return colors.to_hex(colormaps["tab20"](2 * run % 20 + run // 10 % 2))


def curves(histories: Sequence[History], metric: str) -> str:
    """A metric by epoch. The page holds the legend, so that no name is drawn into a picture."""
    figure = Figure((4.6, 3), layout="constrained")
    axes = figure.subplots()
    styles = {f"train_{metric}": "--", f"validation_{metric}": "-", metric: "-"}
    for run, history in enumerate(histories):
        for key, style in styles.items():
            if points := [(epoch["epoch"], epoch[key]) for epoch in history if key in epoch]:
                marker = "o" if len(points) <= _MOST_MARKERS else ""
                axes.plot(*np.transpose(points), marker + style, markersize=3, color=colour(run))
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return _data_url("image/svg+xml", file)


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


def _data_url(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
