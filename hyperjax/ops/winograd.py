"""Cuts a convolution into tiles, each of which is a few matrix products.

Along an axis, Winograd's F(m, t) gives ``m`` outputs of a ``t``-tap filter from ``m + t - 1``
products. A stride ``s`` first folds ``s`` neighbouring pixels into the channels, which leaves a
filter of ``ceil(window / s)`` taps with stride 1. A tile of one output folds the whole window into
the channels and needs no transform: that is the usual matrix of patches.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.ops.geometry import Axis

# Reciprocal pairs of opposite sign keep the transforms well conditioned.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, -2.0)
# The error grows quickly with the points in a tile. Seven keep it under 1e-4 in float32.
MOST_POINTS = len(_POINTS) + 1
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
        last = (axis.outputs - 1) * axis.stride + (axis.window - 1) * axis.dilation
        pixel = on_grid(place - axis.padding[0], axis.input_dilation, axis.size, xp)
        return xp.where(place <= last, pixel, -1)


def on_grid(place: jax.Array, step: int, count: int, xp: ModuleType = jnp) -> jax.Array:
    """Which of ``count`` points, ``step`` apart from zero on, is at each place, or negative."""
    index, rest = (place, 0) if step == 1 else xp.divmod(place, step)
    return xp.where((rest == 0) & (index < count), index, -1)


class Transforms(NamedTuple):
    """A tile's outputs are ``outputs @ ((weights @ filter) * (inputs @ pixels))``."""

    weights: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray


def transforms(tilings: Sequence[Tiling]) -> Transforms:
    """The transforms of all axes at once, as Kronecker products."""
    each_axis = [toom_cook(tiling.tile, tiling.taps) for tiling in tilings] or [toom_cook(1, 1)]
    return Transforms(*(functools.reduce(np.kron, parts) for parts in zip(*each_axis, strict=True)))


def toom_cook(tile: int, taps: int, values: Sequence[float] = _POINTS) -> Transforms:
    """Correlation is the transpose of a polynomial product, done by values and interpolation."""
    points = tile + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1:]
        return np.vstack([np.vander(values[: points - 1], terms, increasing=True), at_infinity])

    return Transforms(evaluation(taps), np.linalg.inv(evaluation(points)).T, evaluation(tile).T)


def pixel_table(tilings: Sequence[Tiling]) -> jax.Array:
    """The flat pixel read at each ``(point, tile, folded)`` of all axes, or -1 for a zero."""
    entries = math.prod(tiling.points * tiling.tiles * tiling.folded for tiling in tilings)
    xp = np if entries <= _LARGEST_CONSTANT else jnp
    table = xp.zeros((1, 1, 1), np.int32)
    for tiling in tilings:
        outer, inner = table[:, None, :, None, :, None], tiling.pixels(xp)[:, None, :, None, :]
        joined = xp.where((outer >= 0) & (inner >= 0), outer * tiling.axis.size + inner, -1)
        table = joined.reshape(len(table) * tiling.points, -1, table.shape[2] * tiling.folded)
    return table
