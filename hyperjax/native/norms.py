"""Batch norm in training, on the native kernels: one pass over the images for each of its steps."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from hyperjax.native import library
from hyperjax.native.convolution import flat_terms
from hyperjax.native.primitive import Arrays, Operation, Shape, Tangents, jvp_of
from hyperjax.ops.block import Epilogue

_PIXELS_IN_A_SUM = 256


def _as_images(x: jax.Array) -> jax.Array:
    """In the convolutions' own shape. XLA would copy it on the way from any other."""
    height, width = (1, 1, *x.shape[1:-1])[-2:]
    return x.reshape(len(x), -1, height, width, x.shape[-1])


@dataclasses.dataclass(frozen=True)
class Affine(Operation):
    """``(x, scale, shift[, residual])``: an epilogue with no product.

    XLA would fuse this as well. But it would write the result, which the backward pass keeps, to
    fresh small pages, and their faults take longer than the arithmetic.
    """

    relu: bool
    by_example = [True, False, False, True], [True]

    def portable(self, *operands: jax.Array) -> Arrays:
        x, scale, shift, *residual = operands
        epilogue = Epilogue(None, None, residual[0] if residual else None, self.relu)
        return [epilogue((x * scale + shift).astype(x.dtype))]

    def native(self, *operands: jax.Array) -> Arrays:
        x, *terms = operands
        given = [_as_images(x), *flat_terms(terms)]
        (y,) = library.call("epilogue", [_as_images(x).shape], given, relu=self.relu)
        return [y.reshape(x.shape)]

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return operands[:1]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        (y,), (of_x, of_scale, of_shift, *of_residual) = self(*operands), tangents
        bare = Affine(relu=False).portable
        if of_x is None or of_scale is None or of_shift is None:
            _, (tangent,) = jvp_of(bare, operands, tangents)
            return [y], [jnp.where(y > 0, tangent, 0) if self.relu else tangent]
        _, (of_images,) = jvp_of(bare, operands, [of_x, None, None, *of_residual])
        gate = [y] if self.relu else []
        return [y], _AffineTangent()(of_images, of_scale, of_shift, operands[0], *gate)


@dataclasses.dataclass(frozen=True)
class _AffineTangent(Operation):
    """``(the images' share of it, the scale's tangent, the shift's, x[, the ReLU's result])``.

    `jax.grad` never runs this. It transposes it into `ChannelSums`.
    """

    by_example = [True, False, False, True, True], [True]

    def portable(self, *operands: jax.Array) -> Arrays:
        of_images, of_scale, of_shift, x, *gate = operands
        tangent = of_images + x * of_scale + of_shift
        return [jnp.where(gate[0] > 0, tangent, 0) if gate else tangent]

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return operands[:1]

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        known = [operand for operand in operands[3:] if operand is not None]
        sums, *gated = ChannelSums(is_gated=len(known) == 2)(*cotangents, *known)
        of_shift, of_scale = sums.sum(0)
        return [*(gated or cotangents), of_scale, of_shift, *len(known) * [None]]


@dataclasses.dataclass(frozen=True)
class ChannelSums(Operation):
    """``(values, factors[, gate])``: the sums of the values, and of the values times the factors.

    Those are over the pixels, in the shape ``(batch, 2, channels)``. A value counts as zero where
    the gate is not positive, and the values that were counted are then a second result.
    """

    is_gated: bool = False

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        return 3 * [True], (1 + self.is_gated) * [True]

    def portable(self, *operands: jax.Array) -> Arrays:
        values, factors, *gate = operands
        gated = [jnp.where(each > 0, values, 0) for each in gate]
        values, pixels = (gated or [values])[0], tuple(range(1, values.ndim - 1))
        return [jnp.stack([values.sum(pixels), (values * factors).sum(pixels)], 1), *gated]

    def native(self, *operands: jax.Array) -> Arrays:
        values, factors, *gate = map(_as_images, operands)
        parts = math.ceil(math.prod(values.shape[1:-1]) / _PIXELS_IN_A_SUM)
        shapes = [(len(values), parts, 2, values.shape[-1]), *(each.shape for each in gate)]
        given = [values, factors, gate[0] if gate else library.absent(5)]
        sums, *gated = library.call("channel_sums", shapes, given)
        return [sums.sum(1), *(each.reshape(operands[0].shape) for each in gated)]

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [(operands[0][0], 2, operands[0][-1]), *operands[2:]]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        return self(*operands), jvp_of(self.portable, operands, tangents)[1]
