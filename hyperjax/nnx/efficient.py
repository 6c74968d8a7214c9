"""Efficient-CapsNet's two layers, for NNX."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from hyperjax import initializers
from hyperjax.capsules import efficient as linen
from hyperjax.docstrings import with_all_fields
from hyperjax.functional import capsules as functions
from hyperjax.functional import depthwise_front
from hyperjax.functional.operands import require_features
from hyperjax.functional.real_norm import zero_masked
from hyperjax.nnx.base import Layer, with_fields
from hyperjax.nnx.capsules import CapsuleLayer, image_sizes
from hyperjax.nnx.real import BatchNorm, KernelAndBias, RealConv


@with_all_fields(linen.DepthwisePrimaryCapsules, Layer)
@with_fields
class DepthwisePrimaryCapsules(CapsuleLayer):
    """4 × (convolution → ReLU → batch norm) → a depthwise one over the whole map → ``exp_squash``.

    Images become ``(batch, capsules, dim)``. Its batch norms follow ``train()`` and ``eval()``.

    Attributes:
        image_shape: ``(height, width, channels)``. With a ``grid``, any height and width may come.

    >>> from flax import nnx
    >>> create = lambda: hj.nnx.DepthwisePrimaryCapsules((28, 28, 1), rngs=nnx.Rngs(0))
    >>> jax.eval_shape(lambda: create()(jnp.ones((1, 28, 28, 1)))).shape
    (1, 16, 8)
    """

    image_shape: tuple[int, ...]
    capsules: int = 16
    dim: int = 8
    _: dataclasses.KW_ONLY
    features: int = 32
    strides: tuple[int, ...] = (1, 1, 1, 2)
    grid: int | None = None
    axis_name: str | None = None
    method: str = "auto"

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        owner, stages = type(self).__name__, depthwise_front.stages(self)
        self.image_shape = image_sizes(owner, self.image_shape)
        functions.require_images(owner, (1, *self.image_shape), depthwise_front.least_side(stages))
        inputs = self.image_shape[-1]
        for index, (features, window, stride) in enumerate(stages):
            conv = RealConv(
                inputs,
                features,
                (window, window),
                strides=stride,
                padding="VALID",
                kernel_init=initializers.he(),
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                precision=self.precision,
                method=self.method,
                rngs=rngs,
            )
            norm = BatchNorm(features, self.axis_name, self.param_dtype, rngs)
            setattr(self, f"conv{index}", conv)
            setattr(self, f"norm{index}", norm)
            inputs = features
        shape = depthwise_front.kernel_shape(stages, self.image_shape, self.grid)
        self.depthwise = KernelAndBias(shape, self.param_dtype, rngs, initializers.glorot())

    def __call__(self, images: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Examples where ``mask (batch,)`` is false stay out of batch norm's statistics."""
        owner, stages = type(self).__name__, depthwise_front.stages(self)
        x = functions.checked_images(owner, images, depthwise_front.least_side(stages))
        require_features(owner, x, self.image_shape[-1])
        if self.grid is None and x.shape[1:] != self.image_shape:
            raise ValueError(
                f"{owner} takes images of {self.image_shape}; got {x.shape}. "
                "With a grid, it takes any size."
            )
        norms = [getattr(self, f"norm{index}") for index in range(len(stages))]
        x = zero_masked(x, None if norms[0].use_running_average else mask)
        for index, norm in enumerate(norms):
            x = norm(getattr(self, f"conv{index}")(x, relu=True), mask=mask)
        return depthwise_front.as_capsules(x, self.depthwise(), self.dim, self.grid is not None)


@with_all_fields(linen.AttentionCapsules, Layer)
@with_fields
class AttentionCapsules(CapsuleLayer):
    """Every input capsule votes for every output capsule, and attention routing sums the votes.

    ``(batch, in_capsules, in_dim) → (batch, capsules, dim)``, so these layers stack.

    Attributes:
        in_capsules: How many capsules come in.
        in_dim: Their dimension.

    >>> from flax import nnx
    >>> layer = hj.nnx.AttentionCapsules(6, 8, 10, 16, rngs=nnx.Rngs(0))
    >>> [y.shape for y in jax.eval_shape(layer.route, jnp.ones((2, 6, 8)))]
    [(2, 10, 16), (2, 6, 10)]
    """

    in_capsules: int
    in_dim: int
    capsules: int
    dim: int = 16
    _: dataclasses.KW_ONLY
    gain: float = 1.0

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        functions.require_positive(self, "in_capsules", "in_dim", "capsules", "dim")
        functions.require_gain(type(self).__name__, self.gain)
        shape = (self.in_capsules, self.capsules, self.in_dim, self.dim)
        start = shape, self.in_capsules, self.gain, "outputs", self.param_dtype
        self.transform = nnx.Param(functions.fresh_transform(rngs.params(), *start))
        self.prior = nnx.Param(jnp.zeros(shape[:2], self.param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.route(x)[0]

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The capsules, and the couplings ``(batch, inputs, capsules)``."""
        if x.shape[-2:] != (sizes := (self.in_capsules, self.in_dim)):
            raise ValueError(
                f"{type(self).__name__} takes capsules whose shape ends in {sizes}; got {x.shape}."
            )
        return functions.attention_capsules(
            x, self.transform[...], self.prior[...], dtype=self.dtype, precision=self.precision
        )
