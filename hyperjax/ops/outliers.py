"""Keeps an outlier within the outputs whose window holds it, on the Winograd paths of JAX.

Each output of a tile is a sum over all the tile's pixels, in which those outside its window cancel,
but for their rounding errors. So tiles serve only while their pixels are of one order of magnitude,
and patches otherwise. A gradient has outliers of its own, so each derivative decides for itself.
A pixel under a masked tap has to cancel too, so such a kernel never takes tiles.
``kernels/outliers.cc`` does the same for the native path.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.native.primitive import Arrays, Operation, Shape, Tangents
from hyperjax.ops.geometry import Axis
from hyperjax.ops.winograd import Tiling, on_grid

# A tile may hold values this many times the largest in each of its windows.
_MOST_RATIO = 16


class Product(Protocol):
    """A hashable convolution by tiles, which is linear in its images and in its matrices."""

    @property
    def tilings(self) -> Sequence[Tiling]: ...

    def patches(self) -> "Product": ...

    def matrices(self, kernel: jax.Array) -> Arrays: ...

    def __call__(self, x: jax.Array, matrices: Arrays) -> jax.Array: ...


def guarded(product: Product, x: jax.Array, matrices: Arrays, kernel: jax.Array) -> jax.Array:
    """By tiles or, where those would not be exact, by patches. ``matrices`` may be left empty."""
    outputs = [tiling.axis.outputs for tiling in product.tilings]
    channels = len(kernel) * kernel.shape[-1]
    shapes = tuple(array.shape for array in (*matrices, kernel))
    operation = _Guarded(product, x.shape[1:], (*outputs, channels), shapes, "output")
    return operation(x, *matrices, kernel)[0]


def has_masked_tap(kernel: jax.Array) -> jax.Array:
    """Whether some taps of ``kernel (n, *window, in, out)`` are zeros, and others are not.

    A mask of the window shows in any one input, and reading all would slow a small batch down.
    """
    is_zero = (kernel[..., -1, :] == 0).all((0, -1))
    return is_zero.any() & ~is_zero.all()


@dataclasses.dataclass(frozen=True)
class _Guarded(Operation):
    """Gives the "output" from ``(x, *weights)``, the gradient of the "input" from ``(gradient,
    *weights)``, or those of the "weights" from ``(x, gradient)``."""

    product: Product
    input_shape: Shape
    output_shape: Shape
    weight_shapes: tuple[Shape, ...]
    wanted: str

    def portable(self, *operands: jax.Array) -> Arrays:
        tiles, patches = self.product, self.product.patches()
        by_tiles = functools.partial(
            self._by, lambda x, w: tiles(x, w[:-1] or tiles.matrices(w[-1]))
        )
        by_patches = functools.partial(self._by, lambda x, w: patches(x, patches.matrices(w[-1])))
        takes_tiles = _is_even(operands[0], self.product.tilings, self.wanted == "input")
        if self.wanted != "weights":
            takes_tiles &= ~has_masked_tap(operands[-1])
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
    # On a CPU, XLA's maximum of a large array passes over a NaN.
    sizes = jnp.where(jnp.isnan(images), jnp.inf, jnp.abs(images))
    magnitudes = jnp.moveaxis(sizes.max(-1), 0, -1)
    inputs = [tiling.pixels().swapaxes(0, 1).reshape(tiling.tiles, -1) for tiling in tilings]
    outputs = [jnp.arange(t.tiles * t.tile).reshape(t.tiles, t.tile) for t in tilings]
    read, served = (outputs, inputs) if transposed else (inputs, outputs)
    windows = [_readers(t.axis) if transposed else Tiling(t.axis, 1).pixels()[0] for t in tilings]
    in_tile = _pooled(jnp.max, 0, magnitudes, read)
    in_weakest_window = _pooled(jnp.min, jnp.inf, _pooled(jnp.max, 0, magnitudes, windows), served)
    return jnp.all(jnp.isfinite(in_tile) & (in_tile / _MOST_RATIO <= in_weakest_window))


def _readers(axis: Axis) -> jax.Array:
    """The output that reads at each ``(pixel, tap)``; negative if none does."""
    pixel, tap = jnp.indices((axis.size, axis.window), jnp.int32, True)
    place = pixel * axis.input_dilation + axis.padding[0] - tap * axis.dilation
    return on_grid(place, axis.stride, axis.outputs)


def _pooled(
    reduce: Callable[..., jax.Array], outside: float, x: jax.Array, tables: Sequence[jax.Array]
) -> jax.Array:
    """Along each of the first axes, reduces the entries that each row of its table names."""
    for axis, table in enumerate(tables):
        places = jnp.where(table < 0, x.shape[axis], table)
        x = reduce(jnp.take(x, places, axis, mode="fill", fill_value=outside), axis + 1)
    return x
