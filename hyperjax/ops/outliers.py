"""Keeps an outlier within the outputs whose window holds it, on the Winograd paths of JAX.

Each output of a tile is a sum over all the tile's pixels, in which those outside its window cancel,
but for their rounding errors. So tiles serve only while their pixels are of one order of magnitude,
and patches otherwise. A gradient has outliers of its own, so each derivative decides for itself.
A pixel under a masked tap has to cancel too, so such a kernel never takes tiles.
``kernels/outliers.cc`` does the same for the native path.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hyperjax.native.primitive import Arrays, Operation, Shape, Tangents
from hyperjax.ops.winograd import Tiling

# A tile may hold values this many times the largest in each of its windows.
_MOST_RATIO = 16


class Product(Protocol):
    """A hashable function that is linear in its images, and in its list of weights."""

    @property
    def tilings(self) -> Sequence[Tiling]: ...

    def __call__(self, x: jax.Array, weights: Arrays) -> jax.Array: ...


def guarded(by_tiles: Product, by_patches: Product, x: jax.Array, weights: Arrays) -> jax.Array:
    """The first half of the ``weights`` is for the tiles, and the second for the patches."""
    like = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, *weights)]
    y = jax.eval_shape(by_tiles, like[0], like[1 : 1 + len(weights) // 2])
    shapes = tuple(array.shape for array in weights)
    operation = _Guarded(by_tiles, by_patches, x.shape[1:], y.shape[1:], shapes, "output")
    return operation(x, *weights)[0]


def has_masked_tap(kernel: jax.Array) -> jax.Array:
    """Whether some taps of ``kernel (parts, taps, inputs, outputs)`` are zeros, and others not.

    A mask of the window shows in any one input, and reading all would slow a small batch down.
    """
    is_zero = (kernel[:, :, -1] == 0).all((0, -1))
    return is_zero.any() & ~is_zero.all()


@dataclasses.dataclass(frozen=True)
class _Guarded(Operation):
    """Gives the "output" from ``(x, *weights)``, the gradient of the "input" from ``(gradient,
    *weights)``, or those of the "weights" from ``(x, gradient)``."""

    by_tiles: Product
    by_patches: Product
    input_shape: Shape
    output_shape: Shape
    weight_shapes: tuple[Shape, ...]
    wanted: str

    def portable(self, *operands: jax.Array) -> Arrays:
        half = len(self.weight_shapes) // 2
        by_tiles = functools.partial(self._by, lambda x, w: self.by_tiles(x, w[:half]))
        by_patches = functools.partial(self._by, lambda x, w: self.by_patches(x, w[half:]))
        takes_tiles = _is_even(operands[0], self.by_tiles.tilings, self.wanted == "input")
        if self.wanted != "weights":
            taps = math.prod(tiling.axis.window for tiling in self.by_patches.tilings)
            rows = [w[0].reshape(w.shape[1], taps, -1, w.shape[-1]) for w in operands[1 + half :]]
            takes_tiles &= ~has_masked_tap(jnp.concatenate(rows))
        return lax.cond(takes_tiles, by_tiles, by_patches, *operands)

    def native(self, *operands: jax.Array) -> Arrays:
        return self.portable(*operands)

    def _by(self, product: Callable[..., jax.Array], first: jax.Array, *rest: jax.Array) -> Arrays:
        if self.wanted == "output":
            return [product(first, rest)]
        zeros = [jnp.zeros_like(first, shape=shape) for shape in self.shapes(first.shape)]
        if self.wanted == "input":
            return list(jax.vjp(lambda x: product(x, rest), *zeros)[1](first))
        return list(jax.vjp(lambda *weights: product(first, weights), *zeros)[1](*rest))

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        if self.wanted == "weights":
            return self.weight_shapes
        image = self.output_shape if self.wanted == "output" else self.input_shape
        return [(operands[0][0], *image)]

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        weights = [False] * len(self.weight_shapes)
        return ([True, True], weights) if self.wanted == "weights" else ([True, *weights], [True])

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        (first, *rest), (change, *changes) = operands, tangents
        terms = [] if change is None else [self(change, *rest)]
        if any(t is not None for t in changes):
            pairs = zip(rest, changes, strict=True)
            terms.append(self(first, *(jnp.zeros_like(x) if t is None else t for x, t in pairs)))
        return self(*operands), [
            functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)
        ]

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        def giving(wanted: str) -> "_Guarded":
            return dataclasses.replace(self, wanted=wanted)

        first, *rest = operands
        known = [x for x in rest if x is not None]
        if self.wanted == "weights":
            if first is None:
                return [*giving("input")(*known, *cotangents), None]
            return [None, *giving("output")(first, *cotangents)]
        if first is None:
            other = "input" if self.wanted == "output" else "output"
            return [*giving(other)(*cotangents, *known), *[None] * len(rest)]
        images = (first, *cotangents) if self.wanted == "output" else (*cotangents, first)
        return [None, *giving("weights")(*images)]


def _is_even(images: jax.Array, tilings: Sequence[Tiling], transposed: bool) -> jax.Array:
    """Whether each tile's values are of the order of magnitude of each window that it serves.

    ``images`` are the convolution's input or, if ``transposed``, the gradient of its output.
    """
    magnitudes = jnp.moveaxis(jnp.abs(images).max(-1), 0, -1)
    inputs = [tiling.pixels().swapaxes(0, 1).reshape(tiling.tiles, -1) for tiling in tilings]
    outputs = [np.arange(t.tiles * t.tile).reshape(t.tiles, t.tile) for t in tilings]
    read, served = (outputs, inputs) if transposed else (inputs, outputs)
    windows = [Tiling(tiling.axis, 1).pixels()[0] for tiling in tilings]
    if transposed:
        windows = [_readers(each, t.axis.size) for each, t in zip(windows, tilings, strict=True)]
    in_tile = _pooled(jnp.max, 0, magnitudes, read)
    in_weakest_window = _pooled(jnp.min, np.inf, _pooled(jnp.max, 0, magnitudes, windows), served)
    return jnp.all(jnp.isfinite(in_tile) & (in_tile / _MOST_RATIO <= in_weakest_window))


def _readers(windows: np.ndarray, size: int) -> np.ndarray:
    """From the pixel at each ``(output, tap)`` to the output at each ``(pixel, tap)``, or -1."""
    outputs, taps = np.nonzero(windows >= 0)
    readers = np.full((size, windows.shape[1]), -1)
    readers[windows[outputs, taps], taps] = outputs
    return readers


def _pooled(
    reduce: Callable[..., jax.Array], outside: float, x: jax.Array, tables: Sequence[np.ndarray]
) -> jax.Array:
    """Along each of the first axes, reduces the entries that each row of its table names."""
    for axis, table in enumerate(tables):
        places = np.where(table < 0, x.shape[axis], table)
        x = reduce(jnp.take(x, places, axis, mode="fill", fill_value=outside), axis + 1)
    return x
