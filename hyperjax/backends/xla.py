"""The backends that are XLA's own convolution or matrix product, on any platform."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.algebra import Algebra
from hyperjax.backends.base import Backend, Problem, Weights
from hyperjax.ops.block import Epilogue, block_kernel, real_convolution, swap_channel_blocks
from hyperjax.ops.geometry import Geometry

# How many times smaller than the block kernel the expanded input must be, to take its place.
_UNEXPANDED_MARGIN = 4
_MOST_UNEXPANDED_COMPONENTS = 8
# So few rows do not repay making a factorisation's matrices.
_MOST_UNFACTORISED_ROWS = 8


class Block(Backend):
    """The definition: one real convolution, by the block kernel.

    With an algebra, it is one for each product of the factorisation. A subclass computes those real
    convolutions in another way, by its own `arrange` and `convolve`.
    """

    def prepare(self, rule: jax.Array, kernel: jax.Array, geometry: Geometry) -> Weights:
        arrays = self.arrange(self.expand(rule, kernel, geometry.groups), geometry)
        return Weights(arrays, len(kernel), self)

    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        # A block kernel wants each group's channels together, and a factorisation each component's.
        mixed, groups = 1 if self.algebra else weights.n, geometry.groups
        y = self.convolve(swap_channel_blocks(x, mixed, groups), weights.arrays, geometry)
        return epilogue(swap_channel_blocks(y, groups, mixed), x.dtype)

    def multiply(
        self,
        x: jax.Array,
        rule: jax.Array,
        kernel: jax.Array,
        epilogue: Epilogue,
        geometry: Geometry,
    ) -> jax.Array:
        n, kernel = len(kernel), self.expand(rule, kernel, geometry.groups)
        # The components of a factorisation share their weights, so its scale waits for the output.
        if epilogue.scale is not None and not self.algebra:
            scale = swap_channel_blocks(epilogue.scale, n, geometry.groups)
            kernel = (kernel * scale).astype(kernel.dtype)
            epilogue = dataclasses.replace(epilogue, scale=None)
        weights = Weights(self.arrange(kernel, geometry, is_used_once=True), n, self)
        return self.apply(x, weights, epilogue, geometry)

    def expand(self, rule: jax.Array, kernel: jax.Array, groups: int) -> jax.Array:
        """The block kernel as one component, unless the components are to be factorised."""
        return kernel if self.algebra else block_kernel(rule, kernel, groups)[None]

    def arrange(
        self, kernel: jax.Array, geometry: Geometry, is_used_once: bool = False
    ) -> list[jax.Array]:
        """The weights of each real convolution, from the result of `expand`."""
        if self.factorisation:
            return _combine(self.factorisation.weights, jnp.unstack(kernel))
        return [kernel[0]]

    def convolve(self, x: jax.Array, arrays: Sequence[jax.Array], geometry: Geometry) -> jax.Array:
        by_kernel = functools.partial(real_convolution, geometry=geometry, precision=self.precision)
        return self.sum_of_products(by_kernel, x, arrays, -1)

    def sum_of_products(
        self,
        multiply: Callable[..., jax.Array],
        x: jax.Array,
        arrays: Sequence[jax.Array],
        axis: int,
    ) -> jax.Array:
        """One real product for each of the ``arrays``. The components lie along ``axis``."""
        if not self.factorisation:
            return multiply(x, arrays[0])
        _, inputs, outputs = self.factorisation
        operands = _combine(inputs, jnp.split(x, len(outputs), axis))
        # Unlike one batched product, these run side by side and keep their weights in cache.
        products = list(map(multiply, operands, arrays))
        return jnp.concatenate(_combine(outputs, products), axis)


def _combine(matrix: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
    """``matrix @ parts``, without the terms that are zero."""
    zero = jnp.zeros_like(parts[0])
    return [
        sum((c * part for c, part in zip(row, parts, strict=True) if c), zero)
        for row in matrix.tolist()
    ]


class Unexpanded(Backend):
    """A dense layer as ``y[o] = Σ_c (Σ_i rule[c][o][i] · x[i]) @ kernel[c]``.

    It has the block kernel's arithmetic, but reads ``1 / n`` as many weights, and writes none.
    """

    @classmethod
    def variants(cls, problem: Problem, algebra: Algebra | None) -> Sequence[Backend]:
        return [] if problem.geometry.axes or algebra else [cls()]

    def wins(self, problem: Problem) -> bool:
        """For a large matrix and a few rows, it is cheaper to expand the rows ``n`` times."""
        gains_by_factors = problem.is_prepared or problem.batch > _MOST_UNFACTORISED_ROWS
        if (
            problem.factorable() and gains_by_factors
        ) or not 1 < problem.n <= _MOST_UNEXPANDED_COMPONENTS:
            return False
        has_few_rows = _UNEXPANDED_MARGIN * problem.n * problem.batch <= problem.outputs
        return has_few_rows and problem.has_large_kernel

    def prepare(self, rule: jax.Array, kernel: jax.Array, geometry: Geometry) -> Weights:
        return Weights([kernel, rule], len(kernel), self)

    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        kernel, rule = weights.arrays
        rows, (n, inputs, outputs) = x.shape[0], kernel.shape
        parts = x.reshape(rows, n, inputs)
        terms = (rule[:, :, i].T[:, :, None] * parts[:, i, None, None] for i in range(n))
        mixed = functools.reduce(jnp.add, terms).astype(x.dtype).reshape(rows * n, n * inputs)
        y = jnp.matmul(mixed, kernel.reshape(n * inputs, outputs), precision=self.precision)
        return epilogue(y.reshape(rows, n * outputs))
