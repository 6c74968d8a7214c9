"""The backends that call the C++ kernels, on a CPU."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from hyperjax.algebra import REAL, Algebra
from hyperjax.backends.base import Backend, Problem, Weights
from hyperjax.backends.tiled import Patches
from hyperjax.backends.xla import Block
from hyperjax.native import convolution, groups, library
from hyperjax.native.folding import Folding
from hyperjax.ops import factors
from hyperjax.ops.block import Epilogue
from hyperjax.ops.geometry import Geometry

# Costs count multiply-adds of vectors of this many floats.
_LANES = 16
# For a vector: to make a product's operand, to go between pixels and a point, and to copy it.
_SPREAD_COST, _TRANSFORM_COST, _COPY_COST = 4, 12, 40
# To factorise a rule of n components is about this many times n⁶.
_SOLVING_COST = 150
# XLA is faster for a rule of more components, and for a large matrix that meets fewer rows.
_MOST_COMPONENTS, _LEAST_ROWS = 8, 256
# Beyond these, the matrices and the copies take long to trace, and XLA is about as fast.
_MOST_TAPS, _MOST_SLICES = 1024, 32


def _vectors(channels: int) -> int:
    return math.ceil(channels / _LANES)


def _has_kernels(problem: Problem) -> bool:
    return len(problem.geometry.axes) <= 3 and library.serves(problem.dtype)


@dataclasses.dataclass(frozen=True)
class Native(Backend):
    """Winograd's method and the factorisation, within the cache.

    The weights stay the kernel and any rule: reading their expansion is slower than making it.

    Attributes:
        algebra: It may also be `REAL`, which needs no rule.
        largest_tile: The most outputs along an axis. The layout chooses up to that.
        products: Into how many the kernels try to factorise a learned rule, or 0 for no try.
    """

    largest_tile: int = 1
    products: int = 0
    suits_any_platform = True  # A native operation has the block kernel within it.

    @classmethod
    def variants(cls, problem: Problem, algebra: Algebra | None) -> Sequence[Backend]:
        is_both = any(min(a.stride, a.input_dilation) > 1 for a in problem.geometry.axes)
        if is_both or not _has_kernels(problem):
            return []
        found = [cls(REAL if problem.algebra == REAL else algebra, problem.largest_tile)]
        if problem.has_factorable_rule:
            found.append(cls(None, problem.largest_tile, factors.PRODUCTS[problem.n]))
        return [each for each in found if each._has_small_window(problem)]

    def _folding(self, problem: Problem) -> Folding:
        is_factorised = bool(self.algebra or self.products)
        return Folding.of(problem.geometry, problem.n, problem.inputs // problem.n, is_factorised)

    def _has_small_window(self, problem: Problem) -> bool:
        folding = self._folding(problem)
        return Geometry(folding.folded_axes).taps <= _MOST_TAPS and folding.slices <= _MOST_SLICES

    def cost(self, problem: Problem) -> float:
        """For one output pixel. A thin layer is cheaper unfactorised."""
        folding = self._folding(problem)
        n, products = self.factorisation.outputs.shape if self.factorisation else (1, 1)
        if self.products:
            n, products = problem.n, self.products
        elif problem.geometry.groups > 1 and not self.algebra:  # Each block is then a product.
            n, products = problem.n, problem.n**2
        inputs, outputs = problem.inputs * folding.copies, problem.outputs
        each = products * inputs // n * _vectors(outputs // n)
        if products > 1:
            each += products * _SPREAD_COST * (_vectors(inputs // n) + _vectors(outputs // n))
        each += _TRANSFORM_COST * (_vectors(inputs) + _vectors(outputs))
        # Winograd's method about halves the taps of each axis.
        points = math.prod(
            max(1, axis.window / 2) / axis.input_dilation for axis in folding.folded_axes
        )
        solving = _SOLVING_COST * n**6 if self.products and not problem.is_prepared else 0
        return problem.geometry.groups * points * each + solving / problem.rows

    def wins(self, problem: Problem) -> bool:
        if self.algebra is None:
            return problem.n <= _MOST_COMPONENTS
        has_rows = problem.rows >= _LEAST_ROWS
        return problem.geometry.taps > 1 or not problem.has_large_kernel or has_rows

    def prepare(self, rule: jax.Array, kernel: jax.Array, geometry: Geometry) -> Weights:
        return Weights([kernel] if self.algebra else [kernel, rule], len(kernel), self)

    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        options = self.precision, self.largest_tile, self.products
        layer = convolution.Convolution(geometry, self.algebra, weights.arrays[0].shape, *options)
        return layer(x, weights.arrays, epilogue)


class Depthwise(Block):
    """Thin groups side by side in the lanes of vectors, by the block kernel."""

    suits_any_platform = True

    @classmethod
    def variants(cls, problem: Problem, algebra: Algebra | None) -> Sequence[Backend]:
        return [cls()] if problem.geometry.groups > 1 and _has_kernels(problem) else []

    def cost(self, problem: Problem) -> float:
        inputs, outputs, geometry = problem.inputs, problem.outputs, problem.geometry
        copied = sum(channels for channels in (inputs, outputs) if channels > problem.n)
        return _vectors(geometry.groups) * (geometry.taps * inputs * outputs + _COPY_COST * copied)

    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        return epilogue(groups.convolve(x, weights.arrays[0], weights.n, geometry, self.precision))


class Panels(Patches):
    """A factorised dense layer, for a loop's many products with a few rows.

    XLA would pack the matrices again for each. No method takes it: see `product.for_loop`.
    """

    def convolve(self, x: jax.Array, arrays: Sequence[jax.Array], geometry: Geometry) -> jax.Array:
        assert self.algebra
        product = convolution.FewRows(self.algebra, self.precision)
        return (product.portable if x.shape[0] == 0 else product)(x.astype(jnp.float32), *arrays)[0]
