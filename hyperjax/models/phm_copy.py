"""Any model, with PHM layers in the places of its real dense layers and convolutions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from hyperjax import walk
from hyperjax.layers.linear import PHMConv, PHMDense, RealConv

_DENSE_FIELDS = ("use_bias", "dtype", "param_dtype", "precision")
_CONV_FIELDS = ("kernel_size", "strides", "padding", "input_dilation", "kernel_dilation")


def phm_copy(model: nn.Module, n: int, num_classes: int) -> nn.Module:
    """The layers keep their names. A subclass of Flax's may compute anything, so it stays."""
    kind: Any = type(model)
    fields = {f.name: getattr(model, f.name) for f in dataclasses.fields(model) if f.init}
    return _subclass(kind, _Replacer(n, num_classes))(**fields)


class _Replacer(NamedTuple):
    n: int
    num_classes: int

    def fields(self, real: Any, inputs: tuple[int, ...] = ()) -> dict[str, Any] | None:
        """Those of the PHM layer, or None where ``real`` stays, as the small head does."""
        layer = walk.describe(real, inputs).linear
        assert layer is not None and layer.in_features is not None
        if layer.in_features % self.n or layer.features % self.n:
            return None
        if layer.features == self.num_classes or layer.groups > 1 or layer.mask is not None:
            return None
        names = _DENSE_FIELDS + _CONV_FIELDS if layer.window else _DENSE_FIELDS
        return {name: getattr(real, name) for name in names} | {"n": self.n}

    def in_linen(self, call: walk.Call) -> Any:
        """A PHM layer answers the call of a real one."""
        real, answer = call.module, call.proceed
        if type(real) in (nn.Dense, nn.Conv, RealConv) and call.method == "__call__":
            inputs = call.args[0] if call.args else call.kwargs["inputs"]
            if fields := self.fields(real, inputs.shape):
                fields |= {"kernel_init": real.kernel_init, "bias_init": real.bias_init}
                fields["method"] = getattr(real, "method", "auto")
                kind = PHMDense if isinstance(real, nn.Dense) else PHMConv
                answer = kind(real.features, parent=walk.scope_of(real), **fields)
        return answer(*call.args, **call.kwargs)

    def in_nnx(self, model: Any, key: jax.Array) -> None:
        from flax import nnx

        from hyperjax.nnx import linear

        kinds: dict[type, Any] = {nnx.Linear: linear.PHMDense, nnx.Conv: linear.PHMConv}
        rngs = nnx.Rngs(key)

        def replace(_: walk.Path, real: Any) -> Any:
            if type(real) not in kinds:
                return real
            is_stacked = real.kernel.ndim > 2 + len(getattr(real, "kernel_size", ()))
            if is_stacked or not (fields := self.fields(real)):
                return real
            return kinds[type(real)](real.in_features, real.out_features, rngs=rngs, **fields)

        walk.replace_modules(model, replace)


@functools.lru_cache(maxsize=64)  # Equal copies share their compiled code.
def _subclass(kind: Any, replacer: _Replacer) -> type[nn.Module]:
    def intercepted(method: Callable[..., Any]) -> Callable[..., Any]:
        return nn.nowrap(walk.intercept(replacer.in_linen)(method))

    @nn.nowrap
    def create_nnx(host: Any, key: jax.Array, shape: tuple[int, ...]) -> Any:
        own_key, new_key = jax.random.split(key)
        model = kind.create_nnx(host, own_key, shape)
        replacer.in_nnx(model, new_key)
        return model

    members: dict[str, Any] = {"create_nnx": create_nnx}
    if not hasattr(kind, "create_nnx"):
        members = {name: intercepted(getattr(kind, name)) for name in ("apply", "init_with_output")}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
