"""A real convolution as one batched matrix product between cheap linear maps.

    pixels → tiles → Winograd ─┐
                               ├→ matmul → Winograd → pixels
    kernel → Winograd ─────────┘

Along an axis, Winograd's F(m, t) gives ``m`` outputs of a ``t``-tap filter from ``m + t - 1``
products. A stride ``s`` first folds ``s`` neighbouring pixels into the channels, which leaves a
filter of ``ceil(window / s)`` taps with stride 1. A tile of one output folds the whole window into
the channels and needs no transform: that is the usual matrix of patches.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.algebra import Factorisation
from hyperjax.ops.geometry import Axis

# Reciprocal pairs of opposite sign keep the transforms well conditioned.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, -2.0)
# The error grows quickly with the points in a tile. Seven keep it under 1e-4 in float32.
MOST_POINTS = len(_POINTS) + 1
# In a tile of two outputs, all but the first and the last point read only pixels that both windows
# hold. So each output is made of its own window alone.
LOCAL_TILE = 2
# A tile may hold values this many times the largest in each of its windows.
_MOST_RATIO = 16
# A constant table is read sooner, but stays in memory for every size of input that was traced.
_LARGEST_CONSTANT = 2**16


class Tiling(NamedTuple):
    """One axis, cut into tiles of ``tile`` outputs."""

    axis: Axis
    tile: int

    @property
    def folded(self) -> int:
        """Pixels that count as channels."""
        return self.axis.window if self.tile == 1 else self.axis.stride

    @property
    def taps(self) -> int:
        return math.ceil(self.axis.window / self.folded)

    @property
    def points(self) -> int:
        """Products in a tile."""
        return self.tile + self.taps - 1

    @property
    def tiles(self) -> int:
        """Tiles along the axis. The last may reach past the end."""
        return math.ceil(self.axis.outputs / self.tile)

    @property
    def is_partition(self) -> bool:
        """Whether the tiles read each pixel once, in order, and need no transform."""
        axis = self.axis
        is_dense = axis.dilation == axis.input_dilation == 1 and axis.padding[0] == 0
        abuts = axis.stride == self.folded or self.tiles == 1
        return is_dense and abuts and self.points == 1 and self.tiles * self.folded == axis.size

    def pixels(self, xp: ModuleType = jnp) -> jax.Array:
        """The pixel read at each ``(point, tile, folded)``; negative where that is a zero.

        So are the pixels that lie past every window.
        """
        axis = self.axis
        point, tile, folded = xp.indices((self.points, self.tiles, self.folded), np.int32, True)
        place = (tile * self.tile + point) * axis.stride + folded * axis.dilation
        last = (axis.outputs - 1) * axis.stride + axis.span - 1
        pixel = _on_grid(place - axis.padding[0], axis.input_dilation, axis.size, xp)
        return xp.where(place <= last, pixel, -1)


def _on_grid(place: jax.Array, step: int, count: int, xp: ModuleType) -> jax.Array:
    """Which of ``count`` points, ``step`` apart from zero on, is at each place, or negative."""
    index, rest = (place, 0) if step == 1 else xp.divmod(place, step)
    return xp.where((rest == 0) & (index < count), index, -1)


def _transforms(tilings: Sequence[Tiling]) -> Factorisation:
    """The transforms of all axes at once, as Kronecker products."""
    each_axis = [toom_cook(tiling.tile, tiling.taps) for tiling in tilings] or [toom_cook(1, 1)]
    return Factorisation(*(functools.reduce(np.kron, m) for m in zip(*each_axis, strict=True)))


def toom_cook(tile: int, taps: int, values: Sequence[float] = _POINTS) -> Factorisation:
    """A tile's outputs, as a product of the filter and the pixels.

    Correlation is the transpose of a polynomial product, done by values and interpolation.
    """
    points = tile + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1:]
        return np.vstack([np.vander(values[: points - 1], terms, increasing=True), at_infinity])

    return Factorisation(evaluation(taps), np.linalg.inv(evaluation(points)).T, evaluation(tile).T)


def _pixel_table(tilings: Sequence[Tiling]) -> jax.Array:
    """The flat pixel read at each ``(point, tile, folded)`` of all axes, or -1 for a zero."""
    entries = math.prod(tiling.points * tiling.tiles * tiling.folded for tiling in tilings)
    xp = np if entries <= _LARGEST_CONSTANT else jnp
    table = xp.zeros((1, 1, 1), np.int32)
    for tiling in tilings:
        outer, inner = table[:, None, :, None, :, None], tiling.pixels(xp)[:, None, :, None, :]
        joined = xp.where((outer >= 0) & (inner >= 0), outer * tiling.axis.size + inner, -1)
        table = joined.reshape(len(table) * tiling.points, -1, table.shape[2] * tiling.folded)
    return table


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
    matrix = _transforms(tilings).weights
    return _mix(matrix, kernel.reshape(matrix.shape[1], groups, -1, outputs // groups))


def to_tiles(x: jax.Array, tilings: Sequence[Tiling], groups: int) -> jax.Array:
    """Turns ``(batch, *size, channels)`` into ``(points, groups, tiles, folded · channels)``."""
    channels = x.shape[-1] // groups
    pixels = x.reshape(-1, groups, channels).swapaxes(0, 1).reshape(-1, channels)
    tiles = _gather(pixels, groups * x.shape[0], tilings)
    matrix, folded = _transforms(tilings).inputs, math.prod(tiling.folded for tiling in tilings)
    return _mix(matrix, tiles.reshape(len(matrix), groups, -1, folded * channels))


def to_pixels(y: jax.Array, tilings: Sequence[Tiling]) -> jax.Array:
    """Turns ``(points, groups, tiles, channels)`` into ``(batch, *size, channels)``."""
    _, groups, _, width = y.shape
    rank = len(tilings)
    y = _mix(_transforms(tilings).outputs, y)
    y = y.reshape(*(t.tile for t in tilings), groups, -1, *(t.tiles for t in tilings), width)
    spatial = [axis for k in range(rank) for axis in (rank + 2 + k, k)]
    y = y.transpose(rank + 1, *spatial, rank, -1)
    y = y.reshape(-1, *(t.tiles * t.tile for t in tilings), groups * width)
    return y[:, *(slice(tiling.axis.outputs) for tiling in tilings)]


def _mix(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """``y[r] = Σ_c matrix[r, c] · x[c]``."""
    if matrix.shape == (1, 1) and matrix[0, 0] == 1:
        return x
    y = jnp.matmul(matrix.astype(x.dtype), x.reshape(len(x), -1), precision="highest")
    return y.reshape(len(matrix), *x.shape[1:])


def _gather(pixels: jax.Array, images: int, tilings: Sequence[Tiling]) -> jax.Array:
    """Gathers rows of pixels in the order ``(points, images, tiles, folded)``.

    One gather pads, strides and overlaps. XLA runs it and its transpose, a scatter, at the speed
    of memory; a stack of slices is several times slower backward.
    """
    is_in_order = all(a.folded == 1 or b.tiles == 1 for a, b in itertools.combinations(tilings, 2))
    if is_in_order and all(tiling.is_partition for tiling in tilings):
        return pixels
    table = _pixel_table(tilings)
    size = math.prod(tiling.axis.size for tiling in tilings)
    rows = table[:, None] + size * jnp.arange(images)[:, None, None]
    is_pixel = jnp.broadcast_to(table[:, None] >= 0, rows.shape).reshape(-1, 1)
    # `checkify` would report an index past the end, even one that is meant to read a zero.
    return jnp.where(is_pixel, jnp.take(pixels, jnp.maximum(rows, 0).ravel(), 0, mode="clip"), 0)


def has_masked_tap(kernel: jax.Array) -> jax.Array:
    """Whether some taps of ``kernel (n, *window, in, out)`` are zeros, and others are not.

    A mask of the window shows in any one input, and reading all would slow a small batch down.
    """
    is_zero = (kernel[..., -1, :] == 0).all((0, -1))
    return is_zero.any() & ~is_zero.all()


def is_even(images: jax.Array, tilings: Sequence[Tiling], transposed: bool) -> jax.Array:
    """Whether each tile's values are of the order of magnitude of each window that it serves.

    ``images`` are the convolution's input or, if ``transposed``, the gradient of its output.
    """
    # On a CPU, XLA's maximum of a large array passes over a NaN.
    sizes = jnp.where(jnp.isnan(images), jnp.inf, jnp.abs(images))
    magnitudes = jnp.moveaxis(sizes.max(-1), 0, -1)
    inputs = [tiling.pixels().swapaxes(0, 1).reshape(tiling.tiles, -1) for tiling in tilings]
    outputs = [jnp.arange(t.tiles * t.tile).reshape(t.tiles, t.tile) for t in tilings]
    read, served = (outputs, inputs) if transposed else (inputs, outputs)
    axes = [t.axis.transposed() if transposed else t.axis for t in tilings]
    windows = [Tiling(axis, 1).pixels()[0] for axis in axes]
    in_tile = _pooled(jnp.max, 0, magnitudes, read)
    in_weakest_window = _pooled(jnp.min, jnp.inf, _pooled(jnp.max, 0, magnitudes, windows), served)
    return jnp.all(jnp.isfinite(in_tile) & (in_tile / _MOST_RATIO <= in_weakest_window))


def _pooled(
    reduce: Callable[..., jax.Array], outside: float, x: jax.Array, tables: Sequence[jax.Array]
) -> jax.Array:
    """Along each of the first axes, reduces the entries that each row of its table names."""
    for axis, table in enumerate(tables):
        places = jnp.where(table < 0, x.shape[axis], table)
        x = reduce(jnp.take(x, places, axis, mode="fill", fill_value=outside), axis + 1)
    return x
