"""Dense layers and convolutions, for NNX.

Each public layer joins a shape and a family of rules, and has the parameters of its linen namesake.
"""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec, reshard
from jax.typing import ArrayLike

from hyperjax import initializers
from hyperjax.algebra import QUATERNION, Algebra
from hyperjax.backends import Weights, require_method
from hyperjax.checks import require_integer
from hyperjax.functional import linear
from hyperjax.functional.linear import Operands
from hyperjax.functional.windows import Padding, Sizes
from hyperjax.layers import spec
from hyperjax.layers.spec import Family, LayerSpec, Linear, Shape
from hyperjax.ops.geometry import Geometry

_Class = TypeVar("_Class", bound=type)
_Metadata = Mapping[str, Any]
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
class LinearLayer(nnx.Module):
    """The fields and the parameters of them all."""

    in_features: int
    out_features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    method: str = "auto"
    kernel_init: InitVar[initializers.Initializer] = spec.LECUN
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
        owner = type(self).__name__
        require_integer(owner, in_features=self.in_features, out_features=self.out_features)
        require_method(self.method)
        layer, of_kernel = self.as_linear(), dict(kernel_metadata)

        def make(name: str, draw: Callable[[jax.Array], Any]) -> jax.Array:
            value = draw(rngs.params())
            metadata = bias_metadata if name == "bias" else {}
            if "kernel" in name:
                metadata = _for_components(name, of_kernel, layer)
            setattr(self, name, nnx.Param(value, **metadata))
            return value

        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        layer.weights(make, _unboxing(kernel_init, of_kernel), bias_init)

    def as_linear(self) -> Linear:
        """The layer, free of any framework."""
        owner = type(self).__name__
        return Linear.of(self, owner, self.out_features, self.in_features, self._family())

    def layer_spec(self, inputs: Shape, outputs: Shape) -> LayerSpec:
        return self.as_linear().spec(inputs, outputs)

    def operands(self) -> Operands:
        """The parameters as they are now, ready to multiply by."""
        layer = self.as_linear()
        return Operands(
            layer.owner,
            *layer.weights(self._read),
            method=spec.method_of(self),
            dtype=self.dtype,
            precision=self.precision,
            store=self._prepared,
            mask=layer.mask,
        ).oriented(self._window())

    def _read(self, name: str, _: Any) -> jax.Array:
        value = vars(self)[name][...]
        if name == "kernel" and "adapter" in vars(self):
            return vars(self)["adapter"].added_to(value)
        return value

    def _prepared(self, _: Operands, x: jax.Array, geometry: Geometry) -> Weights | None:
        """`hyperjax.prepare` first listens for the input, and then attaches weights for it."""
        if listener := getattr(self, "_listener", None):
            listener(self, x, geometry)
        return self.prepared_weights.get_value() if hasattr(self, "prepared_weights") else None

    def _family(self) -> Family:
        raise NotImplementedError

    def _window(self) -> Any:
        return spec.window_of(type(self).__name__, self)


def _unboxing(init: initializers.Initializer, metadata: dict[str, Any]) -> initializers.Initializer:
    """``init``, which moves to ``metadata`` what `flax.nnx.with_partitioning` wraps around it."""

    def unboxed(*args: Any) -> Any:
        drawn: Any = init(*args)
        if not isinstance(drawn, nnx.VariableMetadata):
            return drawn
        metadata.update(drawn.metadata)
        return drawn.raw_value

    return init if isinstance(init, initializers.VarianceScaling) else unboxed


def _for_components(name: str, metadata: _Metadata, layer: Linear) -> _Metadata:
    """The metadata of the stored kernel or of a factor, given that of the real kernel."""
    sharding = metadata.get("out_sharding")
    if not sharding:
        return metadata
    real = tuple(sharding.spec if isinstance(sharding, NamedSharding) else sharding)
    unnamed = 2 + len(layer.window) - len(real)
    names = spec.axis_names(name, (None, *real, *[None] * unnamed))
    if isinstance(sharding, NamedSharding):
        return {**metadata, "out_sharding": sharding.update(spec=PartitionSpec(*names))}
    return {**metadata, "out_sharding": names}


def sharded(outputs: jax.Array, out_sharding: Any) -> jax.Array:
    """``outputs``, with any sharding that a call asks for, as it may of Flax's layers."""
    return outputs if out_sharding is None else reshard(outputs, out_sharding)


# The three shapes.


class Dense(LinearLayer):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        """``(..., in_features) → (..., out_features)``."""
        return sharded(linear.apply_dense(inputs, self.operands()), out_sharding)


@with_fields
class _Windowed(LinearLayer):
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


@with_fields
class Conv(_Windowed):
    _: dataclasses.KW_ONLY
    input_dilation: Sizes = 1

    def __post_init__(self, *arguments: Any) -> None:
        self.input_dilation = self._window().input_dilation
        super().__post_init__(*arguments)

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        scale: jax.Array | None = None,
        shift: jax.Array | None = None,
        residual: jax.Array | None = None,
        relu: bool = False,
    ) -> jax.Array:
        """Gives ``convolution · scale + shift + residual`` and then, if asked, its ReLU."""
        epilogue = scale, shift, residual, relu
        y = linear.apply_conv(inputs, self.operands(), self._window(), *epilogue)
        return sharded(y, out_sharding)


@with_fields
class ConvTranspose(_Windowed):
    _: dataclasses.KW_ONLY
    transpose_kernel: bool = False

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return linear.apply_conv_transpose(inputs, self.operands(), self._window())


# The families.


class _Quaternion(LinearLayer):
    def _family(self) -> Family:
        return spec.algebra_family(QUATERNION)


@with_fields
class _Hyper(LinearLayer):
    _: dataclasses.KW_ONLY
    algebra: Algebra | str = QUATERNION

    def _family(self) -> Family:
        return spec.algebra_family(self.algebra)


@with_fields
class _Vectormap(LinearLayer):
    _: dataclasses.KW_ONLY
    n: int = 3
    learn_mixing: bool = True

    def _family(self) -> Family:
        return spec.vectormap_family(type(self).__name__, self.n, self.learn_mixing)


@with_fields
class PHMRule(nnx.Module):
    """One learned ``rule (n, n, n)``, for several PHM layers to take as their ``shared_rule``.

    As in `hyperjax.PHMRule`: ``n``, ``algebra`` and ``param_dtype``.
    As in `hyperjax.nnx.QuaternionDense`: ``rngs``.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> rule = hj.nnx.PHMRule(2, rngs=rngs)
    >>> layers = [hj.nnx.PHMDense(6, 6, n=2, shared_rule=rule, rngs=rngs) for _ in range(3)]
    >>> [leaf.shape for leaf in jax.tree.leaves(nnx.state(nnx.List(layers)))].count((2, 2, 2))
    1
    """

    n: int = 4
    _: dataclasses.KW_ONLY
    algebra: Algebra | str | None = None
    param_dtype: Dtype = jnp.float32
    rngs: InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        def draw_now(_: str, draw: Callable[[jax.Array], Any]) -> jax.Array:
            return draw(rngs.params())

        family = spec.learned_family("PHMRule", self.n, self.algebra)
        self.rule: nnx.Param[Any] = nnx.Param(family.rule(draw_now, self.param_dtype).tensor)

    def __call__(self) -> jax.Array:
        return self.rule[...]


@with_fields
class _PHM(LinearLayer):
    _: dataclasses.KW_ONLY
    n: int = 4
    algebra: Algebra | str | None = None
    learn_rule: bool = True
    shared_rule: PHMRule | None = nnx.data(default=None)
    rank: int | None = None

    def _family(self) -> Family:
        return spec.phm_family(type(self).__name__, self, PHMRule)


class _Rotation(LinearLayer):
    def _family(self) -> Family:
        return spec.ROTATION_FAMILY


# The layers.


class RealConv(Conv):
    """The values and the parameters of `flax.nnx.Conv`, on our backends. Capsule layers use it."""

    def _family(self) -> Family:
        return spec.REAL_FAMILY


@with_fields
class QuaternionDense(_Quaternion, Dense):
    """A quaternion dense layer: the Hamilton product, weight on the left.

    Attributes:
        in_features: Real input channels, a multiple of the component count.
        out_features: Real output channels, a multiple of the component count.
        kernel_metadata: For the kernel's variable. As in `flax.nnx.with_partitioning`, an
            ``out_sharding`` names the axes of the real kernel, ``(*window, in, out)``.
        bias_metadata: For the bias's variable.
        rngs: Gives the keys with which the parameters are drawn.

    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.QuaternionDense(12, 8, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 12))).shape, layer.kernel.shape
    ((2, 8), (4, 3, 2))
    """


@with_fields
class QuaternionConv(_Quaternion, Conv):
    """A quaternion convolution: the Hamilton product, weight on the left.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``strides``, ``padding``, ``kernel_dilation``,
    ``feature_group_count``, ``mask`` and ``input_dilation``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.QuaternionConv(12, 8, (3, 3), rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 5, 12))).shape, layer.kernel.shape
    ((2, 5, 5, 8), (4, 3, 3, 3, 2))
    """


@with_fields
class QuaternionConvTranspose(_Quaternion, ConvTranspose):
    """A quaternion transposed convolution: the Hamilton product, weight on the left.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.QuaternionConvTranspose`: ``strides``, ``padding`` and ``transpose_kernel``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``kernel_dilation``, ``feature_group_count``
    and ``mask``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.QuaternionConvTranspose(12, 8, 3, 2, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 12))).shape, layer.kernel.shape
    ((2, 10, 8), (4, 3, 3, 2))
    """


@with_fields
class VectormapDense(_Vectormap, Dense):
    """A vectormap dense layer: cyclic shifts of the kernels, weighted by ``mixing``.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.VectormapDense`: ``n`` and ``learn_mixing``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.VectormapDense(12, 6, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 12))).shape, layer.kernel.shape
    ((2, 6), (3, 4, 2))
    """


@with_fields
class VectormapConv(_Vectormap, Conv):
    """A vectormap convolution: cyclic shifts of the kernels, weighted by ``mixing``.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.VectormapDense`: ``n`` and ``learn_mixing``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``strides``, ``padding``, ``kernel_dilation``,
    ``feature_group_count``, ``mask`` and ``input_dilation``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.VectormapConv(12, 6, (3, 3), rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 5, 12))).shape, layer.kernel.shape
    ((2, 5, 5, 6), (3, 3, 3, 4, 2))
    """


@with_fields
class VectormapConvTranspose(_Vectormap, ConvTranspose):
    """A vectormap transposed convolution: cyclic shifts of the kernels, weighted by ``mixing``.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.VectormapDense`: ``n`` and ``learn_mixing``.
    As in `hyperjax.QuaternionConvTranspose`: ``strides``, ``padding`` and ``transpose_kernel``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``kernel_dilation``, ``feature_group_count``
    and ``mask``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.VectormapConvTranspose(12, 6, 3, 2, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 12))).shape, layer.kernel.shape
    ((2, 10, 6), (3, 3, 4, 2))
    """


@with_fields
class PHMDense(_PHM, Dense):
    """A PHM dense layer: a Kronecker sum with a learned ``rule``.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.PHMDense`: ``n``, ``algebra``, ``learn_rule``, ``shared_rule`` and ``rank``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.PHMDense(12, 6, n=2, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 12))).shape, layer.kernel.shape
    ((2, 6), (2, 6, 3))
    """


@with_fields
class PHMConv(_PHM, Conv):
    """A PHM convolution: a Kronecker sum with a learned ``rule``.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.PHMDense`: ``n``, ``algebra``, ``learn_rule``, ``shared_rule`` and ``rank``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``strides``, ``padding``, ``kernel_dilation``,
    ``feature_group_count``, ``mask`` and ``input_dilation``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.PHMConv(12, 6, (3, 3), n=2, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 5, 12))).shape, layer.kernel.shape
    ((2, 5, 5, 6), (2, 3, 3, 6, 3))
    """


@with_fields
class PHMConvTranspose(_PHM, ConvTranspose):
    """A PHM transposed convolution: a Kronecker sum with a learned ``rule``.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.PHMDense`: ``n``, ``algebra``, ``learn_rule``, ``shared_rule`` and ``rank``.
    As in `hyperjax.QuaternionConvTranspose`: ``strides``, ``padding`` and ``transpose_kernel``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``kernel_dilation``, ``feature_group_count``
    and ``mask``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.PHMConvTranspose(12, 6, 3, 2, n=2, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 12))).shape, layer.kernel.shape
    ((2, 10, 6), (2, 3, 6, 3))
    """


@with_fields
class HyperDense(_Hyper, Dense):
    """A hypercomplex dense layer: the product of any algebra.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.HyperDense`: ``algebra``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.HyperDense(12, 6, algebra="complex", rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 12))).shape, layer.kernel.shape
    ((2, 6), (2, 6, 3))
    """


@with_fields
class HyperConv(_Hyper, Conv):
    """A hypercomplex convolution: the product of any algebra.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.HyperDense`: ``algebra``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``strides``, ``padding``, ``kernel_dilation``,
    ``feature_group_count``, ``mask`` and ``input_dilation``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.HyperConv(12, 6, (3, 3), algebra="complex", rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 5, 12))).shape, layer.kernel.shape
    ((2, 5, 5, 6), (2, 3, 3, 6, 3))
    """


@with_fields
class HyperConvTranspose(_Hyper, ConvTranspose):
    """A hypercomplex transposed convolution: the product of any algebra.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.HyperDense`: ``algebra``.
    As in `hyperjax.QuaternionConvTranspose`: ``strides``, ``padding`` and ``transpose_kernel``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``kernel_dilation``, ``feature_group_count``
    and ``mask``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.HyperConvTranspose(12, 6, 3, 2, algebra="complex", rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 12))).shape, layer.kernel.shape
    ((2, 10, 6), (2, 3, 6, 3))
    """


@with_fields
class QuaternionRotationDense(_Rotation, Dense):
    """A dense layer whose weights rotate and scale 3-vectors.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.QuaternionRotationDense(12, 8, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 12))).shape, layer.kernel.shape
    ((2, 8), (4, 3, 2))
    """


@with_fields
class QuaternionRotationConv(_Rotation, Conv):
    """A convolution whose weights rotate and scale 3-vectors.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``strides``, ``padding``, ``kernel_dilation``,
    ``feature_group_count``, ``mask`` and ``input_dilation``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.QuaternionRotationConv(12, 8, (3, 3), rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 5, 12))).shape, layer.kernel.shape
    ((2, 5, 5, 8), (4, 3, 3, 3, 2))
    """


@with_fields
class QuaternionRotationConvTranspose(_Rotation, ConvTranspose):
    """A transposed convolution whose weights rotate and scale 3-vectors.

    As in `hyperjax.nnx.QuaternionDense`: ``in_features``, ``out_features``, ``kernel_metadata``,
    ``bias_metadata`` and ``rngs``.
    As in `hyperjax.QuaternionConvTranspose`: ``strides``, ``padding`` and ``transpose_kernel``.
    As in `hyperjax.QuaternionConv`: ``kernel_size``, ``kernel_dilation``, ``feature_group_count``
    and ``mask``.
    As in `hyperjax.QuaternionDense`: ``use_bias``, ``dtype``, ``param_dtype``, ``precision``,
    ``method``, ``kernel_init`` and ``bias_init``.

    >>> from flax import nnx
    >>> layer = hj.nnx.QuaternionRotationConvTranspose(12, 8, 3, 2, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((2, 5, 12))).shape, layer.kernel.shape
    ((2, 10, 8), (4, 3, 3, 2))
    """
