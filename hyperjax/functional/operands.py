"""The one way from a layer's weights to its product, for functions and modules alike."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from hyperjax.algebra import REAL
from hyperjax.checks import require_multiple
from hyperjax.functional.dtypes import result_type
from hyperjax.functional.rotation import rotation_kernel
from hyperjax.functional.rules import Rule
from hyperjax.ops import block, contests, plan, product
from hyperjax.ops.finish import Finish
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.sharding import merge_batch, split_batch

# Gives the weights that a module holds ready for an input, if any, with the scale of this call.
Store = Callable[["Operands", jax.Array, Geometry, jax.Array | None], product.Weights | None]
_NOTHING = Finish()


def require_feature_axis(owner: str, x: Any) -> None:
    if jnp.ndim(x) < 1:
        raise ValueError(f"{owner}: the input needs a feature axis; got shape ().")


def require_features(owner: str, x: Any, features: int, n: int = 1) -> None:
    """``x`` must have as many channels as the weights were made for."""
    require_feature_axis(owner, x)
    if x.shape[-1] != features:
        require_multiple(owner, "input features", x.shape[-1], n)
        raise ValueError(f"{owner} takes {features} input features; got shape {x.shape}.")


def masked(owner: str, kernel: jax.Array, mask: ArrayLike | None) -> jax.Array:
    if mask is None:
        return kernel
    mask = jnp.asarray(mask, kernel.dtype)
    sizes = zip(mask.shape[::-1], kernel.shape[::-1], strict=False)
    # A mask with fewer axes is refused, lest a window's mask be broadcast along the channels.
    if kernel.ndim - mask.ndim not in (0, 1) or any(m not in (1, k) for m, k in sizes):
        raise ValueError(
            f"{owner}: mask must have shape {kernel.shape[1:]} or {kernel.shape}, where any size "
            f"may be 1; got {mask.shape}."
        )
    return kernel * mask


def expanded(rule: Rule, kernel: jax.Array, groups: int = 1) -> jax.Array:
    """The real kernel. With groups, its outputs come group by group."""
    expand = rotation_kernel if rule.rotates else block.block_kernel
    return expand(rule.tensor, kernel, groups)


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

    def real_kernel(self, groups: int = 1) -> jax.Array:
        return expanded(self.rule, self.kernel, groups)

    def multiply(
        self,
        x: jax.Array,
        geometry: Geometry,
        scale: jax.Array | None = None,
        finish: Finish = _NOTHING,
    ) -> jax.Array:
        """``finish(scale · product)`` for ``x (batch, *size, channels)``, without the bias."""
        groups = geometry.groups
        require_features(self.owner, x, self.n * groups * self.kernel.shape[-2], self.n * groups)
        x = jnp.asarray(x, result_type(self.dtype, x, self.kernel))
        if self.rule.rotates:
            scale = None if scale is None else block.swap_channel_blocks(scale, 4, groups)
            real = self._linear(x.dtype, groups)
            y = real.multiply(block.swap_channel_blocks(x, 4, groups), geometry, scale)
            return finish(block.swap_channel_blocks(y, groups, 4))
        if weights := self._stored(x, geometry, scale):
            return product.apply(x, weights, finish, geometry, self.precision)
        tensor, kernel, chosen = self._planned(x, geometry)
        return product.multiply(x, tensor, kernel, scale, finish, geometry, chosen, self.precision)

    def prepare(self, x: jax.Array, geometry: Geometry) -> product.Weights:
        """The weights, in the form that suits an input like ``x``, which has the result's type."""
        tensor, kernel, chosen = self._linear(x.dtype, geometry.groups)._planned(x, geometry)
        return product.prepare(tensor, kernel, geometry, chosen.for_default_device())

    def prepared_dense(self, x: jax.Array | jax.ShapeDtypeStruct) -> "PreparedDense":
        """The dense layer as a function of inputs like ``x``, for a loop that calls it often."""
        require_features(self.owner, x, self.n * self.kernel.shape[-2], self.n)
        dtype = result_type(self.dtype, x.dtype, self.kernel)
        rows = jnp.zeros((math.prod(x.shape[:-1]), x.shape[-1]), dtype)
        weights = self._stored(rows, Geometry(), None) or self.prepare(rows, Geometry())
        return PreparedDense(weights, self.bias, dtype, self.precision)

    def _stored(
        self, x: jax.Array, geometry: Geometry, scale: jax.Array | None
    ) -> product.Weights | None:
        weights = self.store(self, x, geometry, scale) if self.store else None
        return weights if weights and weights.serve(x, geometry) else None

    def _linear(self, dtype: DTypeLike, groups: int) -> "Operands":
        """A rotation is not linear in its weights, so it runs as a real layer."""
        if not self.rule.rotates:
            return self
        real = expanded(self.rule, jnp.asarray(self.kernel, dtype), groups)
        return dataclasses.replace(self, rule=Rule.of(REAL), kernel=real[None])

    def _planned(self, x: jax.Array, geometry: Geometry) -> tuple[jax.Array, jax.Array, plan.Plan]:
        """The rule's tensor and the kernel, in the types that suit ``x``, and the path."""
        inputs, outputs = x.shape[-1] // geometry.groups, self.features // geometry.groups
        mask_shape = None if self.mask is None else (1, *np.shape(self.mask))[-self.kernel.ndim :]
        problem = plan.Problem(
            x.shape[0], inputs, outputs, geometry, self.rule.algebra, self.n, x.dtype, mask_shape
        )
        kernel = jnp.asarray(self.kernel, x.dtype)
        # Left to JAX, an algebra's array keeps the type of its first use, under x64 or not.
        tensor = jnp.asarray(self.rule.tensor, jnp.promote_types(x.dtype, jnp.float32))
        # Here nothing is gained by a fast path, and the block kernel compiles soonest.
        is_plain = self.is_initializing or 0 in x.shape or jnp.iscomplexobj(x)
        method = self.method
        if method == "tuned" and is_plain:
            method = "auto"
        elif method == "tuned":
            method = contests.for_product(x, tensor, kernel, problem, self.precision)
        chosen = plan.choose(method, problem)  # Which also refuses a method that does not suit.
        is_timed_on_cpu = self.method == "tuned" and plan.default_device().platform == "cpu"
        if is_timed_on_cpu and chosen != plan.Plan():  # The program may be lowered for a GPU too.
            chosen = chosen._replace(cpu_only=True)
        return tensor, kernel, plan.Plan() if is_plain else chosen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PreparedDense:
    """A dense layer whose kernel is already expanded or factorised. It can be differentiated."""

    weights: product.Weights
    bias: jax.Array | None
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})
    precision: lax.PrecisionLike = dataclasses.field(metadata={"static": True})

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = merge_batch(jnp.asarray(inputs, self.dtype), inputs.ndim - 1)
        y = product.apply(x, self.weights, _NOTHING, Geometry(), self.precision)
        return Finish(self.bias)(split_batch(y, inputs, inputs.ndim - 1))
