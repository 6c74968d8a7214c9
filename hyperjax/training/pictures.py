"""A model's own pictures, such as reconstructions, beside its inputs."""

import dataclasses
from typing import Any

import jax
import numpy as np
from PIL import Image

from hyperjax.data import Preprocessing, Split, as_picture
from hyperjax.models import classifier
from hyperjax.training.steps import RawBatch, scored_batch
from hyperjax.training.trained import TrainedModel

_PAIRS_IN_A_ROW = 4
_ROWS = 5
_LEAST_SIDE = 80


def sheets(trained: TrainedModel, split: Split) -> dict[str, Image.Image]:
    """For each of the model's pictures, examples from all over ``split`` beside theirs."""

    @jax.jit
    def draw(variables: Any, raw: RawBatch) -> Any:
        batch = scored_batch(trained.preprocessing, len(trained.class_names), raw)
        rngs = classifier.streams()
        return trained.model.apply(variables, batch, method=classifier.pictures_of, rngs=rngs)

    rows = np.linspace(0, len(split) - 1, _ROWS * _PAIRS_IN_A_ROW).astype(np.int32)
    (images,) = split.batches(rows[None])
    raw = RawBatch(*map(jax.numpy.asarray, (images, split.labels[rows], rows)))
    if not draw.eval_shape(trained.variables, raw):
        return {}
    drawn = jax.device_get(draw(trained.variables, raw))
    return {name: _sheet(images, x, trained.preprocessing) for name, x in drawn.items()}


def _sheet(examples: np.ndarray, drawn: np.ndarray, preprocessing: Preprocessing) -> Image.Image:
    as_they_are = dataclasses.replace(preprocessing, dtype="float32", value_ranges=())
    left = np.stack([as_picture(example, preprocessing) for example in examples])
    right = np.stack([as_picture(pixels, as_they_are) for pixels in drawn])
    margins = [(0, 0), (2, 2), (2, 2), (0, 0)]
    pairs = np.pad(np.concatenate([left, right], 2), margins, constant_values=255)
    sheet = np.vstack([np.hstack(list(row)) for row in np.split(pairs, _ROWS)])
    picture = Image.fromarray(sheet[..., :3] if sheet.shape[-1] >= 3 else sheet[..., 0])
    zoom = -(-_LEAST_SIDE // left.shape[1])
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
