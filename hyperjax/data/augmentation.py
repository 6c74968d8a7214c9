"""Augmentation inside the jitted step."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jax.scipy.special import erfinv

from hyperjax.data.options import Options, is_series

_DEVIATIONS = 3  # With normal amounts, how far out a limit lies.


def augment(keys: jax.Array, pixels: jax.Array, options: Options) -> jax.Array:
    """Shifts, flips, rotates, squeezes and erases ``pixels (batch, height, width, channels)``.

    ``keys`` holds one key an example, so the result does not depend on how a batch is sharded.
    What moves in from outside is black. Series ``(batch, steps, channels)`` and floats have no
    black, and repeat their edge. `Split.batches` applies ``resized_crop``, to the originals.

    >>> keys = jax.random.split(jax.random.key(0), 1)
    >>> pixels = jnp.array([0.0, 0.5, 1.0]).reshape(1, 1, 3, 1)
    >>> hj.data.augment(keys, pixels, hj.data.Options(flip=1.0)).ravel().tolist()
    [1.0, 0.5, 0.0]
    """
    return _augmented(keys, pixels, options, options.erase, are_masks=False)


def augment_targets(
    keys: jax.Array, targets: jax.Array, options: Options, are_masks: bool
) -> jax.Array:
    """Moves dense targets as `augment` moves their images with the same keys, and erases nothing.

    Masks are never blended, and what moves in from outside is 0, which is ignored.
    """
    moved = _augmented(keys, targets.astype(jnp.float32), options, 0, are_masks)
    return moved.astype(targets.dtype) if are_masks else moved


def _augmented(
    keys: jax.Array, pixels: jax.Array, options: Options, erase: int, are_masks: bool
) -> jax.Array:
    if not (options.pad_crop or options.flip or options.rotation or options.squeeze or erase):
        return pixels
    has_black = are_masks or (options.dtype == "uint8" and not is_series(options.layout))

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        down, right, flip, turn = jax.random.uniform(key, (4,))
        # Stored runs depend on those four, so these come from another key.
        narrow, *place = jax.random.uniform(jax.random.fold_in(key, 1), (3,))
        if options.amounts == "normal":
            down, right, turn, narrow = map(_bell_shaped, (down, right, turn, narrow))
        if options.pad_crop:
            image = _pad_crop(image, options.pad_crop, down, right, has_black)
        if options.flip:
            image = jnp.where(flip < options.flip, image[:, ::-1], image)
        if options.rotation or options.squeeze:
            angle = jnp.deg2rad(options.rotation) * (2 * turn - 1)
            width = 1 - options.squeeze * abs(2 * narrow - 1) if options.squeeze else 1
            image = _rotate_and_squeeze(image, angle, width, has_black, int(not are_masks))
        return _erase(image, erase, place) if erase else image

    return jax.vmap(one)(keys, pixels)


def _bell_shaped(uniform: jax.Array) -> jax.Array:
    """From uniform in [0, 1) to a normal about 0.5 that is cut off at 0 and 1."""
    limit = _DEVIATIONS / math.sqrt(2)
    return 0.5 + 0.5 * erfinv((2 * uniform - 1) * math.erf(limit)) / limit


def _pad_crop(
    image: jax.Array, pad: int, down: jax.Array, right: jax.Array, has_black: bool
) -> jax.Array:
    starts = [jnp.int32(share * (2 * pad + 1)) for share in (down, right)[: image.ndim - 1]]
    margins = [(pad, pad)] * len(starts) + [(0, 0)]
    padded = jnp.pad(image, margins, "constant" if has_black else "edge")
    return jax.lax.dynamic_slice(padded, [*starts, jnp.int32(0)], image.shape)


def _rotate_and_squeeze(
    image: jax.Array, angle: jax.Array, width: jax.Array | float, has_black: bool, order: int
) -> jax.Array:
    middle_row, middle_column = ((side - 1) / 2 for side in image.shape[:2])
    y = jnp.arange(image.shape[0])[:, None] - middle_row
    x = (jnp.arange(image.shape[1])[None, :] - middle_column) / width
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    origin = [middle_row + cos * y + sin * x, middle_column + cos * x - sin * y]
    mode = "constant" if has_black else "nearest"
    return jax.vmap(lambda plane: map_coordinates(plane, origin, order, mode), 2, 2)(image)


def _erase(image: jax.Array, side: int, place: list[jax.Array]) -> jax.Array:
    sizes = image.shape[:2]
    top, left = (jnp.int32(at * (size - side + 1)) for at, size in zip(place, sizes, strict=True))
    y, x = jnp.indices(sizes, sparse=True)
    is_inside = (top <= y) & (y < top + side) & (left <= x) & (x < left + side)
    return jnp.where(is_inside[..., None], 0, image)
