"""Reads a long window as a short one over more channels: 9×9 as nine of 3×3.

With an image's one or three channels, products would be too thin to be worth their transforms. So
each run of taps gets a shifted copy of the input.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hyperjax.native.layout import SHORT_RUN, Axes, run_length, three_axes
from hyperjax.ops.geometry import Axis, Geometry

_THIN = 8
# The most copies of each pixel along an axis: of a series, and of an image.
_MOST_IN_A_SERIES, _MOST_IN_AN_IMAGE = 16, 4


class Folding(NamedTuple):
    """For images ``(batch, *size, channels)`` and kernels, both with three spatial axes."""

    axes: Axes
    channels: int  # The inputs of one product.

    @classmethod
    def of(cls, geometry: Geometry, n: int, inputs: int, is_factorised: bool) -> "Folding":
        """For ``inputs`` in each of ``n`` components, which only a block kernel takes together."""
        is_block = not is_factorised and geometry.groups == 1
        return cls(three_axes(geometry), n * inputs if is_block else inputs)

    @property
    def runs(self) -> list[list[range]]:
        """Those of each axis. An unfolded one has none."""
        is_series = sum(axis.window > 1 for axis in self.axes) == 1
        most = _MOST_IN_A_SERIES if is_series else _MOST_IN_AN_IMAGE
        return [_runs(axis, most) if self.channels <= _THIN else [] for axis in self.axes]

    @property
    def copies(self) -> int:
        return math.prod(len(runs) or 1 for runs in self.runs)

    @property
    def slices(self) -> int:
        """The most that an axis is copied by."""
        return max(map(len, map(_bands, self.axes, self.runs)))

    @property
    def folded_axes(self) -> Axes:
        def folded(axis: Axis, runs: list[range]) -> Axis:
            size = axis.outputs + (len(runs[0]) - 1) * axis.dilation
            return Axis(size, len(runs[0]), dilation=axis.dilation)

        pairs = zip(self.axes, self.runs, strict=True)
        return tuple(folded(axis, runs) if runs else axis for axis, runs in pairs)

    def input(self, x: jax.Array, n: int) -> jax.Array:
        x = x.reshape(*x.shape[:-1], n, -1)
        for index, runs in enumerate(self.runs):
            if runs:
                x = _copies(x, index + 1, self.axes[index], runs, self.folded_axes[index].size)
        return x.reshape(*x.shape[:-2], -1)

    def shifts(self) -> np.ndarray:
        """For each channel of `input`'s first pixel, its index in an unpadded real image."""
        down, across = (np.array([run.start for run in runs] or [0]) for runs in self.runs[1:])
        pixels = across[:, None] + down * self.axes[2].size
        return np.ravel(pixels[..., None] * self.channels + np.arange(self.channels))

    def kernel(self, kernel: jax.Array) -> jax.Array:
        """The result has one axis for the depth and the height, as the native kernels take it."""
        for index, runs in enumerate(self.runs):
            if runs:
                kernel = _taps_to_channels(kernel, index + 1, runs)
        return lax.collapse(kernel, 1, 3)


def _runs(axis: Axis, most: int) -> list[range]:
    """Runs of taps a stride apart, which have one length.

    A short one takes in taps of the run before it. Taps past the window would let a NaN through.
    """
    window, stride = axis.window, axis.stride
    length = max(
        run_length(window, stride), SHORT_RUN * math.ceil(window / (stride * most * SHORT_RUN))
    )
    if window <= SHORT_RUN or (stride == 1 and window <= length) or axis.input_dilation > 1:
        return []
    length = min(length, max(1, window // stride))
    phases = [range(first, window, stride) for first in range(stride)]
    found = [
        taps[: start + length][-length:] for taps in phases for start in range(0, len(taps), length)
    ]
    return sorted(found, key=lambda run: run.start)


def _bands(axis: Axis, runs: list[range]) -> list[range]:
    """The pixels at which the runs start. Neighbours within a stride are copied together."""
    bands: list[range] = []
    for start in (run.start * axis.dilation for run in runs):
        joins = bands and bands[-1].stop == start and len(bands[-1]) < axis.stride
        bands.append(range(bands.pop().start if joins else start, start + 1))
    return bands


def _copies(x: jax.Array, index: int, axis: Axis, runs: list[range], size: int) -> jax.Array:
    """``size`` pixels from the start of each run, side by side in the channels."""
    bands, length = _bands(axis, runs), size * axis.stride
    edges = [(0, 0, 0)] * x.ndim
    edges[index] = (axis.padding[0], bands[-1].start + length - axis.padding[0] - axis.size, 0)
    padded = lax.pad(x, x.dtype.type(0), edges)

    def copied(band: range) -> jax.Array:
        pixels = lax.slice_in_dim(padded, band.start, band.start + length, axis=index)
        pixels = pixels.reshape(*x.shape[:index], size, axis.stride, *x.shape[index + 1 :])
        pixels = lax.slice_in_dim(pixels, 0, len(band), axis=index + 1)
        return lax.collapse(jnp.moveaxis(pixels, index + 1, -2), -2)

    return jnp.concatenate(list(map(copied, bands)), -1)


def _taps_to_channels(kernel: jax.Array, axis: int, runs: list[range]) -> jax.Array:
    """The kernel for `_copies`. A tap that two runs hold is zero in the second."""
    taps = np.array(runs)
    first = np.unique(taps, return_index=True)[1]
    once = np.full(taps.shape, kernel.shape[axis])
    once.flat[first] = taps.flat[first]
    by_run = jnp.take(kernel, once, axis, mode="fill", fill_value=0)
    return lax.collapse(jnp.moveaxis(by_run, axis, 4), 4, 6)
