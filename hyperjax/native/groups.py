"""A convolution of many thin groups, such as a depthwise one, on the native kernels."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.native import library
from hyperjax.native.layout import three_axes, windows, with_three_axes
from hyperjax.native.primitive import Arrays, Bilinear
from hyperjax.ops.block import block_convolution
from hyperjax.ops.geometry import Geometry


def convolve(
    x: jax.Array, kernel: jax.Array, n: int, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    """The values of `block_convolution`."""
    shapes = x.shape[1:], (*geometry.outputs, kernel.shape[-1]), (kernel.shape,)
    return _ByGroups("output", *shapes, n, geometry, precision)(x, kernel)[0]


@dataclasses.dataclass(frozen=True)
class _ByGroups(Bilinear):
    n: int
    geometry: Geometry
    precision: lax.PrecisionLike

    def portable(self, *operands: jax.Array) -> Arrays:
        def product(x: jax.Array, weights: Arrays) -> jax.Array:
            return block_convolution(x, weights[0], self.n, self.geometry, self.precision)

        return self.derive(product, operands)

    def native(self, *operands: jax.Array) -> Arrays:
        images, other = operands
        axes, given = three_axes(self.geometry), self._images(images)
        by_weights = self.wanted == "weights"
        name = "groups_kernel_gradient" if by_weights else "convolve_groups"
        arrange = self._kernel if by_weights else self._images
        other = self._images(other) if by_weights else self._kernel(other)
        if self.wanted == "input":
            axes, other = tuple(axis.transposed() for axis in axes), other[::-1].swapaxes(1, 2)
        result = jnp.zeros_like(images, jnp.float32, self.shapes(images.shape)[0])
        shape = jax.eval_shape(arrange, result).shape
        (found,) = library.call(name, [shape], [given, other], windows=windows(axes))
        return jax.linear_transpose(arrange, result)(found)

    def _images(self, x: jax.Array, /) -> jax.Array:
        """With the groups last, which they already are if each is one element."""
        by_group = x.reshape(*x.shape[:-1], self.n, self.geometry.groups, -1)
        return with_three_axes(by_group.mT.reshape(x.shape), self.geometry)

    def _kernel(self, kernel: jax.Array, /) -> jax.Array:
        """``(taps, inputs, outputs, groups)``."""
        return kernel.reshape(self.geometry.taps, kernel.shape[-2], self.geometry.groups, -1).mT
