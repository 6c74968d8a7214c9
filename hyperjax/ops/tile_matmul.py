"""A real convolution as one batched matrix product between cheap linear maps.

    pixels → tiles → Winograd ─┐
                               ├→ matmul → Winograd → pixels
    kernel → Winograd ─────────┘

Each step is skipped where it is the identity.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.ops.winograd import Tiling, pixel_table, transforms


def _mix(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """``y[r] = Σ_c matrix[r, c] · x[c]``."""
    if matrix.shape == (1, 1) and matrix[0, 0] == 1:
        return x
    y = jnp.matmul(matrix.astype(x.dtype), x.reshape(len(x), -1), precision="highest")
    return y.reshape(len(matrix), *x.shape[1:])


@functools.partial(jax.jit, static_argnames=("tilings", "groups"))
def tile_matrices(kernel: jax.Array, tilings: Sequence[Tiling], groups: int) -> jax.Array:
    """Turns ``(*window, in, out)`` into ``(points, groups, folded · in, out / groups)``."""
    *_, inputs, outputs = kernel.shape
    padding = [(0, tiling.taps * tiling.folded - tiling.axis.window) for tiling in tilings]
    kernel = jnp.pad(kernel, [*padding, (0, 0), (0, 0)])
    window = [size for tiling in tilings for size in (tiling.taps, tiling.folded)]
    kernel = kernel.reshape(*window, inputs, groups, outputs // groups)
    taps, folded = range(0, len(window), 2), range(1, len(window), 2)
    kernel = kernel.transpose(*taps, -2, *folded, -3, -1)
    matrix = transforms(tilings).weights
    return _mix(matrix, kernel.reshape(matrix.shape[1], groups, -1, outputs // groups))


def to_tiles(x: jax.Array, tilings: Sequence[Tiling], groups: int) -> jax.Array:
    """Turns ``(batch, *size, channels)`` into ``(points, groups, tiles, folded · channels)``."""
    channels = x.shape[-1] // groups
    pixels = x.reshape(-1, groups, channels).swapaxes(0, 1).reshape(-1, channels)
    tiles = _gather(pixels, groups * x.shape[0], tilings)
    matrix, folded = transforms(tilings).inputs, math.prod(tiling.folded for tiling in tilings)
    return _mix(matrix, tiles.reshape(len(matrix), groups, -1, folded * channels))


def _gather(pixels: jax.Array, images: int, tilings: Sequence[Tiling]) -> jax.Array:
    """Gathers rows of pixels in the order ``(points, images, tiles, folded)``.

    One gather pads, strides and overlaps. XLA runs it and its transpose, a scatter, at the speed
    of memory; a stack of slices is several times slower backward.
    """
    is_in_order = all(a.folded == 1 or b.tiles == 1 for a, b in itertools.combinations(tilings, 2))
    if is_in_order and all(tiling.is_partition for tiling in tilings):
        return pixels
    table = pixel_table(tilings)
    size = math.prod(tiling.axis.size for tiling in tilings)
    rows = table[:, None] + size * jnp.arange(images)[:, None, None]
    is_pixel = jnp.broadcast_to(table[:, None] >= 0, rows.shape).reshape(-1, 1)
    # `checkify` would report an index past the end, even one that is meant to read a zero.
    return jnp.where(is_pixel, jnp.take(pixels, jnp.maximum(rows, 0).ravel(), 0, mode="clip"), 0)


def to_pixels(y: jax.Array, tilings: Sequence[Tiling]) -> jax.Array:
    """Turns ``(points, groups, tiles, channels)`` into ``(batch, *size, channels)``."""
    _, groups, _, width = y.shape
    rank = len(tilings)
    y = _mix(transforms(tilings).outputs, y)
    y = y.reshape(*(t.tile for t in tilings), groups, -1, *(t.tiles for t in tilings), width)
    spatial = [axis for k in range(rank) for axis in (rank + 2 + k, k)]
    y = y.transpose(rank + 1, *spatial, rank, -1)
    y = y.reshape(-1, *(t.tiles * t.tile for t in tilings), groups * width)
    return y[:, *(slice(tiling.axis.outputs) for tiling in tilings)]
