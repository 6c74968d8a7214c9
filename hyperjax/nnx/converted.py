"""The layers that take the place of Flax's own, for NNX. See `hyperjax.layers.converted`."""

import dataclasses
from typing import Any

import jax

from hyperjax.algebra import Algebra
from hyperjax.layers import converted
from hyperjax.layers.spec import Family, LayerSpec, Linear, Shape
from hyperjax.nnx import linear
from hyperjax.nnx.linear import sharded, with_fields
from hyperjax.ops.block import Epilogue


@with_fields
class _Converted(linear.LinearLayer):
    """It has the fixed rule of ``algebra``, or else a learned one."""

    _: dataclasses.KW_ONLY
    n: int = 4
    algebra: Algebra | None = None

    def _family(self) -> Family:
        return converted.family_of(type(self).__name__, self.n, self.algebra)


@with_fields
class ConvertedDense(_Converted):
    """In the place of a `flax.nnx.LinearGeneral` or `Einsum`."""

    _: dataclasses.KW_ONLY
    contraction: converted.Contraction

    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        equation = self.contraction.equation
        if einsum_str is not None and einsum_str.replace(" ", "") != equation:
            raise ValueError(
                f"This layer was converted for {equation!r}, and cannot compute {einsum_str!r}. "
                "Leave it out with exclude=."
            )
        return sharded(self.contraction.apply(inputs, self.operands()), out_sharding)

    def as_linear(self) -> Linear:
        return self.contraction.describe(super().as_linear())

    def layer_spec(self, inputs: Shape, outputs: Shape) -> LayerSpec:
        return self.contraction.spec(self.as_linear(), outputs)


class _FlaxChannels(_Converted):
    def as_linear(self) -> Linear:
        return converted.with_flax_channels(super().as_linear())


@with_fields
class ConvertedConv(_FlaxChannels, linear.Conv):
    """In the place of a `flax.nnx.Conv` with groups or a mask."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None, **epilogue: Any) -> jax.Array:
        y = converted.convolve_by_group(inputs, self.operands(), self._window())
        return sharded(Epilogue(**epilogue)(y), out_sharding)


@with_fields
class ConvertedConvTranspose(_FlaxChannels, linear.ConvTranspose):
    """In the place of a `flax.nnx.ConvTranspose` with a mask."""
