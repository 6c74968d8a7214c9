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
from hyperjax.native import convolution, library
from hyperjax.native.layout import folded_runs
from hyperjax.ops.block import Epilogue
from hyperjax.ops.geometry import Geometry

# The floats in a vector, and what it costs, in multiply-adds of vectors, to make one of a
# factorisation's operands.
_LANES, _SPREAD_COST = 16, 4
# XLA is faster for a rule of more components, and for a large matrix that meets fewer rows.
_MOST_COMPONENTS, _LEAST_ROWS = 8, 256
# A thin layer's input is copied for each run of its taps. Beyond this, XLA is about as fast.
_MOST_FOLDED_RUNS = 8


@dataclasses.dataclass(frozen=True)
class Native(Backend):
    """Winograd's method and the factorisation, within the cache.

    The weights stay the kernel and any rule: reading their expansion is slower than making it.

    Attributes:
        algebra: It may also be `REAL`, which needs no rule.
        largest_tile: The most outputs along an axis. The layout chooses up to that.
    """

    largest_tile: int = 1
    suits_any_platform = True  # A native operation has the block kernel within it.

    @classmethod
    def variants(cls, problem: Problem, algebra: Algebra | None) -> Sequence[Backend]:
        axes, channels = problem.geometry.axes, problem.inputs // problem.n
        if len(axes) > 2 or not (problem.geometry.is_plain and library.serves(problem.dtype)):
            return []
        if problem.has_long_window or any(
            len(folded_runs(axis, channels)) > _MOST_FOLDED_RUNS for axis in axes
        ):
            return [Block()]
        return [cls(REAL if problem.algebra == REAL else algebra, problem.largest_tile)]

    def cost(self, problem: Problem) -> float:
        """In multiply-adds of vectors, for one pixel. A thin layer is cheaper unfactorised."""

        def vectors(channels: int) -> int:
            return math.ceil(channels / _LANES)

        if not self.factorisation:
            return problem.inputs * vectors(problem.outputs)
        n, products = self.factorisation.outputs.shape
        inputs, outputs = problem.inputs // n, problem.outputs // n
        spread = _SPREAD_COST * (vectors(inputs) + vectors(outputs))
        return products * (inputs * vectors(outputs) + spread)

    def wins(self, problem: Problem) -> bool:
        if self.algebra is None:
            return problem.n <= _MOST_COMPONENTS
        rows = problem.batch * math.prod(problem.geometry.outputs)
        return problem.geometry.taps > 1 or not problem.has_large_kernel or rows >= _LEAST_ROWS

    def prepare(self, rule: jax.Array, kernel: jax.Array, geometry: Geometry) -> Weights:
        return Weights([kernel] if self.algebra else [kernel, rule], len(kernel), self)

    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        shape = weights.arrays[0].shape
        layer = convolution.Convolution(
            geometry, self.algebra, shape, self.precision, self.largest_tile
        )
        return layer(x, weights.arrays, epilogue)


class Panels(Patches):
    """A factorised dense layer, for a loop's many products with a few rows.

    XLA would pack the matrices again for each. No method takes it: see `product.for_loop`.
    """

    def convolve(self, x: jax.Array, arrays: Sequence[jax.Array], geometry: Geometry) -> jax.Array:
        assert self.algebra
        product = convolution.FewRows(self.algebra, self.precision)
        return (product.portable if x.shape[0] == 0 else product)(x.astype(jnp.float32), *arrays)[0]
