"""What a layer is, in terms that linen and NNX share.

A module describes itself through a method ``layer_spec(inputs, outputs)``, which gives a
`LayerSpec`. That is all that summaries, conversion, import and export know of it. For a dense layer
or a convolution the record holds a `Linear`, which also defines the layer's parameters. The modules
of both frameworks only store them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype
from jax.typing import ArrayLike

from hyperjax import initializers
from hyperjax.algebra import REAL, Algebra, families
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.checks import require_integer, require_multiple
from hyperjax.functional import rules
from hyperjax.functional.linear import masked
from hyperjax.functional.rules import Rule
from hyperjax.functional.windows import ConvWindow, TransposedWindow
from hyperjax.ops.sharding import automatic

Shape = tuple[int, ...]
# Gives the parameter of a name. In a new layer, it first makes that with the function of a key.
Param = Callable[[str, Callable[[jax.Array], Any]], jax.Array]
LECUN = initializers.lecun()

# Within `with block_only(True)`, every layer takes the block kernel, which runs on any device.
block_only = jax.make_user_context(False)


def method_of(layer: Any, is_initializing: bool = False) -> str:
    """The backend that ``layer`` is to take in this call."""
    return "block" if is_initializing or block_only.value else layer.method


def numerics(module: Any) -> dict[str, Any]:
    """The fields that a module passes on to the layers in it."""
    return {name: getattr(module, name) for name in ("dtype", "param_dtype", "precision")}


class LayerSpec(NamedTuple):
    """A layer, in one call.

    Attributes:
        kind: What a summary calls it.
        outputs: The shape of its result, with the batch axis. It is () where unknown.
        multiply_adds: Those of its definition, in real numbers, without its submodules'.
        linear: The details of a dense layer or a convolution.
        is_norm: Whether it is a real normalisation layer, which PyTorch has too.
        parts: By name, the submodules that only hold parameters with which this layer computes.
        real_inputs: By their paths, the linear submodules whose input this layer pads with zeros,
            and which of their input channels are no padding.
    """

    kind: str
    outputs: Shape = ()
    multiply_adds: int = 0
    linear: "Linear | None" = None
    is_norm: bool = False
    parts: Mapping[str, "LayerSpec"] = MappingProxyType({})
    real_inputs: Mapping[tuple[str, ...], np.ndarray] = MappingProxyType({})


class Family(NamedTuple):
    """Where a layer's multiplication rule comes from.

    Attributes:
        kind: A "real" layer stores Flax's kernel, which has no axis of components.
        label: What a summary calls it.
        start: The rule, or where a learned one starts. None stands for a random start.
        learns: The parameter that holds what is learned of the rule.
        shared: The `PHMRule` that holds this parameter in the layer's place.
    """

    kind: Literal["real", "algebra", "rotation", "vectormap", "phm"]
    label: str
    n: int
    start: Rule | None
    learns: Literal["rule", "mixing"] | None = None
    shared: Any = None

    def rule(self, param: Param, dtype: Dtype) -> Rule:
        n, start = self.n, self.start
        if self.learns == "mixing":
            mixing = param("mixing", lambda _: jnp.asarray(families.vectormap_mixing(n), dtype))
            return Rule(rules.vectormap_rule(mixing))
        if self.learns is None:
            assert start is not None
            return start
        if self.shared is not None:
            tensor = self.shared()
        elif start is None:
            tensor = param("rule", lambda key: rules.init_rule(key, n, dtype))
        else:
            tensor = param("rule", lambda _: jnp.asarray(start.tensor, dtype))
        return Rule(tensor, None, initializers.uniform, start.gain if start else 1.0)


REAL_FAMILY = Family("real", "", 1, Rule.of(REAL))
ROTATION_FAMILY = Family("rotation", "quaternion rotation", 4, rules.ROTATION)


def algebra_family(algebra: Algebra | str) -> Family:
    algebra = as_algebra(algebra)
    return Family("algebra", algebra.name, algebra.n, Rule.of(algebra))


def vectormap_family(owner: str, n: int, learn_mixing: bool) -> Family:
    require_integer(owner, n=n)
    start = Rule.of(families.vectormap(n))
    return Family("vectormap", f"vectormap({n})", n, start, "mixing" if learn_mixing else None)


def learned_family(owner: str, n: int, algebra: Algebra | str | None) -> Family:
    """A PHM rule that starts at that of ``algebra``, or else at random."""
    require_integer(owner, n=n)
    start = None
    if algebra is not None:
        algebra = as_algebra(algebra)
        if algebra.n != n:
            raise ValueError(f"{owner}: n={n} does not fit {algebra!r}; pass n={algebra.n}.")
        start = Rule.of(algebra)._replace(form=initializers.uniform)
    return Family("phm", f"PHM({n})", n, start, "rule")


def phm_family(owner: str, layer: Any, rule_class: type) -> Family:
    """That of a PHM layer's fields. ``rule_class`` is the `PHMRule` of its framework."""
    family, shared = learned_family(owner, layer.n, layer.algebra), layer.shared_rule
    if shared is None:
        if not layer.learn_rule and family.start is None:
            raise ValueError(f"{owner}: learn_rule=False needs an algebra whose rule to keep.")
        return family if layer.learn_rule else family._replace(learns=None)
    if not isinstance(shared, rule_class):
        raise ValueError(
            f"{owner}: shared_rule must be an {package_of(rule_class)}.PHMRule; got {shared!r}."
        )
    if layer.shared_rule.n != layer.n:
        raise ValueError(f"{owner}: n={layer.n}, but the shared rule has n={layer.shared_rule.n}.")
    if layer.algebra is not None or not layer.learn_rule:
        raise ValueError(
            f"{owner}: a shared rule leaves no use for algebra={layer.algebra!r} and "
            f"learn_rule={layer.learn_rule}; give the algebra to the PHMRule."
        )
    return learned_family("PHMRule", layer.n, layer.shared_rule.algebra)._replace(shared=shared)


def package_of(kind: type) -> str:
    """Where users find one of our classes, for messages."""
    return "hj" if issubclass(kind, nn.Module) else "hj.nnx"


class Arrangement(NamedTuple):
    """How a parameter of Flax's layer becomes a kernel ``(*window, in, out)`` or a bias ``(out,)``.

    It is reshaped from ``shape`` to ``split``, transposed to ``order``, and reshaped to ``flat``.
    """

    shape: Shape
    split: Shape
    order: tuple[int, ...]
    flat: Shape

    @classmethod
    def of(cls, shape: Shape, flat: Shape) -> "Arrangement":
        """One that only reshapes."""
        return cls(shape, shape, tuple(range(len(shape))), flat)

    def apply(self, array: Any) -> Any:
        return array.reshape(self.split).transpose(self.order).reshape(self.flat)

    def undo(self, array: Any) -> Any:
        split = array.reshape([self.split[axis] for axis in self.order])
        return split.transpose(np.argsort(self.order).tolist()).reshape(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A dense layer, a convolution or a transposed convolution, of ours or of Flax's.

    Attributes:
        owner: The layer, for messages.
        features: Real output channels.
        in_features: Real input channels. A linen layer knows them only in a call.
        window: The kernel's spatial sizes. A dense layer has none.
        transpose_kernel: Whether a transposed layer stores the kernel of its adjoint.
        rank: That of each component's kernel, where it is stored as two factors.
        pads: Whether the kernel's channels are rounded up to multiples of ``n``.
        arrangements: If it has taken the place of a layer of Flax's with the same groups and mask,
            or with more axes, those of that layer's "kernel" and "bias".
    """

    owner: str
    features: int
    in_features: int | None = None
    family: Family = REAL_FAMILY
    window: Shape = ()
    groups: int = 1
    is_transposed: bool = False
    transpose_kernel: bool = False
    use_bias: bool = True
    mask: ArrayLike | None = None
    rank: int | None = None
    pads: bool = False
    param_dtype: Dtype = jnp.float32
    arrangements: Mapping[str, Arrangement] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, layer: Any, owner: str, features: int, in_features: int | None, family: Family
    ) -> "Linear":
        """From a module's fields, which have the same names in linen, NNX and here."""
        return cls(
            owner,
            features,
            in_features,
            family,
            window=tuple(np.atleast_1d(getattr(layer, "kernel_size", ())).tolist()),
            groups=getattr(layer, "feature_group_count", 1),
            is_transposed=hasattr(layer, "transpose_kernel"),
            transpose_kernel=getattr(layer, "transpose_kernel", False),
            use_bias=layer.use_bias,
            mask=getattr(layer, "mask", None) if hasattr(layer, "kernel_size") else None,
            rank=getattr(layer, "rank", None) if family.kind == "phm" else None,
            param_dtype=layer.param_dtype,
        )

    @property
    def n(self) -> int:
        return self.family.n

    @property
    def is_real(self) -> bool:
        return self.family.kind == "real"

    @property
    def kernel_ndim(self) -> int:
        """The axes of one layer's stored kernel."""
        return len(self.window) + (2 if self.is_real else 3)

    def stack(self, shapes: Mapping[str, Shape]) -> Shape:
        """The leading axes that a scan or a vmap has given parameters of these shapes."""
        return shapes.get("kernel", shapes.get("kernel_left", ()))[: -self.kernel_ndim]

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.owner}: {message}")

    def spec(self, inputs: Shape, outputs: Shape) -> LayerSpec:
        """Its record, for a call with these shapes."""
        product = f"conv {'×'.join(map(str, self.window))}" if self.window else "dense"
        words = self.family.label, "transposed" * self.is_transposed, product
        multiply_adds = 0
        if inputs and outputs:
            positions = math.prod((inputs if self.is_transposed else outputs)[:-1])
            weights = math.prod(self.window) * math.prod(self._channels()) // self.groups
            multiply_adds = positions * weights
        return LayerSpec(" ".join(filter(None, words)), outputs, multiply_adds, self)

    def weights(
        self,
        param: Param,
        kernel_init: initializers.Initializer = LECUN,
        bias_init: initializers.Initializer = nn.initializers.zeros,
    ) -> tuple[Rule, jax.Array, jax.Array | None]:
        """The rule, the masked kernel ``(n, *window, in/n, out/n)``, and the bias.

        Seeded values depend on the order in which the parameters are asked for.
        """
        dtype = self.param_dtype
        rule = self.family.rule(param, dtype)
        kernel = masked(self.owner, self._kernel(param, rule, kernel_init), self.mask)
        if not self.use_bias:
            return rule, kernel, None
        return rule, kernel, param("bias", lambda key: bias_init(key, (self.features,), dtype))

    def _channels(self) -> tuple[int, int]:
        """The real kernel's inputs and outputs, with any padding."""
        assert self.in_features is not None
        step = self.n if self.pads else 1
        return self.in_features + -self.in_features % step, self.features + -self.features % step

    def _kernel_shape(self) -> Shape:
        require_integer(self.owner, features=self.features)
        n, (inputs, outputs) = self.n, self._channels()
        require_multiple(self.owner, "input features", inputs, n * self.groups)
        require_multiple(self.owner, "output features", outputs, n * self.groups)
        if self.transpose_kernel:
            inputs, outputs = outputs, inputs
        return n, *self.window, inputs // (n * self.groups), outputs // n

    def _kernel(self, param: Param, rule: Rule, init: initializers.Initializer) -> jax.Array:
        shape, dtype, rank = self._kernel_shape(), self.param_dtype, self.rank
        if self.is_real:
            return param("kernel", lambda key: init(key, shape[1:], dtype))[None]

        def draw(key: jax.Array) -> Any:
            return initializers.component_kernels(key, init, rule.form, shape, dtype, rule.gain)

        if rank is None:
            return param("kernel", draw)
        require_integer(self.owner, rank=rank)
        if rank > (full := min(math.prod(shape[1:-1]), shape[-1])):
            raise self.error(f"rank={rank} exceeds {full}, the full rank of a kernel {shape[1:]}.")

        def draw_left(key: jax.Array) -> Any:
            drawn = draw(key)
            left = drawn.value if isinstance(drawn, nn.Partitioned) else nn.meta.unbox(drawn)
            return _partitioned_as(drawn, left[..., :rank], "kernel_left")

        def draw_right(key: jax.Array) -> Any:
            right = initializers.random_mixture(key, (rank, self.n, shape[-1]), dtype)
            return _partitioned_as(jax.eval_shape(draw, key), right.swapaxes(0, 1), "kernel_right")

        left, right = param("kernel_left", draw_left), param("kernel_right", draw_right)
        multiply = functools.partial(jnp.einsum, "c...r,cro->c...o", precision="highest")
        return automatic(multiply, -1)(left, right)


def window_of(owner: str, layer: Any) -> Any:
    """The checked `Window` of a convolution's fields, or None for a dense layer."""
    if not hasattr(layer, "kernel_size"):
        return None
    sizes = layer.kernel_size, layer.strides, layer.padding, layer.kernel_dilation
    shared = owner, *sizes, layer.feature_group_count
    if hasattr(layer, "transpose_kernel"):
        return TransposedWindow(*shared, transpose_kernel=layer.transpose_kernel)
    return ConvWindow(*shared, input_dilation=layer.input_dilation)


def axis_names(name: str, of_kernel: Sequence[Any]) -> tuple[Any, ...]:
    """How the kernel, or its factor ``name``, is sharded, given the kernel's axis names."""
    if name == "kernel_left":
        return *of_kernel[:-1], None
    return (of_kernel[0], None, of_kernel[-1]) if name == "kernel_right" else tuple(of_kernel)


def _partitioned_as(kernel: Any, factor: jax.Array, name: str) -> Any:
    """``factor``, with the names that `flax.linen.with_partitioning` gave the kernel's axes."""
    if not isinstance(kernel, nn.Partitioned):
        return factor
    names = (*kernel.names, *[None] * (kernel.value.ndim - len(kernel.names)))
    return kernel.replace(value=factor, names=axis_names(name, names))
