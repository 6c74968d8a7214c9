"""Efficient-CapsNet's two layers: its front, and its routing by attention."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, PrecisionLike

from hyperjax import initializers
from hyperjax.capsules.kernel_and_bias import KernelAndBias
from hyperjax.docstrings import with_all_fields
from hyperjax.functional import capsules as functions
from hyperjax.functional import depthwise_front
from hyperjax.functional.real_norm import zero_masked
from hyperjax.layers.base import Layer
from hyperjax.layers.batch_norm import BatchNorm
from hyperjax.layers.real import RealConv


@with_all_fields(Layer)
class DepthwisePrimaryCapsules(nn.Module):
    """4 × (convolution → ReLU → batch norm) → a depthwise one over the whole map → `exp_squash`.

    Images become ``(batch, capsules, dim)``.

    Attributes:
        capsules: How many capsules to make.
        dim: The dimension of a capsule.
        features: The channels of the first convolution. The next two have twice as many.
        strides: Those of the four convolutions, which are unpadded, with windows of 5, 3, 3 and 3.
        grid: If given, the map is first averaged over ``grid × grid`` equal cells. The same
            parameters then serve images of any size.
        axis_name: The mapped axis that batch norm spans, under `jax.pmap` or `jax.vmap`.

    >>> layer, images = hj.capsules.DepthwisePrimaryCapsules(), jnp.ones((1, 28, 28, 1))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), images)[0].shape
    (1, 16, 8)
    """

    capsules: int = 16
    dim: int = 8
    _: dataclasses.KW_ONLY
    features: int = 32
    strides: tuple[int, ...] = (1, 1, 1, 2)
    grid: int | None = None
    axis_name: str | None = None
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    method: str = "auto"

    @nn.compact
    def __call__(
        self, images: jax.Array, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Examples where ``mask (batch,)`` is false stay out of batch norm's statistics."""
        stages = depthwise_front.stages(self)
        least = depthwise_front.least_side(stages)
        x = functions.checked_images("DepthwisePrimaryCapsules", images, least)
        x = zero_masked(x, mask if train else None)
        for index, (features, window, stride) in enumerate(stages):
            conv = RealConv(
                features,
                (window, window),
                strides=stride,
                padding="VALID",
                kernel_init=initializers.he(),
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                precision=self.precision,
                method=self.method,
                name=f"conv{index}",
            )
            norm = BatchNorm(
                features, self.axis_name, self.param_dtype, method=self.method, name=f"norm{index}"
            )
            x = norm(conv(x, relu=True), train, mask)
        shape = depthwise_front.kernel_shape(stages, images.shape[1:], self.grid)
        depthwise = KernelAndBias(shape, self.param_dtype, initializers.glorot(), name="depthwise")
        return depthwise_front.as_capsules(x, depthwise(), self.dim, self.grid is not None)


@with_all_fields(Layer)
class AttentionCapsules(nn.Module):
    """Every input capsule votes for every output capsule, and `attention_routing` sums the votes.

    ``(batch, inputs, input dim) → (batch, capsules, dim)``, so these layers stack. The parameters
    are ``transform (inputs, capsules, input dim, dim)`` and ``prior (inputs, capsules)``. The
    couplings ``(batch, inputs, capsules)`` are sown into the collection ``"intermediates"``.

    Attributes:
        capsules: How many capsules to make.
        dim: Their dimension.
        gain: At initialisation, how many times longer than an input capsule the sum of votes is,
            with equal couplings.

    >>> layer, x = hj.capsules.AttentionCapsules(10, 16), jnp.ones((2, 6, 8))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), x)[0].shape
    (2, 10, 16)
    """

    capsules: int
    dim: int = 16
    _: dataclasses.KW_ONLY
    gain: float = 1.0
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        functions.require_positive(self, "capsules", "dim")
        functions.require_gain("AttentionCapsules", self.gain)
        functions.require_capsules("AttentionCapsules", x)
        inputs, input_dim = x.shape[-2:]
        shape = (inputs, self.capsules, input_dim, self.dim)
        start = shape, inputs, self.gain, "outputs", self.param_dtype
        transform = self.param("transform", lambda key: functions.fresh_transform(key, *start))
        prior = self.param("prior", nn.initializers.zeros, shape[:2], self.param_dtype)
        capsules, couplings = functions.attention_capsules(
            x, transform, prior, dtype=self.dtype, precision=self.precision
        )
        self.sow("intermediates", "couplings", couplings)
        return capsules
