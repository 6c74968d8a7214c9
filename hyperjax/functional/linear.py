"""The dense layer, the convolution and the transposed convolution.

The public functions come first. They and the modules both gather a layer's weights as `Operands`,
and give those to one of the three ``apply_`` functions.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from hyperjax.algebra import REAL
from hyperjax.backends import Problem, Weights, product
from hyperjax.backends.product import Product
from hyperjax.checks import (
    broadcasts_to,
    require_feature_axis,
    require_features,
    require_multiple,
    result_type,
)
from hyperjax.functional.rules import Rule, RuleLike, as_rule, expanded
from hyperjax.functional.windows import ConvWindow, Padding, Sizes, TransposedWindow, Window
from hyperjax.ops.block import Epilogue, swap_channel_blocks
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.sharding import merge_batch, split_batch, whole_after

# Gives the weights that a module holds ready for an input, if any.
Store = Callable[["Operands", jax.Array, Geometry], Weights | None]
_NOTHING = Epilogue()


def dense(
    x: ArrayLike,
    kernel: ArrayLike,
    rule: RuleLike,
    method: str = "auto",
    *,
    bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """``(..., in) → (..., out)``, where block ``(o, i)`` is ``Σ_c rule[c][o][i] · kernel[c]``.

    Args:
        x: Its channels hold the ``n`` components as ``n`` blocks.
        kernel: ``(n, in/n, out/n)``.
        rule: An `Algebra` or its name, an array ``(n, n, n)``, which can be learned, or
            "rotation" for the product of `hyperjax.QuaternionRotationDense`.
        method: The backend, as for the layers. Only an algebra can be factorised.
        bias: ``(out,)``.
        dtype: The type of the result; by default that of ``x`` and ``kernel`` together.
        precision: The precision of the product, as in `jax.lax`.

    >>> i, j = jnp.eye(4)[1:3]
    >>> hj.functional.dense(j, i.reshape(4, 1, 1), "quaternion").tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    known, kernel = _checked("dense", rule, kernel, has_window=False)
    operands = Operands("dense", known, kernel, None, method, dtype, precision)
    return apply_dense(jnp.asarray(x), _with_bias(operands, bias))


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    rule: RuleLike,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    *,
    input_dilation: Sizes = 1,
    kernel_dilation: Sizes = 1,
    feature_group_count: int = 1,
    mask: ArrayLike | None = None,
    method: str = "auto",
    bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """The convolution of `dense`: ``(*batch, *size, in) → (*batch, *size', out)``.

    ``kernel`` is ``(n, *window, in / (n · groups), out / n)``. The other arguments are those of
    `dense` and of `hyperjax.HyperConv`.

    >>> x, kernel = jnp.ones((2, 6, 6, 12)), jnp.ones((4, 3, 3, 3, 2))
    >>> hj.functional.conv(x, kernel, "quaternion", strides=2).shape
    (2, 3, 3, 8)
    """
    known, kernel = _checked("conv", rule, kernel, has_window=True)
    shared = kernel.shape[1:-2], strides, padding, kernel_dilation, feature_group_count
    window = ConvWindow("conv", *shared, input_dilation=input_dilation)
    operands = Operands("conv", known, kernel, None, method, dtype, precision, mask=mask)
    return apply_conv(jnp.asarray(x), _for_window(operands, window, bias), window)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    rule: RuleLike,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    *,
    kernel_dilation: Sizes = 1,
    feature_group_count: int = 1,
    mask: ArrayLike | None = None,
    transpose_kernel: bool = False,
    method: str = "auto",
    bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """The transposed twin of `conv`: strides enlarge the image.

    With ``transpose_kernel``, it takes the kernel of a `conv` and is its adjoint. The other
    arguments are those of `dense` and of `hyperjax.HyperConvTranspose`.

    >>> x, kernel = jnp.ones((2, 3, 3, 8)), jnp.ones((4, 3, 3, 3, 2))
    >>> hj.functional.conv_transpose(x, kernel, "quaternion", 2, transpose_kernel=True).shape
    (2, 6, 6, 12)
    """
    owner = "conv_transpose"
    known, kernel = _checked(owner, rule, kernel, has_window=True)
    shared = kernel.shape[1:-2], strides, padding, kernel_dilation, feature_group_count
    window = TransposedWindow(owner, *shared, transpose_kernel=transpose_kernel)
    operands = Operands(owner, known, kernel, None, method, dtype, precision, mask=mask)
    return apply_conv_transpose(jnp.asarray(x), _for_window(operands, window, bias), window)


def real_kernel(kernel: ArrayLike, rule: RuleLike) -> jax.Array:
    """Expands ``kernel (n, *window, in/n, out/n)`` to the real kernel ``(*window, in, out)``.

    >>> hj.functional.real_kernel(jnp.array([1.0, 2.0]).reshape(2, 1, 1), "complex").tolist()
    [[1.0, 2.0], [-2.0, 1.0]]
    """
    known, kernel = _checked("real_kernel", rule, kernel, has_window=jnp.ndim(kernel) > 3)
    return expanded(known, whole_after(kernel.astype(jnp.result_type(kernel, float)), 0))


def _checked(
    owner: str, rule: RuleLike, kernel: ArrayLike, has_window: bool
) -> tuple[Rule, jax.Array]:
    known, kernel = as_rule(owner, rule), jnp.asarray(kernel)
    n, has_its_rank = known.n, kernel.ndim > 3 if has_window else kernel.ndim == 3
    if not has_its_rank or len(kernel) != n or kernel.size == 0:
        window = "*window, " if has_window else ""
        raise ValueError(
            f"{owner}: the kernel must have shape ({n}, {window}in/{n}, out/{n}); "
            f"got {kernel.shape}."
        )
    return known, kernel


def _for_window(operands: "Operands", window: Window, bias: ArrayLike | None) -> "Operands":
    owner = operands.owner
    operands = dataclasses.replace(operands, kernel=masked(owner, operands.kernel, operands.mask))
    require_multiple(owner, "features of the kernel", operands.features, operands.n * window.groups)
    return _with_bias(operands.oriented(window), bias)


def _with_bias(operands: "Operands", bias: ArrayLike | None) -> "Operands":
    if bias is None:
        return operands
    bias, shape = jnp.asarray(bias), (operands.features,)
    if bias.shape != shape:
        raise ValueError(f"{operands.owner}: bias must have shape {shape}; got {bias.shape}.")
    return dataclasses.replace(operands, bias=bias)


def masked(owner: str, kernel: jax.Array, mask: ArrayLike | None) -> jax.Array:
    if mask is None:
        return kernel
    mask = jnp.asarray(mask, kernel.dtype)
    # A mask with fewer axes is refused, lest a window's mask be broadcast along the channels.
    if mask.ndim < kernel.ndim - 1 or not broadcasts_to(mask.shape, kernel.shape):
        raise ValueError(
            f"{owner}: mask must have shape {kernel.shape[1:]} or {kernel.shape}, where any size "
            f"may be 1; got {mask.shape}."
        )
    return kernel * mask


@dataclasses.dataclass(frozen=True)
class Operands:
    """A layer's weights, and how to multiply by them.

    Attributes:
        owner: The layer or the function, for messages.
        kernel: ``(n, *window, in / (n · groups), out / n)``.
        is_initializing: Whether only the shape of the result matters.
        mask: What the kernel has been multiplied by.
    """

    owner: str
    rule: Rule
    kernel: jax.Array
    bias: jax.Array | None = None
    method: str = "auto"
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None
    is_initializing: bool = False
    store: Store | None = None
    mask: ArrayLike | None = None

    @property
    def n(self) -> int:
        return self.rule.n

    @property
    def features(self) -> int:
        return self.n * self.kernel.shape[-1]

    def oriented(self, window: Window | None) -> "Operands":
        """From the way that the weights are stored to the way that ``window`` applies them."""
        if not (isinstance(window, TransposedWindow) and window.transpose_kernel):
            return self
        *leading, outputs, inputs = self.kernel.shape
        flipped = jnp.flip(whole_after(self.kernel, 0), range(1, len(leading)))
        by_group = flipped.reshape(*leading, outputs, window.groups, inputs // window.groups)
        kernel = lax.collapse(by_group.swapaxes(-3, -1), len(leading) + 1)
        return dataclasses.replace(self, rule=self.rule.transposed(), kernel=kernel)

    def multiply(
        self, x: jax.Array, geometry: Geometry, epilogue: Epilogue = _NOTHING
    ) -> jax.Array:
        """``epilogue(product)`` for ``x (batch, *size, channels)``, without the bias."""
        groups = geometry.groups
        require_features(self.owner, x, self.n * groups * self.kernel.shape[-2], self.n * groups)
        x = jnp.asarray(x, result_type(self.dtype, x, self.kernel))
        if self.rule.rotates:
            scale = epilogue.scale
            scale = None if scale is None else swap_channel_blocks(scale, 4, groups)
            real = self._linear(x.dtype, groups)
            y = real.multiply(swap_channel_blocks(x, 4, groups), geometry, Epilogue(scale))
            return dataclasses.replace(epilogue, scale=None)(swap_channel_blocks(y, groups, 4))
        if weights := self._stored(x, geometry):
            return product.apply(x, weights, epilogue, geometry)
        chosen, tensor, kernel = self._chosen(x, geometry)
        return chosen.multiply(x, tensor, kernel, epilogue)

    def prepare(self, x: jax.Array, geometry: Geometry) -> Weights:
        """The weights, in the form that suits an input like ``x``, which has the result's type."""
        linear = self._linear(x.dtype, geometry.groups)
        chosen, tensor, kernel = linear._chosen(x, geometry, is_prepared=True)
        return chosen.prepare(tensor, kernel)

    def prepared_dense(self, x: jax.Array | jax.ShapeDtypeStruct) -> "PreparedDense":
        """The dense layer as a function of inputs like ``x``, for a loop that calls it often."""
        require_features(self.owner, x, self.n * self.kernel.shape[-2], self.n)
        dtype = result_type(self.dtype, x.dtype, self.kernel)
        rows = jnp.zeros((math.prod(x.shape[:-1]), x.shape[-1]), dtype)
        weights = self._stored(rows, Geometry()) or self.prepare(rows, Geometry())
        return PreparedDense(weights, self.bias, dtype)

    def typed(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        """The rule's tensor and the kernel, in the types that suit an input of ``dtype``."""
        kernel = jnp.asarray(self.kernel, dtype)
        # Left to JAX, an algebra's array keeps the type of its first use, under x64 or not.
        return jnp.asarray(self.rule.tensor, jnp.promote_types(dtype, jnp.float32)), kernel

    def _stored(self, x: jax.Array, geometry: Geometry) -> Weights | None:
        weights = self.store(self, x, geometry) if self.store else None
        # Only the block kernel takes an input with nothing in it.
        is_usable = weights and 0 not in x.shape and weights.backend.accepts(x, weights, geometry)
        return weights if is_usable else None

    def _linear(self, dtype: DTypeLike, groups: int) -> "Operands":
        """A rotation is not linear in its weights, so it runs as a real layer."""
        if not self.rule.rotates:
            return self
        real = expanded(self.rule, jnp.asarray(self.kernel, dtype), groups)
        return dataclasses.replace(self, rule=Rule.of(REAL), kernel=real[None])

    def _chosen(
        self, x: jax.Array, geometry: Geometry, is_prepared: bool = False
    ) -> tuple[Product, jax.Array, jax.Array]:
        """The product with ``x``, and its `typed` weights."""
        mask_shape = None if self.mask is None else (1, *np.shape(self.mask))[-self.kernel.ndim :]
        problem = Problem(
            batch=x.shape[0],
            inputs=x.shape[-1] // geometry.groups,
            outputs=self.features // geometry.groups,
            geometry=geometry,
            algebra=self.rule.algebra,
            n=self.n,
            dtype=x.dtype,
            mask_shape=mask_shape,
            precision=self.precision,
            needs_block=self.is_initializing or 0 in x.shape or jnp.iscomplexobj(x),
            is_prepared=is_prepared,
        )
        tensor, kernel = self.typed(x.dtype)
        return Product.of(self.method, problem, x, tensor, kernel), tensor, kernel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PreparedDense:
    """A dense layer whose kernel is already expanded or factorised. It can be differentiated."""

    weights: Weights
    bias: jax.Array | None
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = merge_batch(jnp.asarray(inputs, self.dtype), inputs.ndim - 1)
        y = product.apply(x, self.weights, _NOTHING, Geometry())
        return Epilogue(shift=self.bias)(split_batch(y, inputs, inputs.ndim - 1))


def apply_dense(inputs: jax.Array, operands: Operands) -> jax.Array:
    require_feature_axis(operands.owner, inputs)
    y = operands.multiply(merge_batch(inputs, inputs.ndim - 1), Geometry())
    return Epilogue(shift=operands.bias)(split_batch(y, inputs, inputs.ndim - 1))


def apply_conv(
    inputs: jax.Array,
    operands: Operands,
    window: ConvWindow,
    scale: jax.Array | None = None,
    shift: jax.Array | None = None,
    residual: jax.Array | None = None,
    relu: bool = False,
) -> jax.Array:
    """``convolution · scale + shift + residual`` and then, if asked, its ReLU."""
    batch_axes = window.batch_axes(inputs)
    x, geometry = window.over(merge_batch(inputs, batch_axes))
    if operands.bias is not None:
        bias = operands.bias if scale is None else operands.bias * scale
        shift = bias if shift is None else bias + shift
    if residual is not None:
        shape = (*inputs.shape[:batch_axes], *geometry.outputs, operands.features)
        if residual.shape != shape:
            raise ValueError(
                f"{operands.owner}: residual must have shape {shape}; got {residual.shape}."
            )
        residual = merge_batch(residual, batch_axes)
    y = operands.multiply(x, geometry, Epilogue(scale, shift, residual, relu))
    return split_batch(y, inputs, batch_axes)


def apply_conv_transpose(
    inputs: jax.Array, operands: Operands, window: TransposedWindow
) -> jax.Array:
    batch_axes = window.batch_axes(inputs)
    x = merge_batch(inputs, batch_axes)
    y = window.wrapped(operands.multiply(x, window.over(x)), x)
    return split_batch(Epilogue(shift=operands.bias)(y), inputs, batch_axes)
