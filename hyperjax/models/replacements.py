"""Which of Flax's layers a hypercomplex one can replace, which one that is, and else why not."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import lax

from hyperjax import walk
from hyperjax.algebra import QUATERNION, Algebra
from hyperjax.layers import converted, linear
from hyperjax.layers.converted import Contraction
from hyperjax.layers.spec import Shape, numerics

_WINDOW_FIELDS = (
    "kernel_size", "strides", "padding", "kernel_dilation", "input_dilation", "feature_group_count",
    "transpose_kernel",
)  # fmt: skip
# With these, a layer of Flax's may compute anything, as a quantised one does.
_HOOKS = (
    "dot_general", "dot_general_cls", "conv_general_dilated", "conv_general_dilated_cls",
    "einsum_op", "promote_dtype", "preferred_element_type",
)  # fmt: skip
_NO_HOOK = (None, lax.dot_general, lax.conv_general_dilated)
_LINEN = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv, nn.ConvTranspose, linear.RealConv)


class Replacement(NamedTuple):
    """A hypercomplex layer ``kind(features, **fields)``, and the shape of the real kernel."""

    kind: Any
    in_features: int
    features: int
    fields: dict[str, Any]
    kernel_shape: Shape


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What a model's layers become.

    Attributes:
        algebra: Its rule is fixed. Without one, each layer learns a rule of ``n`` components.
        num_classes: A layer with so many outputs is the head, and stays.
        is_plain: Whether to take only dense layers, and convolutions without groups or a mask.
        paths: If given, the only layers to take.
    """

    n: int
    algebra: Algebra | None = None
    num_classes: int | None = None
    is_plain: bool = False
    paths: Collection[walk.Path] | None = None

    def replacement(self, real: Any, inputs: Shape = (), wrapper: str = "") -> Replacement | str:
        """That of a layer with a `flax_class`, or why it has none. Linen needs ``inputs``."""
        base = flax_class(real)
        assert base is not None
        if obstacle := _not_plain(real, base) if self.is_plain else _obstacle(real, base, wrapper):
            return obstacle
        fields = numerics(real) | {"use_bias": getattr(real, "use_bias", None)}
        if layer := walk.describe(real, inputs).linear:
            assert layer.in_features is not None
            sizes, window, groups = (layer.in_features, layer.features), layer.window, layer.groups
            fields |= {name: getattr(real, name) for name in _WINDOW_FIELDS if hasattr(real, name)}
            shape = "ConvTranspose" if layer.is_transposed else "Conv" if window else "Dense"
            channels = (sizes[0] // groups, sizes[1])[:: -1 if layer.transpose_kernel else 1]
            kernel_shape, mask = (*window, *channels), layer.mask
        else:
            contraction = _contraction(real, inputs)
            if isinstance(contraction, str):
                return contraction
            sizes = math.prod(contraction.inputs), math.prod(contraction.outputs)
            shape, groups, kernel_shape, mask = "Dense", 1, contraction.kernel.shape, None
            fields["contraction"] = contraction
            if fields["use_bias"] is None:
                fields["use_bias"] = real.bias is not None

        if sizes[1] == self.num_classes:
            return "it has an output for each class"
        for size, side in zip(sizes, ("input", "output"), strict=True):
            if size % (self.n * groups):
                whose = "its" if groups == 1 else "each group's"
                return f"n={self.n} does not divide {whose} {side} features, {size // groups}"
        if mask is not None:
            if obstacle := _mask_obstacle(real, kernel_shape, self.n, groups):
                return obstacle
            fields["mask"] = converted.mask_blocks(np.asarray(mask), self.n, groups)[0, 0]
        is_public = groups == 1 and mask is None and "contraction" not in fields
        kind, rule = self._layer_class(shape, is_public, isinstance(real, nn.Module))
        return Replacement(kind, *sizes, fields | rule, kernel_shape)

    def _layer_class(
        self, shape: str, is_public: bool, is_linen: bool
    ) -> tuple[Any, dict[str, Any]]:
        """The class, and the fields that give it its rule."""
        modules: Any = linear, converted
        if not is_linen:
            from hyperjax.nnx import converted as nnx_converted
            from hyperjax.nnx import linear as nnx_linear

            modules = nnx_linear, nnx_converted
        if not is_public:
            return getattr(modules[1], f"Converted{shape}"), {"n": self.n, "algebra": self.algebra}
        if self.algebra is None:
            return getattr(modules[0], f"PHM{shape}"), {"n": self.n}
        if self.algebra == QUATERNION:
            return getattr(modules[0], f"Quaternion{shape}"), {}
        return getattr(modules[0], f"Hyper{shape}"), {"algebra": self.algebra}


def flax_class(module: Any) -> type | None:
    """Which of the layers that may be replaced ``module`` is an instance of, if any."""
    kinds: tuple[type, ...] = _LINEN
    if not isinstance(module, nn.Module):
        from flax import nnx

        kinds = nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose
    return next((kind for kind in kinds if isinstance(module, kind)), None)


def _not_plain(real: Any, base: type) -> str:
    is_plain = (
        type(real) is base
        and base.__name__ in ("Dense", "Linear", "Conv", "RealConv")
        and getattr(real, "feature_group_count", 1) == 1
        and getattr(real, "mask", None) is None
    )
    return "" if is_plain else "convert=plain leaves it"


def _obstacle(real: Any, base: type, wrapper: str) -> str:
    kind = type(real)
    is_own = inspect.unwrap(kind.__call__) is not inspect.unwrap(base.__call__)
    if not isinstance(real, nn.Module):  # Its replacement would lack whatever it has besides.
        from flax import nnx

        members = {name for name in set(dir(kind)) - set(dir(base)) if not name.startswith("_")}
        is_own |= bool(members or nnx.state(real).keys() - {"kernel", "bias", "mask"})
    if is_own:
        return f"this {kind.__name__} has code or variables that Flax's {base.__name__} has not"
    if wrapper:
        return f"the {wrapper} around it would normalise the components, and not the kernel"
    for name, default in _hooks(base).items():
        if not any(getattr(real, name) is known for known in (default, *_NO_HOOK)):
            return f"it has its own {name}"
    return ""


@functools.lru_cache(maxsize=16)
def _hooks(base: Any) -> dict[str, Any]:
    arguments = inspect.signature(base.__init__).parameters
    return {name: arguments[name].default for name in _HOOKS if name in arguments}


def _contraction(real: Any, inputs: Shape) -> Contraction | str:
    """That of a `DenseGeneral`, a `LinearGeneral` or an `Einsum`, or why it is no matrix."""
    is_linen = isinstance(real, nn.Module)
    if hasattr(real, "einsum_str"):
        if real.einsum_str is None:
            return "its equation is given only in the call"
        shape, bias = (real.shape, None) if is_linen else (real.kernel_shape, real.bias_shape)
        found = Contraction.of_einsum(real.einsum_str, _sizes(shape), bias and _sizes(bias))
        return found or f"{real.einsum_str!r} is no product with one matrix"
    if real.batch_dims if is_linen else real.batch_axis:
        return "it has a kernel for each index of its batch axes"
    axes = _sizes(real.axis)
    if not is_linen:
        return Contraction.over_axes(_sizes(real.in_features), _sizes(real.out_features), axes)
    contracted = tuple(inputs[axis] for axis in sorted(axis % len(inputs) for axis in axes))
    return Contraction.over_axes(contracted, _sizes(real.features), axes)


def _sizes(given: Any) -> Shape:
    return tuple(np.atleast_1d(given).tolist())


def _mask_obstacle(real: Any, kernel_shape: Shape, n: int, groups: int) -> str:
    # In linen, whether an array of JAX's has values depends on whether the call is under jit.
    if isinstance(real.mask, jax.Array if isinstance(real, nn.Module) else jax.core.Tracer):
        return "its mask may be computed in the call; one made with NumPy would do"
    mask = np.asarray(real.mask)
    if mask.shape != kernel_shape:
        return "its mask has another shape than one kernel"
    blocks = converted.mask_blocks(mask, n, groups)
    if not (np.isin(mask, (0, 1)).all() and (blocks == blocks[0, 0]).all()):
        return "its mask does not keep or drop whole hypercomplex elements"
    return ""
