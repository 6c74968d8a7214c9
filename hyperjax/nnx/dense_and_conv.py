"""The three shapes of an NNX layer: dense, convolution and transposed convolution."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from hyperjax.functional import linear
from hyperjax.functional.operands import Operands, masked
from hyperjax.functional.windows import ConvWindow, Padding, Sizes, TransposedWindow, Window
from hyperjax.nnx.base import Layer, with_fields


class Dense(Layer):
    """``(..., in_features) → (..., out_features)``."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return linear.apply_dense(inputs, self._operands())


@with_fields
class _Windowed(Layer):
    """What a convolution and its transpose share."""

    kernel_size: int | Sequence[int]
    strides: Sizes = 1
    _: dataclasses.KW_ONLY
    padding: Padding = "SAME"
    kernel_dilation: Sizes = 1
    feature_group_count: int = 1
    mask: ArrayLike | None = nnx.data(default=None)

    def __post_init__(self, *arguments: Any) -> None:
        # NNX hashes static attributes, which a list would not allow.
        window = self._window()
        self.kernel_size, self.strides = window.size, window.strides
        self.kernel_dilation = window.dilation
        self.padding = window.padding if isinstance(window.padding, str) else tuple(window.padding)
        if self.mask is not None:
            self.mask = nnx.data(jnp.asarray(self.mask))
        super().__post_init__(*arguments)

    def _window(self) -> Window:
        raise TypeError(f"{type(self).__name__} has no window.")

    def _kernel(self, *arguments: Any, **options: Any) -> jax.Array:
        return masked(self._label(), super()._kernel(*arguments, **options), self.mask)

    def _operands(self, in_features: int | None = None) -> Operands:
        return dataclasses.replace(super()._operands(in_features), mask=self.mask)

    def _shared(self) -> tuple[Any, ...]:
        sizes = self.kernel_size, self.strides, self.padding, self.kernel_dilation
        return self._label(), *sizes, self.feature_group_count


@with_fields
class Conv(_Windowed):
    """``(*batch, *size, in_features) → (*batch, *size', out_features)``."""

    _: dataclasses.KW_ONLY
    input_dilation: Sizes = 1

    def __post_init__(self, *arguments: Any) -> None:
        self.input_dilation = self._window().input_dilation
        super().__post_init__(*arguments)

    def __call__(
        self,
        inputs: jax.Array,
        *,
        scale: jax.Array | None = None,
        shift: jax.Array | None = None,
        residual: jax.Array | None = None,
        relu: bool = False,
    ) -> jax.Array:
        """Gives ``convolution · scale + shift + residual`` and then, if asked, its ReLU."""
        finish = scale, shift, residual, relu
        return linear.apply_conv(inputs, self._operands(), self._window(), *finish)

    def _window(self) -> ConvWindow:
        return ConvWindow(*self._shared(), input_dilation=self.input_dilation)


@with_fields
class ConvTranspose(_Windowed):
    """``(*batch, *size, in_features) → (*batch, *size', out_features)``."""

    _: dataclasses.KW_ONLY
    transpose_kernel: bool = False

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return linear.apply_conv_transpose(inputs, self._operands(), self._window())

    def _window(self) -> TransposedWindow:
        return TransposedWindow(*self._shared(), transpose_kernel=self.transpose_kernel)
