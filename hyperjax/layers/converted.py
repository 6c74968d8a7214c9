"""The layers that take the place of Flax's own where no public one computes as those do.

They contract several axes, as attention's projections do, or group their channels in Flax's order.
This file has what both frameworks share, and the linen modules.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from hyperjax import initializers
from hyperjax.algebra import Algebra
from hyperjax.functional import linear as functions
from hyperjax.functional.linear import Operands
from hyperjax.functional.windows import ConvWindow
from hyperjax.layers import linear, spec
from hyperjax.layers.spec import Arrangement, Family, LayerSpec, Linear, Shape
from hyperjax.ops.block import Epilogue, swap_channel_blocks


class Contraction(NamedTuple):
    """A product over several axes, as that of a matrix ``(prod(inputs), prod(outputs))``.

    Attributes:
        kernel: How Flax's kernel becomes that matrix.
        bias: The shape of Flax's bias.
        axes: The axes of the input that are contracted.
        equation: That of an einsum, in place of ``axes``.
    """

    inputs: Shape
    outputs: Shape
    kernel: Arrangement
    bias: Shape
    axes: tuple[int, ...] = ()
    equation: str = ""

    @classmethod
    def over_axes(cls, inputs: Shape, outputs: Shape, axes: tuple[int, ...]) -> "Contraction":
        matrix = math.prod(inputs), math.prod(outputs)
        return cls(inputs, outputs, Arrangement.of(inputs + outputs, matrix), outputs, axes)

    @classmethod
    def of_einsum(cls, equation: str, shape: Shape, bias: Shape | None) -> "Contraction | None":
        """None unless each axis of the kernel is either contracted or new."""
        equation = equation.replace(" ", "")
        _, kernel, _, summed, new = _labels(equation)
        if not (summed and new) or sorted(summed + new) != sorted(kernel):
            return None
        inputs, outputs = (tuple(shape[kernel.index(x)] for x in part) for part in (summed, new))
        order = tuple(map(kernel.index, summed + new))
        arrangement = Arrangement(shape, shape, order, (math.prod(inputs), math.prod(outputs)))
        return cls(inputs, outputs, arrangement, bias or outputs, equation=equation)

    def describe(self, layer: Linear) -> Linear:
        """``layer``, which is dense, with the shapes of Flax's parameters."""
        bias = Arrangement.of(self.bias, (layer.features,))
        return dataclasses.replace(layer, arrangements={"kernel": self.kernel, "bias": bias})

    def spec(self, layer: Linear, outputs: Shape) -> LayerSpec:
        rows = (math.prod(outputs) // layer.features, layer.features) if outputs else ()
        return layer.spec(rows, rows)._replace(outputs=outputs)

    def apply(self, x: jax.Array, operands: Operands) -> jax.Array:
        count = len(self.inputs)
        if self.equation:
            given, _, result, summed, new = _labels(self.equation)
            kept = "".join(label for label in result if label not in new)
            x = jnp.einsum(f"{given}->{kept}{summed}", x)
        else:
            x = jnp.moveaxis(x, sorted(axis % x.ndim for axis in self.axes), range(-count, 0))
        y = functions.apply_dense(lax.collapse(x, x.ndim - count), operands)
        y = y.reshape(*y.shape[:-1], *self.outputs)
        return jnp.einsum(f"{kept}{new}->{result}", y) if self.equation else y


def _labels(equation: str) -> tuple[str, str, str, str, str]:
    """Those of the input, the kernel and the result; then the kernel's contracted and new ones."""
    operands, _, result = equation.partition("->")
    given, _, kernel = operands.partition(",")
    contracted = (set(kernel) & set(given)) - {*result, "."}
    summed = "".join(label for label in dict.fromkeys(kernel) if label in contracted)
    new = "".join(label for label in result if label in set(kernel) - {*given, "."})
    return given, kernel, result, summed, new


def family_of(owner: str, n: int, algebra: Algebra | None) -> Family:
    return spec.learned_family(owner, n, None) if algebra is None else spec.algebra_family(algebra)


def with_flax_channels(layer: Linear) -> Linear:
    """``layer``, a convolution whose real one has its outputs group by group."""
    assert layer.in_features is not None
    inputs = layer.in_features // layer.groups
    channels = (inputs, layer.features)[:: -1 if layer.transpose_kernel else 1]
    rest = layer.groups, layer.n, channels[1] // (layer.groups * layer.n)
    shape, bias = (*layer.window, *channels), (layer.features,)
    arrangements = {
        "kernel": Arrangement(shape, (math.prod(shape[:-1]), *rest), (0, 2, 1, 3), shape),
        "bias": Arrangement(bias, (*rest[:2], bias[0] // math.prod(rest[:2])), (1, 0, 2), bias),
    }
    return dataclasses.replace(layer, arrangements=arrangements)


def mask_blocks(mask: Any, n: int, groups: int) -> Any:
    """From the mask of Flax's kernel to ``(n, n, *window, in / (n · groups), out / n)``."""
    *window, inputs, outputs = mask.shape
    rank = len(window)
    split = mask.reshape(*window, n, inputs // n, groups, n, outputs // (groups * n))
    blocks = split.transpose(rank, rank + 3, *range(rank), rank + 1, rank + 2, rank + 4)
    return blocks.reshape(n, n, *window, inputs // n, outputs // n)


def convolve_by_group(x: jax.Array, operands: Operands, window: ConvWindow) -> jax.Array:
    """Flax has a group's channels side by side, and our layers have a component's."""
    n, groups = operands.n, window.groups
    y = functions.apply_conv(swap_channel_blocks(x, groups, n), operands, window)
    return swap_channel_blocks(y, n, groups)


def component_axes(names: Sequence[Any], layer: Linear, parameter: str) -> tuple[Any, ...]:
    """How one layer's kernel or bias is sharded, given the axis names of Flax's."""
    arrangement = layer.arrangements.get(parameter)
    rank = len(layer.window) + 2 if parameter == "kernel" else 1
    padded = (*names, *[None] * ((len(arrangement.shape) if arrangement else rank) - len(names)))
    if arrangement and not layer.window:  # Each merged axis takes the first name among its parts.
        merged: list[list[Any]] = [[] for _ in range(rank)]
        size = 1
        for axis in arrangement.order:
            merged[-1 if size >= arrangement.flat[0] else 0].append(padded[axis])
            size *= arrangement.shape[axis]
        padded = tuple(next(filter(None, parts), None) for parts in merged)
    return (None, *padded) if parameter == "kernel" else padded


def matrix_init(init: Callable[..., Any], layer: Linear, parameter: str) -> Callable[..., Any]:
    """``init``, with the axis names that `flax.linen.with_partitioning` gives it merged."""

    def draw(*arguments: Any) -> Any:
        drawn = init(*arguments)
        if not isinstance(drawn, nn.Partitioned):
            return drawn
        return drawn.replace(names=component_axes(drawn.names, layer, parameter)[-2:])

    return init if isinstance(init, initializers.VarianceScaling) else draw


# The linen modules.


class _Converted(linear.LinearLayer):
    """It has the fixed rule of ``algebra``, or else a learned one."""

    _: dataclasses.KW_ONLY
    n: int = 4
    algebra: Algebra | None = None

    @nn.nowrap
    def _family(self) -> Family:
        return family_of(self._label(), self.n, self.algebra)


class ConvertedDense(_Converted, linear.Dense):
    """In the place of a `flax.linen.DenseGeneral` or `Einsum`."""

    _: dataclasses.KW_ONLY
    contraction: Contraction

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self.contraction.apply(inputs, self.operands(math.prod(self.contraction.inputs)))

    @nn.nowrap
    def as_linear(self, in_features: int | None = None) -> Linear:
        return self.contraction.describe(super().as_linear(math.prod(self.contraction.inputs)))

    @nn.nowrap
    def layer_spec(self, inputs: Shape, outputs: Shape) -> LayerSpec:
        return self.contraction.spec(self.as_linear(), outputs)


class _FlaxChannels(_Converted):
    @nn.nowrap
    def as_linear(self, in_features: int | None = None) -> Linear:
        layer = super().as_linear(in_features)
        return with_flax_channels(layer) if in_features else layer


class ConvertedConv(_FlaxChannels, linear.Conv):
    """In the place of a `flax.linen.Conv` with groups or a mask."""

    @nn.compact
    def __call__(self, inputs: jax.Array, **epilogue: Any) -> jax.Array:
        y = convolve_by_group(inputs, self.operands(inputs.shape[-1]), self._window())
        return Epilogue(**epilogue)(y)


class ConvertedConvTranspose(_FlaxChannels, linear.ConvTranspose):
    """In the place of a `flax.linen.ConvTranspose` with a mask."""
