"""One convolution, by its definition and as calls to the native kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hyperjax.algebra import REAL, Algebra
from hyperjax.native import library
from hyperjax.native.primitive import Arrays, Shape
from hyperjax.ops import block
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.ops.native_layout import (
    LOCAL_TILE,
    REAL_PRODUCT,
    Folding,
    Layout,
    as_arguments,
    describe,
)
from hyperjax.ops.outliers import has_masked_tap


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A product over up to two axes, whose kernel has the shape ``(n, *window, inputs, outputs)``.

    With an ``algebra``, which is `REAL` or has a factorisation, its weights are the kernel alone.
    Without one, they are the kernel and a rule. A tile has up to ``largest_tile`` outputs a side.
    """

    geometry: Geometry
    algebra: Algebra | None
    kernel_shape: Shape
    precision: lax.PrecisionLike
    largest_tile: int

    def shape(self, array: str, batch: int) -> Shape:
        """That of the "input", the "output" or the "kernel"."""
        n, *_, inputs, outputs = self.kernel_shape
        if array == "input":
            return (batch, *(axis.size for axis in self.geometry.axes), n * inputs)
        if array == "output":
            return (batch, *self.geometry.outputs, n * outputs)
        return self.kernel_shape

    def by_definition(
        self, x: jax.Array, weights: Arrays, scale: jax.Array | None = None
    ) -> jax.Array:
        kernel, rule = weights[0], self.algebra.rule if self.algebra else weights[1]
        real = kernel[0] if self.algebra == REAL else block.block_kernel(rule, kernel)
        if scale is not None:
            real = (real * scale).astype(real.dtype)
        return block.real_convolution(x, real, self.geometry, self.precision)

    def output(
        self, x: jax.Array, weights: Arrays, finish: Arrays = (), relu: bool = False
    ) -> jax.Array:
        """``finish`` holds a scale, a shift and perhaps a residual."""
        operands = [self._fold("input", x), *self._filters(weights), *map(jnp.ravel, finish)]
        return self._call("output", x, operands, transposed=False, relu=relu)[0]

    def input_gradient(self, gradient: jax.Array, weights: Arrays) -> jax.Array:
        operands = [self._fold("output", gradient), *self._filters(weights)]
        return self._call("input", gradient, operands, transposed=True)[0]

    def weight_gradients(self, x: jax.Array, gradient: jax.Array, weights: Arrays = ()) -> Arrays:
        """Only a rule's gradient needs the ``weights``."""
        operands = [self._fold("input", x), self._fold("output", gradient)]
        return self._call("kernel", x, operands + (self._fold_weights(weights) if weights else []))

    @property
    def _folding(self) -> Folding:
        down, across = (Axis(1, 1), Axis(1, 1), *self.geometry.axes)[-2:]
        return Folding.of((down, across), self.kernel_shape[-2])

    def _fold(self, name: str, array: jax.Array) -> jax.Array:
        """An array as the kernels take it: with two spatial axes, and a long window folded."""
        array = jnp.expand_dims(array, range(1, 3 - len(self.geometry.axes)))
        if name == "input":
            return self._folding.input(array, self.kernel_shape[0])
        return self._folding.kernel(array) if name == "kernel" else array

    def _fold_weights(self, weights: Arrays) -> list[jax.Array]:
        return [self._fold("kernel", weights[0]), *weights[1:]]

    def _filters(self, weights: Arrays) -> list[ArrayLike]:
        """Whether a tap is masked, which folding would hide, and then the folded weights."""
        is_masked = self.largest_tile > 1 and self.geometry.taps > 1 and has_masked_tap(weights[0])
        return [is_masked, *self._fold_weights(weights)]

    def _layouts(self, batch: int) -> list[Layout]:
        """The fastest and, unless it has one output a tile, those for outliers and for masks."""
        product = (self.algebra and self.algebra.factorisation) or REAL_PRODUCT
        up_to = functools.partial(describe, self._folding.folded_axes, product, batch)
        fast = up_to(self.largest_tile)
        return [fast] if max(fast.tiles) == 1 else [fast, up_to(LOCAL_TILE), up_to(1)]

    def _call(self, wanted: str, images: jax.Array, operands: list[Any], **options: Any) -> Arrays:
        def fold(array: jax.Array) -> jax.Array:
            return self._fold(wanted, array)

        result = jnp.zeros_like(images, jnp.float32, self.shape(wanted, len(images)))
        shapes = [jax.eval_shape(fold, result).shape]
        if wanted == "kernel" and not self.algebra:
            shapes.append(3 * self.kernel_shape[:1])
        layouts = self._layouts(len(images))
        if wanted == "input":
            layouts = [layout.transposed() for layout in layouts]
        matrices, grids = as_arguments(layouts)
        found, *rule_gradient = library.call(
            "kernel_gradient" if wanted == "kernel" else "convolve",
            shapes,
            [*matrices, *operands],
            has_rule=not self.algebra,
            **grids,
            **options,
        )
        return [*jax.linear_transpose(fold, result)(found), *rule_gradient]
