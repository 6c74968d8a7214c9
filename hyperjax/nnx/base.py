"""What every linear layer of NNX shares: its fields, and the making of its parameters."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from dataclasses import InitVar
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec

from hyperjax import initializers
from hyperjax.checks import require_integer
from hyperjax.functional.operands import Operands
from hyperjax.functional.rules import Rule
from hyperjax.functional.windows import Window
from hyperjax.layers import base, parameters
from hyperjax.nnx import prepared
from hyperjax.ops.plan import require_method

_Class = TypeVar("_Class", bound=type)
_Metadata = Mapping[str, Any]
_LECUN = initializers.lecun()
_EMPTY: _Metadata = types.MappingProxyType({})


@dataclass_transform(eq_default=False)
def with_fields(owner: _Class) -> _Class:
    """Writes ``__init__`` from the fields, and leaves equality and display to NNX."""
    dataclasses.dataclass(eq=False, repr=False)(owner)
    return owner


def chosen(module: nnx.Module, field: str, given: Any) -> Any:
    """What a call gives for ``field``, or else the module's own."""
    value = getattr(module, field) if given is None else given
    if value is None:
        raise ValueError(f"{type(module).__name__} needs {field}, when it is made or in the call.")
    return value


@with_fields
class Layer(nnx.Module):
    """A linear layer. One subclass gives its shape, and another gives its rule.

    Attributes:
        in_features: Real input channels, a multiple of the component count.
        out_features: Real output channels, a multiple of the component count.
        kernel_metadata: For the kernel's variable. As in `flax.nnx.with_partitioning`, an
            ``out_sharding`` names the axes of the real kernel, ``(*window, in, out)``.
        bias_metadata: For the bias's variable.
        rngs: Gives the keys with which the parameters are drawn.
    """

    _linen: ClassVar[type[base.Layer]]
    in_features: int
    out_features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    method: str = "auto"
    kernel_init: InitVar[initializers.Initializer] = _LECUN
    bias_init: InitVar[initializers.Initializer] = nnx.initializers.zeros
    kernel_metadata: InitVar[_Metadata] = _EMPTY
    bias_metadata: InitVar[_Metadata] = _EMPTY
    rngs: InitVar[nnx.Rngs]

    def __post_init__(
        self,
        kernel_init: initializers.Initializer,
        bias_init: initializers.Initializer,
        kernel_metadata: _Metadata,
        bias_metadata: _Metadata,
        rngs: nnx.Rngs,
    ) -> None:
        require_integer(self._label(), in_features=self.in_features, out_features=self.out_features)
        require_method(self.method)
        metadata = dict(kernel_metadata)

        def make(name: str, draw: Callable[[jax.Array], Any]) -> jax.Array:
            value = draw(rngs.params())
            own = _for_components(name, metadata, self._window()) if "kernel" in name else {}
            setattr(self, name, nnx.Param(value, **own))
            return value

        self._kernel(make, self._rule(make), _unboxing(kernel_init, metadata))
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if self.use_bias:
            bias = bias_init(rngs.params(), (self.out_features,), self.param_dtype)
            self.bias = nnx.Param(bias, **bias_metadata)

    def _rule(self, param: parameters.Param) -> Rule:
        raise TypeError(f"{type(self).__name__} has no multiplication rule.")

    def _components(self) -> int:
        return self._rule(self._read).n

    def _window(self) -> Window | None:
        return None

    def _rank(self) -> int | None:
        return None

    def _kernel(
        self, param: parameters.Param, rule: Rule, init: initializers.Initializer = _LECUN
    ) -> jax.Array:
        owner, window = self._label(), self._window()
        shape = parameters.kernel_shape(owner, rule.n, self.in_features, self.out_features, window)
        return parameters.kernel(owner, param, rule, shape, init, self.param_dtype, self._rank())

    def _read(self, name: str, _: Any = None) -> jax.Array:
        return getattr(self, name)[...]

    def _operands(self, in_features: int | None = None) -> Operands:
        """The parameters as they are now. Only the linen twin needs ``in_features``."""
        rule, window = self._rule(self._read), self._window()
        operands = Operands(
            self._label(),
            rule,
            self._kernel(self._read, rule),
            None if self.bias is None else self.bias[...],
            self.method,
            self.dtype,
            self.precision,
            store=functools.partial(prepared.weights_of, self),
        )
        return window.oriented(operands) if window else operands

    def _twin(self) -> base.Layer:
        """The linen layer that gives the same values from the same parameters."""
        names = self._linen.__dataclass_fields__.keys() - {"shared_rule"}
        fields = {
            f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name in names
        }
        return self._linen(self.out_features, parent=None, **fields)

    def _label(self) -> str:
        return type(self).__name__


def _unboxing(init: initializers.Initializer, metadata: dict[str, Any]) -> initializers.Initializer:
    """``init``, which moves to ``metadata`` what `flax.nnx.with_partitioning` wraps around it."""

    def unboxed(*args: Any) -> Any:
        drawn: Any = init(*args)
        if not isinstance(drawn, nnx.VariableMetadata):
            return drawn
        metadata.update(drawn.metadata)
        return drawn.raw_value

    return init if isinstance(init, initializers.VarianceScaling) else unboxed


def _for_components(name: str, metadata: _Metadata, window: Window | None) -> _Metadata:
    """The metadata of the stored kernel or of a factor, given that of the real kernel."""
    sharding = metadata.get("out_sharding")
    if not sharding:
        return metadata
    real = tuple(sharding.spec if isinstance(sharding, NamedSharding) else sharding)
    unnamed = 2 + (window.rank if window else 0) - len(real)
    names = parameters.axis_names(name, (None, *real, *[None] * unnamed))
    if isinstance(sharding, NamedSharding):
        return {**metadata, "out_sharding": sharding.update(spec=PartitionSpec(*names))}
    return {**metadata, "out_sharding": names}
