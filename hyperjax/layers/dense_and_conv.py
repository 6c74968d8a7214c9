"""The three shapes of a linen layer: dense, convolution and transposed convolution."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from hyperjax.functional import linear
from hyperjax.functional.operands import Operands, masked, require_feature_axis
from hyperjax.functional.windows import ConvWindow, Padding, Sizes, TransposedWindow
from hyperjax.layers.base import Layer


class Dense(Layer):
    """``(..., in) → (..., features)``."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        require_feature_axis(self._label(), inputs)
        return linear.apply_dense(inputs, self._declared(inputs.shape[-1]))


class _Windowed(Layer):
    """What a convolution and its transpose share.

    Attributes:
        kernel_size: The window, with a size for each spatial axis. An integer means 1-D.
        kernel_dilation: The step between the window's taps, for all axes or for each.
        feature_group_count: So many hypercomplex convolutions, each of its own share of every
            component.
        mask: Multiplies the kernel. Without the component axis, it keeps or drops whole numbers.
    """

    kernel_size: int | Sequence[int]
    _: dataclasses.KW_ONLY
    strides: Sizes = 1
    padding: Padding = "SAME"
    kernel_dilation: Sizes = 1
    feature_group_count: int = 1
    mask: ArrayLike | None = None

    @nn.nowrap
    def _masked(self, kernel: jax.Array) -> jax.Array:
        return masked(self._label(), kernel, self.mask)

    @nn.nowrap
    def _unbiased(self, inputs: int, outputs: int) -> Operands:
        return dataclasses.replace(super()._unbiased(inputs, outputs), mask=self.mask)

    @nn.nowrap
    def _shared(self) -> tuple[Any, ...]:
        sizes = self.kernel_size, self.strides, self.padding, self.kernel_dilation
        return self._label(), *sizes, self.feature_group_count


class Conv(_Windowed):
    """``(*batch, *size, in) → (*batch, *size', features)``.

    Attributes:
        strides: The window's step, for all axes or for each.
        padding: SAME, SAME_LOWER, VALID, CIRCULAR, REFLECT or, in 1-D, CAUSAL; or a size for all
            axes; or a size or a pair ``(before, after)`` for each.
        input_dilation: Spreads the input's pixels this far apart, for all axes or for each.
    """

    _: dataclasses.KW_ONLY
    input_dilation: Sizes = 1

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        *,
        scale: jax.Array | None = None,
        shift: jax.Array | None = None,
        residual: jax.Array | None = None,
        relu: bool = False,
    ) -> jax.Array:
        """Gives ``convolution · scale + shift + residual`` and then, if asked, its ReLU.

        ``scale`` and ``shift`` are ``(features,)``, as a batch norm's in evaluation. ``residual``
        has the result's shape. The native path does all this as it writes the result.
        """
        window = self._window()
        window.batch_axes(inputs)
        operands = self._declared(inputs.shape[-1])
        return linear.apply_conv(inputs, operands, window, scale, shift, residual, relu)

    @nn.nowrap
    def _window(self) -> ConvWindow:
        return ConvWindow(*self._shared(), input_dilation=self.input_dilation)


class ConvTranspose(_Windowed):
    """A transposed convolution: ``(*batch, *size, in) → (*batch, *size', features)``.

    Attributes:
        strides: How many times the image is enlarged, along all axes or along each.
        padding: SAME, VALID or CIRCULAR; or sizes, as for a convolution of the enlarged input.
        transpose_kernel: Whether the parameters are those of the convolution from this layer's
            outputs to its inputs. The layer is then that convolution's adjoint.
    """

    _: dataclasses.KW_ONLY
    transpose_kernel: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        window = self._window()
        window.batch_axes(inputs)
        return linear.apply_conv_transpose(inputs, self._declared(inputs.shape[-1]), window)

    @nn.nowrap
    def _window(self) -> TransposedWindow:
        return TransposedWindow(*self._shared(), transpose_kernel=self.transpose_kernel)
