"""Describes a convolution to the native kernels, as matrices and grids of tiles.

The kernels know neither Winograd's method nor any algebra. They are given three sets of matrices,
which take the input, the output and the kernel to the operands of the same products.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hyperjax.algebra import Factorisation
from hyperjax.ops.geometry import Axis
from hyperjax.ops.winograd import LOCAL_TILE, MOST_POINTS, Tiling, toom_cook

REAL_PRODUCT = Factorisation(np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1)))
# Symmetric points leave more zeros in the transforms, which the kernels skip.
_SYMMETRIC_POINTS = (0.0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))
# A longer run of taps would leave too few outputs in a tile, and is cut into short ones.
_LONGEST_RUN, _SHORT_RUN = 5, 3
# Transforming a kernel costs about as much as multiplying this many tiles by it.
_KERNEL_COST = 6
_THIN = 8


class Side(NamedTuple):
    """The input or the output of a convolution.

    Attributes:
        matrices: From pixels to points, down and across, and from components to products.
        grid: The tiles, their first pixel and their step, down and then across.
    """

    matrices: tuple[np.ndarray, ...]
    grid: list[tuple[int, int, int]]


class Layout(NamedTuple):
    """``kernel`` holds the matrices that take taps to points, and components to products."""

    input: Side
    output: Side
    kernel: tuple[np.ndarray, ...]
    tiles: tuple[int, ...]

    def transposed(self) -> "Layout":
        """That of the input's gradient."""
        return self._replace(input=self.output, output=self.input)


def as_arguments(layouts: Sequence[Layout]) -> tuple[list[np.ndarray], dict[str, Any]]:
    """A kernel's last operands, and its attributes."""
    matrices = [[*each.input.matrices, *each.output.matrices, *each.kernel] for each in layouts]
    grids = {
        "source": np.array([each.input.grid for each in layouts], np.int64).ravel(),
        "target": np.array([each.output.grid for each in layouts], np.int64).ravel(),
    }
    return list(itertools.chain(*matrices)), grids


def describe(
    axes: tuple[Axis, Axis], algebra: Factorisation, batch: int, largest_tile: int = MOST_POINTS
) -> Layout:
    """The layout with the fewest multiplications."""

    def transforms(tiling: Tiling) -> Factorisation:
        return _transforms(tiling.axis.window, tiling.axis.stride, tiling.tile)

    def cost(tilings: tuple[Tiling, ...]) -> int:
        points = math.prod(len(transforms(tiling).weights) for tiling in tilings)
        return points * (batch * math.prod(tiling.tiles for tiling in tilings) + _KERNEL_COST)

    tilings = min(itertools.product(*(_tilings(axis, largest_tile) for axis in axes)), key=cost)
    down, across = map(transforms, tilings)
    input_grid = [(t.tiles, -t.axis.padding[0], t.tile * t.axis.stride) for t in tilings]
    output_grid = [(t.tiles, 0, t.tile) for t in tilings]
    weights, inputs, outputs = _normalised(algebra)
    return Layout(
        Side((down.inputs, across.inputs, inputs), input_grid),
        Side((down.outputs.T, across.outputs.T, outputs.T), output_grid),
        (down.weights, across.weights, weights),
        tuple(tiling.tile for tiling in tilings),
    )


def _normalised(algebra: Factorisation) -> Factorisation:
    """Moves constant factors to the weights. A product of single components then copies nothing."""

    def leading(matrix: np.ndarray) -> np.ndarray:
        first = np.take_along_axis(matrix, np.argmax(matrix != 0, 1)[:, None], 1)
        return np.where(first == 0, 1, first)

    into, out_of = leading(algebra.inputs), leading(algebra.outputs.T)
    weights = algebra.weights * into * out_of
    return Factorisation(weights, algebra.inputs / into, algebra.outputs / out_of.T)


def _runs(window: int, stride: int) -> list[range]:
    """Runs of taps a stride apart. Each is a convolution with stride 1 of every such pixel."""
    phases = [range(first, window, stride) for first in range(stride)]
    size = _SHORT_RUN if len(phases[0]) > _LONGEST_RUN else _LONGEST_RUN
    return [taps[start : start + size] for taps in phases for start in range(0, len(taps), size)]


def _tilings(axis: Axis, largest: int) -> list[Tiling]:
    longest = len(_runs(axis.window, axis.stride)[0])
    sizes = range(1, 1 + min(largest, 1 if longest == 1 else MOST_POINTS - longest + 1))
    # Half a local tile would read pixels past the last window, for the kernel's gradient.
    end = (axis.outputs - 1) * axis.stride + axis.window - axis.padding[0]
    overreaches = axis.outputs % LOCAL_TILE and end < axis.size
    return [Tiling(axis, size) for size in sizes if not (size == LOCAL_TILE and overreaches)]


@functools.lru_cache(64)
def _transforms(window: int, stride: int, tile: int) -> Factorisation:
    """Winograd's transforms for each run of taps, one below another."""
    taps, pixels = np.eye(window), np.eye((tile - 1) * stride + window)
    weights, inputs, outputs = [], [], []
    for run in _runs(window, stride):
        points = tile + len(run) - 1
        if tile == 1:
            each = Factorisation(np.eye(points), np.eye(points), np.ones((1, points)))
        elif len(run) == 1:
            each = Factorisation(np.ones((points, 1)), np.eye(points), np.eye(points))
        elif points <= len(_SYMMETRIC_POINTS) + 1:
            each = toom_cook(tile, len(run), _SYMMETRIC_POINTS)
        else:
            each = toom_cook(tile, len(run))
        weights.append(each.weights @ taps[run])
        inputs.append(each.inputs @ pixels[run.start :: run.step][:points])
        outputs.append(each.outputs)
    # Rounding removes what inverting a matrix left in place of zeros.
    return Factorisation(np.vstack(weights), np.vstack(inputs).round(12), np.hstack(outputs))


class Folding(NamedTuple):
    """Reads a long window as a short one over more channels: 9×9 as nine of 3×3.

    With an image's one or three channels, products would be too thin to be worth their transforms.
    So each run of taps gets a shifted copy of the input.
    """

    axes: tuple[Axis, Axis]
    channels: int  # The input's, in one component.

    @property
    def runs(self) -> list[list[range]]:
        """Those of each axis. An unfolded one has none."""
        return [folded_runs(axis, self.channels) for axis in self.axes]

    @property
    def folded_axes(self) -> tuple[Axis, Axis]:
        down, across = (
            Axis(axis.outputs + len(runs[0]) - 1, len(runs[0])) if runs else axis
            for axis, runs in zip(self.axes, self.runs, strict=True)
        )
        return down, across

    def input(self, x: jax.Array, n: int) -> jax.Array:
        x = x.reshape(*x.shape[:3], n, -1)
        for index, (axis, folded) in enumerate(zip(self.axes, self.folded_axes, strict=True)):
            x = _copies(x, index + 1, self.runs[index], axis.padding[0], folded.size)
        return x.reshape(*x.shape[:3], -1)

    def kernel(self, kernel: jax.Array) -> jax.Array:
        for index, runs in enumerate(self.runs):
            kernel = _taps_to_channels(kernel, index + 1, runs)
        return kernel


def folded_runs(axis: Axis, channels: int) -> list[range]:
    """The runs of a `Folding`, which have one length.

    A short one takes in taps of the run before it. Taps past the window would let a NaN through.
    """
    runs = _runs(axis.window, axis.stride)
    if axis.window <= _SHORT_RUN or len(runs) == 1 or channels > _THIN:
        return []
    length = min(len(runs[0]), max(1, axis.window // axis.stride))
    phases = [range(first, axis.window, axis.stride) for first in range(axis.stride)]
    return [
        taps[: start + length][-length:] for taps in phases for start in range(0, len(taps), length)
    ]


def _copies(x: jax.Array, axis: int, runs: list[range], before: int, size: int) -> jax.Array:
    """``size`` pixels along ``axis`` from the start of each run, side by side in the channels."""
    if not runs:
        return x
    stride = runs[0].step
    end = max(run.start for run in runs) + size * stride
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (before, end - before - x.shape[axis], 0)
    padded = lax.pad(x, x.dtype.type(0), edges)
    ends = [(run.start, run.start + size * stride) for run in runs]
    return jnp.concatenate([lax.slice_in_dim(padded, *each, stride, axis) for each in ends], -1)


def _taps_to_channels(kernel: jax.Array, axis: int, runs: list[range]) -> jax.Array:
    """The kernel for `_copies`. A tap that two runs hold is zero in the second."""
    if not runs:
        return kernel
    taps = np.array(runs)
    first = np.unique(taps, return_index=True)[1]
    once = np.full(taps.shape, kernel.shape[axis])
    once.flat[first] = taps.flat[first]
    by_run = jnp.take(kernel, once, axis, mode="fill", fill_value=0)
    return lax.collapse(jnp.moveaxis(by_run, axis, 3), 3, 5)
