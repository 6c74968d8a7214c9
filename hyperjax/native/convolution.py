"""The hypercomplex product on the native kernels.

`Convolution` turns a layer into calls of the kernels, and the operations after it give those calls
their derivatives. A dense layer for the steps of a loop comes last.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from hyperjax.algebra import REAL, Algebra
from hyperjax.native import library
from hyperjax.native.folding import Folding
from hyperjax.native.layout import (
    REAL_PRODUCT,
    Layout,
    as_arguments,
    describe,
    with_three_axes,
)
from hyperjax.native.primitive import (
    Arrays,
    Bilinear,
    Gradients,
    Operation,
    Shape,
    Tangents,
    Weighted,
    jvp_of,
)
from hyperjax.ops import block
from hyperjax.ops.block import Epilogue
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.winograd import LOCAL_TILE, has_masked_tap

_PANEL = 32  # `kPanel` in the kernels.


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A product over up to three axes, by a kernel of the shape ``(n, *window, inputs, outputs)``.

    With an ``algebra``, which is `REAL` or has a factorisation, its weights are the kernel alone.
    Without one, they are the kernel and a rule. A tile has up to ``largest_tile`` outputs a side.
    The output and the input's gradient try to factorise a rule into ``products``, unless that is 0.
    """

    geometry: Geometry
    algebra: Algebra | None
    kernel_shape: Shape
    precision: lax.PrecisionLike
    largest_tile: int
    products: int = 0

    def __call__(self, x: jax.Array, weights: Arrays, epilogue: Epilogue) -> jax.Array:
        """The product and its ``epilogue``, in one pass if that has a scale or a shift."""
        scale, shift, residual = epilogue.scale, epilogue.shift, epilogue.residual
        has_other_type = residual is not None and residual.dtype != x.dtype
        if (scale is None and shift is None) or has_other_type:
            return epilogue(self.product()(x, *weights)[0])
        ones = jnp.ones(self.shape("output", 1)[-1], x.dtype)
        terms = [ones * (1 if scale is None else scale), ones * (0 if shift is None else shift)]
        if residual is not None:
            terms.append(residual)
        return _Fused(self, epilogue.relu)(x, *weights, *terms)[0]

    def product(self) -> Operation:
        shapes = self.shape("input", 1)[1:], self.shape("output", 1)[1:], (self.kernel_shape,)
        return (_Product if self.algebra else _ProductWithRule)("output", *shapes, self)

    def shape(self, array: str, batch: int) -> Shape:
        """That of the "input", the "output" or the "kernel"."""
        (n, *_, inputs, outputs), groups = self.kernel_shape, self.geometry.groups
        if array == "input":
            return (batch, *(axis.size for axis in self.geometry.axes), n * groups * inputs)
        if array == "output":
            return (batch, *self.geometry.outputs, n * outputs)
        return self.kernel_shape

    def by_definition(
        self, x: jax.Array, weights: Arrays, scale: jax.Array | None = None
    ) -> jax.Array:
        kernel, rule = weights[0], self.algebra.rule if self.algebra else weights[1]
        groups = self.geometry.groups
        real = kernel[0] if self.algebra == REAL else block.block_kernel(rule, kernel, groups)
        if scale is not None:
            real = (real * block.swap_channel_blocks(scale, len(kernel), groups)).astype(real.dtype)
        return block.block_convolution(x, real, len(kernel), self.geometry, self.precision)

    def convolve(
        self,
        wanted: str,
        images: jax.Array,
        weights: Arrays,
        terms: Arrays = (),
        relu: bool = False,
    ) -> Arrays:
        """The "output" from the input, or the gradient of the "input" from that of the output.

        ``terms`` are the epilogue's: a scale, a shift and perhaps a residual.
        """
        transposed = wanted == "input"
        given = self._fold("output" if transposed else "input", images)
        # Folding would hide a masked tap from the kernel.
        is_masked = self.largest_tile > 1 and self.geometry.taps > 1 and has_masked_tap(weights[0])
        operands = [given, is_masked, *self._kernel_and_rule(weights), *flat_terms(terms)]
        options = {"transposed": transposed, "relu": relu, "products": self.products}
        return self._call(wanted, images, operands, **options)

    def weight_gradients(self, x: jax.Array, gradient: jax.Array, weights: Arrays = ()) -> Arrays:
        """Only a rule's gradient needs the ``weights``."""
        operands = [self._fold("input", x), self._fold("output", gradient)]
        return self._call("kernel", x, [*operands, *self._kernel_and_rule(weights)])

    @property
    def _folding(self) -> Folding:
        n, *_, inputs, _ = self.kernel_shape
        return Folding.of(self.geometry, n, inputs, bool(self.algebra or self.products))

    def _fold(self, name: str, array: jax.Array) -> jax.Array:
        """An array as the kernels take it: with three spatial axes, and a long window folded.

        Each group of a component is a component of its own.
        """
        array, groups = with_three_axes(array, self.geometry), self.geometry.groups
        if name == "input":
            return self._folding.input(array, self.kernel_shape[0] * groups)
        if name == "output":
            return array
        by_group = array.reshape(*array.shape[:-1], groups, -1)
        return self._folding.kernel(lax.collapse(jnp.moveaxis(by_group, -2, 1), 0, 2))

    def _kernel_and_rule(self, weights: Arrays) -> list[ArrayLike]:
        kernel = self._fold("kernel", weights[0]) if weights else library.absent(5)
        return [kernel, library.absent(3) if self.algebra else weights[1]]

    def _layouts(self, batch: int, transposed: bool) -> list[Layout]:
        """The fastest and, unless it has one output a tile, those for outliers and for masks."""
        product = (self.algebra and self.algebra.factorisation) or REAL_PRODUCT
        up_to = functools.partial(
            describe, self._folding.folded_axes, product, batch, transposed=transposed
        )
        fast = up_to(self.largest_tile)
        return [fast, up_to(LOCAL_TILE), up_to(1)] if fast.has_large_tiles else [fast]

    def _call(self, wanted: str, images: jax.Array, operands: list[Any], **options: Any) -> Arrays:
        fold = functools.partial(self._fold, wanted)
        result = jnp.zeros_like(images, jnp.float32, self.shape(wanted, len(images)))
        shapes = [jax.eval_shape(fold, result).shape]
        if wanted == "kernel" and not self.algebra:
            shapes.append(3 * self.kernel_shape[:1])
        axes = self._folding.folded_axes
        if wanted == "input":
            axes = tuple(axis.transposed() for axis in axes)
        matrices, grids = as_arguments(self._layouts(len(images), wanted == "input"), axes)
        name = "kernel_gradient" if wanted == "kernel" else "convolve"
        options |= grids | {"groups": self.geometry.groups}
        found, *rule_gradient = library.call(name, shapes, operands + matrices, **options)
        return [*jax.linear_transpose(fold, result)(found), *rule_gradient]


def flat_terms(terms: Arrays) -> list[ArrayLike]:
    """An epilogue's scale, shift and residual as the kernels take them."""
    return [*map(jnp.ravel, terms), *(3 - len(terms)) * [library.absent(1)]]


@dataclasses.dataclass(frozen=True)
class _Product(Bilinear):
    """By a fixed algebra, so the weights are the kernel alone."""

    convolution: Convolution

    def portable(self, *operands: jax.Array) -> Arrays:
        return self.derive(self.convolution.by_definition, operands)

    def native(self, *operands: jax.Array) -> Arrays:
        first, *others = operands
        if self.wanted == "weights":
            return self.convolution.weight_gradients(first, others[0])
        return self.convolution.convolve(self.wanted, first, others)


@dataclasses.dataclass(frozen=True)
class _ProductWithRule(Weighted, _Product):
    """Gives the "output" or the "input" alone. It is linear in the kernel and the rule apart."""

    weight_count = 2
    jvp = Bilinear.jvp  # Unlike another `Weighted`, it has a kernel for the examples' tangent too.

    def native_gradients(self, operands: Arrays, gradient: jax.Array) -> Arrays:
        given, *weights = operands
        x, y = (given, gradient) if self.wanted == "output" else (gradient, given)
        return self.convolution.weight_gradients(x, y, weights)

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        given, kernel, rule = operands
        if given is None:
            return super().transpose(cotangents, operands)
        # It is linear in one of the weights, whose value then does not matter.
        shape = self.convolution.kernel_shape
        if kernel is None:
            kernel = jnp.zeros_like(given, shape=shape)
        if rule is None:
            rule = jnp.zeros_like(given, jnp.float32, 3 * shape[:1])
        return [None, *Gradients(self)(given, kernel, rule, *cotangents)]


@dataclasses.dataclass(frozen=True)
class _Fused(Operation):
    """``(x, *weights, scale, shift[, residual])``: the convolution with its epilogue."""

    convolution: Convolution
    relu: bool

    def portable(self, *operands: jax.Array) -> Arrays:
        x, weights, (scale, shift, *residual) = self._split(operands)
        epilogue = Epilogue(None, shift, residual[0] if residual else None, self.relu)
        return [epilogue(self.convolution.by_definition(x, weights, scale))]

    def native(self, *operands: jax.Array) -> Arrays:
        return self.convolution.convolve("output", *self._split(operands), self.relu)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [self.convolution.shape("output", operands[0][0])]

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        return [*self.convolution.product().by_example[0], False, False, True], [True]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        def in_steps(*operands: jax.Array, relu: bool = False) -> Arrays:
            x, weights, (scale, shift, *residual) = self._split(operands)
            epilogue = Epilogue(scale, shift, residual[0] if residual else None, relu)
            return [epilogue(self.convolution.product()(x, *weights)[0])]

        if self._split(tangents)[2][0] is not None:  # The scale's needs the bare product.
            return jvp_of(functools.partial(in_steps, relu=self.relu), operands, tangents)
        (y,), (tangent,) = self(*operands), jvp_of(in_steps, operands, tangents)[1]
        return [y], [jnp.where(y > 0, tangent, 0) if self.relu else tangent]

    def _split(self, operands: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any]]:
        end = 2 if self.convolution.algebra else 3
        return operands[0], operands[1:end], operands[end:]


def in_panels(matrices: jax.Array) -> list[jax.Array]:
    """``(products, inputs, outputs)`` as the kernel reads them, and their transposes likewise."""

    def laid_out(matrices: jax.Array) -> jax.Array:
        padded = jnp.pad(matrices, [(0, 0), (0, 0), (0, -matrices.shape[2] % _PANEL)])
        return jnp.moveaxis(padded.reshape(*padded.shape[:2], -1, _PANEL), 2, 0)

    return [laid_out(matrices), laid_out(matrices.mT)]


@dataclasses.dataclass(frozen=True)
class FewRows(Operation):
    """``(x, *in_panels(matrices))``: a factorised dense layer. Its transpose reads the last."""

    algebra: Algebra
    precision: lax.PrecisionLike
    backward: bool = False
    by_example = [True, False, False], [True]

    def portable(self, *operands: jax.Array) -> Arrays:
        x, panels, transposed = operands
        source, target = (matrix.astype(np.float32) for matrix in self._to_products)
        parts = x.reshape(x.shape[0], self.algebra.n, panels.shape[2])
        spread = jnp.einsum("pc,rci->pri", source, parts, precision="highest")
        products = jnp.einsum("pri,apiw->praw", spread, panels, precision=self.precision)
        products = lax.collapse(products, 2)[..., : transposed.shape[2]]
        return [lax.collapse(jnp.einsum("pc,pro->rco", target, products, precision="highest"), 1)]

    def native(self, *operands: jax.Array) -> Arrays:
        shapes = self.shapes(*(operand.shape for operand in operands))
        return library.call("few_rows", shapes, [*self._to_products, *operands[:2]])

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [(operands[0][0], self.algebra.n * operands[2][2])]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        if tangents[0] is None or tangents[1] is not None:
            return jvp_of(self.portable, operands, tangents)
        return self(*operands), self(tangents[0], *operands[1:])

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        _, panels, transposed = operands
        assert panels is not None and transposed is not None
        other_way = dataclasses.replace(self, backward=not self.backward)
        return [*other_way(cotangents[0], transposed, panels), None, None]

    @property
    def _to_products(self) -> list[np.ndarray]:
        """From the components of the operand, and from those of the result."""
        assert self.algebra.factorisation
        matrices = [self.algebra.factorisation.inputs, self.algebra.factorisation.outputs.T]
        return matrices[::-1] if self.backward else matrices
