"""QCN's front as native operations, which never hold its feature map."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.native import library
from hyperjax.native.primitive import Arrays, Shape, Tangents
from hyperjax.native.weighted import Weighted
from hyperjax.ops.capsule_front import front_axes, plain_front
from hyperjax.ops.native_layout import REAL_PRODUCT, Folding, as_arguments, describe
from hyperjax.ops.sharding import sharded_by_example

# The kernel wants the dense layer's outputs in whole cache lines.
_LINE = 16


@sharded_by_example
def native_front(
    images: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    dense: jax.Array,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """The values of `plain_front`."""
    return _Front(precision)(images, kernel, bias, dense)[0]


def _call(operands: Arrays, gradient: jax.Array | None = None) -> Arrays:
    """The front's result or, given that result's gradient, the gradients of its weights."""
    images, kernel, bias, dense = (operand.astype(jnp.float32) for operand in operands)
    axes, (batch, *_, channels), outputs = front_axes(images, kernel), images.shape, dense.shape[1]
    folding = Folding.of(axes, channels)
    # Every result reads all of its image, so no outlier has a window to keep to.
    matrices, grids = as_arguments([describe(folding.folded_axes, REAL_PRODUCT, batch)])

    def padded(matrix: jax.Array) -> jax.Array:
        return jnp.pad(matrix, [(0, 0), (0, -outputs % _LINE)])

    def arranged(kernel: jax.Array, bias: jax.Array, dense: jax.Array) -> Arrays:
        by_pixel = padded(dense).reshape(axes[0].outputs, axes[1].outputs, len(bias), -1)
        return [folding.kernel(kernel[None]), bias, by_pixel]

    weights, restore = jax.vjp(arranged, kernel, bias, dense)
    given = [*matrices, folding.input(images, 1), *weights]
    if gradient is None:
        (result,) = library.call("front", [(batch, weights[2].shape[-1])], given, **grids)
        return [result[:, :outputs]]
    shapes = [array.shape for array in weights]
    return restore(library.call("front_gradients", shapes, [*given, padded(gradient)], **grids))


@dataclasses.dataclass(frozen=True)
class _Front(Weighted):
    """``(images, kernel, bias, dense) → result``."""

    precision: lax.PrecisionLike
    weight_count = 3

    def portable(self, *operands: jax.Array) -> Arrays:
        images, kernel, bias, dense = operands
        return [plain_front(images, kernel, bias, dense, self.precision)]

    def native(self, *operands: jax.Array) -> Arrays:
        return _call(operands)

    def native_gradients(self, operands: Arrays, gradient: jax.Array) -> Arrays:
        return _call(operands, gradient)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [(operands[0][0], operands[3][1])]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        if tangents[0] is not None:  # Training needs no gradient of the images, so no kernel does.
            return super().jvp(operands, tangents)
        return self(*operands), [self.tangent_from_weights(operands, tangents)]
