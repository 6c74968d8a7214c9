"""The dense layer, the convolution and the transposed convolution."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from hyperjax.checks import require_multiple
from hyperjax.functional.operands import Operands, expanded, masked, require_feature_axis
from hyperjax.functional.rules import Rule, RuleLike, as_rule
from hyperjax.functional.windows import ConvWindow, Padding, Sizes, TransposedWindow, Window
from hyperjax.ops.finish import Finish
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.sharding import merge_batch, split_batch, whole_after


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
        method: The path, as for the layers. Only an algebra can be factorised.
        bias: ``(out,)``.
        dtype: The type of the result; by default that of ``x`` and ``kernel`` together.
        precision: The precision of the product, as in `jax.lax`.

    >>> i, j = jnp.eye(4)[1:3]
    >>> hj.functional.dense(j, i.reshape(4, 1, 1), "quaternion").tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    known, kernel = _checked("dense", rule, kernel, has_window=False)
    operands = Operands("dense", known, kernel, _array(bias), method, dtype, precision)
    return apply_dense(jnp.asarray(x), _with_fitting_bias(operands))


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
    kernel = masked("conv", kernel, mask)
    operands = Operands("conv", known, kernel, _array(bias), method, dtype, precision, mask=mask)
    return apply_conv(jnp.asarray(x), _oriented(operands, window), window)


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
    kernel = masked(owner, kernel, mask)
    operands = Operands(owner, known, kernel, _array(bias), method, dtype, precision, mask=mask)
    return apply_conv_transpose(jnp.asarray(x), _oriented(operands, window), window)


def real_kernel(kernel: ArrayLike, rule: RuleLike) -> jax.Array:
    """Expands ``kernel (n, *window, in/n, out/n)`` to the real kernel ``(*window, in, out)``.

    >>> hj.functional.real_kernel(jnp.array([1.0, 2.0]).reshape(2, 1, 1), "complex").tolist()
    [[1.0, 2.0], [-2.0, 1.0]]
    """
    known, kernel = _checked("real_kernel", rule, kernel, has_window=jnp.ndim(kernel) > 3)
    return expanded(known, whole_after(kernel.astype(jnp.result_type(kernel, float)), 0))


def apply_dense(inputs: jax.Array, operands: Operands) -> jax.Array:
    require_feature_axis(operands.owner, inputs)
    y = operands.multiply(merge_batch(inputs, inputs.ndim - 1), Geometry())
    return Finish(operands.bias)(split_batch(y, inputs, inputs.ndim - 1))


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
    y = operands.multiply(x, geometry, scale, Finish(shift, residual, relu))
    return split_batch(y, inputs, batch_axes)


def apply_conv_transpose(
    inputs: jax.Array, operands: Operands, window: TransposedWindow
) -> jax.Array:
    batch_axes = window.batch_axes(inputs)
    x = merge_batch(inputs, batch_axes)
    y = window.wrapped(operands.multiply(x, window.over(x)), x)
    return split_batch(Finish(operands.bias)(y), inputs, batch_axes)


def _array(value: ArrayLike | None) -> jax.Array | None:
    return None if value is None else jnp.asarray(value)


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


def _oriented(operands: Operands, window: Window) -> Operands:
    step = operands.n * window.groups
    require_multiple(operands.owner, "features of the kernel", operands.features, step)
    return _with_fitting_bias(window.oriented(operands))


def _with_fitting_bias(operands: Operands) -> Operands:
    if operands.bias is not None and operands.bias.shape != (operands.features,):
        raise ValueError(
            f"{operands.owner}: bias must have shape ({operands.features},); "
            f"got {operands.bias.shape}."
        )
    return operands
