"""The definition of the hypercomplex product: a Kronecker sum, then one real convolution."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from hyperjax.checks import is_below
from hyperjax.ops import cudnn
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.sharding import automatic_grid, whole_images

# Up to here the sum is written out. XLA fuses it into one pass, at twice the speed of the einsum.
_FEW_COMPONENTS = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """``y · scale + shift + residual``, and then ReLU: what a backend may fuse with its product.

    ``scale`` and ``shift`` have an entry for each channel.
    """

    scale: jax.Array | None = None
    shift: jax.Array | None = None
    residual: jax.Array | None = None
    relu: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, y: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """A product that was computed in a wider type is rounded to ``dtype`` once it is scaled."""
        dtype = y.dtype if dtype is None else dtype
        y = (y if self.scale is None else y * self.scale).astype(dtype)
        if self.shift is not None:
            # Added in the parameter's type, so that its gradient is not summed in half precision.
            y = (y + self.shift).astype(y.dtype)
        if self.residual is not None:
            y = self.residual + y
        return jax.nn.relu(y) if self.relu else y


def block_kernel(rule: ArrayLike, kernel: jax.Array, groups: int = 1) -> jax.Array:
    """Expands ``kernel (n, *window, in/n, out/n)`` to the real kernel ``(*window, in, out)``.

    Block ``(o, i)`` is ``Σ_c rule[c][o][i] · kernel[c]``. With groups, the outputs come group by
    group, as a real grouped convolution wants them.
    """
    n, *window, inputs, outputs = kernel.shape
    wide = jnp.promote_types(kernel.dtype, jnp.float32)
    rule = jnp.asarray(rule, wide)
    parts = kernel.astype(wide).reshape(n, *window, inputs, groups, outputs // groups)
    if n <= _FEW_COMPONENTS:
        weights = rule.swapaxes(1, 2)[:, :, None, None, :, None]
        terms = (weights[c] * parts[c, ..., None, :, :, None, :] for c in range(n))
        blocks = functools.reduce(jnp.add, terms)
    else:
        # TF32 would round the weights themselves.
        blocks = jnp.einsum("coi,c...agb->...iagob", rule, parts, precision="highest")
    return blocks.reshape(*window, n * inputs, n * outputs).astype(kernel.dtype)


def swap_channel_blocks(x: jax.Array, outer: int, inner: int) -> jax.Array:
    """Reorders channels from ``(outer, inner, rest)`` to ``(inner, outer, rest)``."""
    if 1 in (outer, inner):
        return x
    blocks = x.reshape(*x.shape[:-1], outer, inner, x.shape[-1] // (outer * inner))
    return blocks.swapaxes(-3, -2).reshape(x.shape)


def block_convolution(
    x: jax.Array, kernel: jax.Array, n: int, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    """By a `block_kernel`. The channels of ``x`` and of the result are ``(n, groups, rest)``."""
    y = real_convolution(swap_channel_blocks(x, n, geometry.groups), kernel, geometry, precision)
    return swap_channel_blocks(y, geometry.groups, n)


def real_convolution(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    """XLA's own convolution, channels last: cuDNN on a GPU."""
    convolve = functools.partial(_convolution, precision=precision)
    as_given = functools.partial(convolve, geometry=geometry)
    arranged = cudnn.arranged(convolve, kernel, geometry)
    if arranged is None:
        return as_given(x, kernel)
    return lax.platform_dependent(x, kernel, cuda=arranged, default=as_given)


def _convolution(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    axes = geometry.axes
    if not axes:
        return jnp.matmul(x, kernel, precision=precision)
    # With strides, SAME depends on a symbolic size, and the convolution takes only constants. And
    # on a CPU it reads stray memory if it is to crop the whole input away.
    is_symbolic = not all(isinstance(e, numbers.Integral) for axis in axes for e in axis.padding)
    if is_symbolic or any(is_below(a.extent + min(0, *a.padding), 1) for a in axes):
        edges = [(*axis.padding, axis.input_dilation - 1) for axis in axes]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        axes = tuple(axis._replace(padding=(0, 0), input_dilation=1) for axis in axes)
    rank = len(axes)
    data = (0, rank + 1, *range(1, rank + 1))
    options: dict[str, Any] = {
        "window_strides": [axis.stride for axis in axes],
        "padding": [axis.padding for axis in axes],
        "lhs_dilation": [axis.input_dilation for axis in axes],
        "rhs_dilation": [axis.dilation for axis in axes],
        "dimension_numbers": lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
        "precision": precision,
    }
    groups, grid = geometry.groups, automatic_grid(x, kernel)
    if grid is None:
        return lax.conv_general_dilated(x, kernel, feature_group_count=groups, **options)
    # With split images, or with groups, XLA sums the kernel's gradient also over the axes of the
    # mesh that only hold copies.
    if groups == 1:
        return whole_images(
            lax.conv_general_dilated(whole_images(x, grid), kernel, **options), grid
        )
    patches = lax.conv_general_dilated_patches(x, kernel.shape[:rank], **options)
    patches = patches.reshape(*patches.shape[:-1], groups, kernel.shape[-2], geometry.taps)
    by_group = kernel.reshape(geometry.taps, kernel.shape[-2], groups, -1)
    y = jnp.einsum("...git,tigo->...go", patches, by_group, precision=precision)
    return lax.collapse(y, rank + 1)
