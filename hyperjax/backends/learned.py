"""The backend that factorises a learned rule in JAX, on any platform."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.backends.base import Backend, Weights
from hyperjax.native.primitive import Arrays, Operation, Shape, Tangents
from hyperjax.ops.block import Epilogue, block_convolution, block_kernel, real_convolution
from hyperjax.ops.factors import factorise
from hyperjax.ops.geometry import Geometry


class FactoredRule(Backend):
    """One of XLA's products for each factor, if the rule has good ones, and else the block kernel.

    The gradients of the kernel and of the rule always come from that of the block kernel.
    """

    def prepare(self, rule: jax.Array, kernel: jax.Array, geometry: Geometry) -> Weights:
        weights, *others = factorise(rule)
        parts = jnp.einsum("kc,c...->k...", weights, lax.stop_gradient(kernel), precision="highest")
        return Weights(
            [block_kernel(rule, kernel, geometry.groups), parts, *others], len(kernel), self
        )

    def apply(
        self, x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry
    ) -> jax.Array:
        shapes = x.shape[1:], (*geometry.outputs, weights.arrays[0].shape[-1])
        product = _Product(weights.n, geometry, self.precision, *shapes)
        return epilogue(product(x, *weights.arrays)[0])


@dataclasses.dataclass(frozen=True)
class _Product(Operation):
    """``(images, block kernel, *the same as factors)``: the output, or the input's gradient.

    To JAX it is a function of the first two alone. The factors are just a faster way to it.
    """

    n: int
    geometry: Geometry
    precision: lax.PrecisionLike
    input_shape: Shape
    output_shape: Shape
    transposed: bool = False
    by_example = [True] + 5 * [False], [True]

    def portable(self, *operands: jax.Array) -> Arrays:
        images, kernel, parts, outputs, inputs, is_exact = operands

        def by_factors(x: jax.Array) -> jax.Array:
            x = x.reshape(*x.shape[:-1], self.n, x.shape[-1] // self.n)
            spread = jnp.einsum("ki,...ia->k...a", inputs, x, precision="highest")
            products = jax.vmap(self._convolve)(spread, parts)
            y = jnp.einsum("ko,k...b->...ob", outputs, products, precision="highest")
            return lax.collapse(y, -2).astype(x.dtype)

        return [lax.cond(is_exact, self._oriented(by_factors), self._by_block(kernel), images)]

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [(operands[0][0], *(self.input_shape if self.transposed else self.output_shape))]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        results, of_images, of_kernel = self(*operands), *tangents[:2]
        terms = [] if of_images is None else [self(of_images, *operands[1:])[0]]
        terms += [] if of_kernel is None else [self._by_block(of_kernel)(operands[0])]
        return results, [functools.reduce(jnp.add, terms)]

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        weights = [operand for operand in operands if operand is not None]
        other_way = dataclasses.replace(self, transposed=not self.transposed)
        return [*other_way(*cotangents, *weights), *len(weights) * [None]]

    def _by_block(self, kernel: jax.Array) -> Callable[[jax.Array], jax.Array]:
        options = self.n, self.geometry, self.precision
        return self._oriented(lambda x: block_convolution(x, kernel, *options))

    def _convolve(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return real_convolution(x, kernel, self.geometry, self.precision)

    def _oriented(
        self, product: Callable[[jax.Array], jax.Array]
    ) -> Callable[[jax.Array], jax.Array]:
        def backward(gradient: jax.Array) -> jax.Array:
            x = jnp.zeros_like(gradient, shape=(gradient.shape[0], *self.input_shape))
            return jax.linear_transpose(product, x)(gradient)[0]

        return backward if self.transposed else product
