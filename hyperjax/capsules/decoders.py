"""Decoders: from class capsules ``(batch, classes, dim)`` and a chosen class back to an image."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, PrecisionLike

from hyperjax import initializers
from hyperjax.capsules import specs
from hyperjax.capsules.layers import KernelAndBias
from hyperjax.functional import capsules as functions
from hyperjax.layers.norms import BatchNorm
from hyperjax.layers.spec import LayerSpec, Shape, method_of, numerics


class _Decoder(nn.Module):
    """What the decoders share."""

    image_shape: tuple[int, ...]
    _: dataclasses.KW_ONLY
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None

    @nn.nowrap
    def _dense(self, features: int, name: str) -> nn.Module:
        return nn.Dense(features, kernel_init=initializers.lecun(), name=name, **numerics(self))


class DenseDecoder(_Decoder):
    """All capsules, all but the chosen one zeroed → 512 → 1,024 → pixels in (0, 1).

    Attributes:
        image_shape: The shape of one image, such as ``(height, width, channels)``.

    As in `hyperjax.QuaternionDense`: ``dtype``, ``param_dtype`` and ``precision``.

    >>> decoder = hj.capsules.DenseDecoder((28, 28, 1))
    >>> capsules, labels = jnp.ones((2, 10, 16)), jnp.array([3, 5])
    >>> decoder.init_with_output(jax.random.key(0), capsules, labels)[0].shape
    (2, 28, 28, 1)
    """

    @nn.compact
    def __call__(self, capsules: jax.Array, labels: jax.Array) -> jax.Array:
        widths = functions.dense_widths(self.image_shape)
        layers = [self._dense(width, f"dense{index}") for index, width in enumerate(widths)]
        return functions.decode_densely(capsules, labels, layers, self.image_shape)


class ClassIndependentDecoder(_Decoder):
    """QCN+'s: the chosen capsule alone → dense → batch norm → 7 transposed convolutions → ReLU.

    Attributes:
        image_shape: ``(height, width, channels)``.
        axis_name: The mapped axis that batch norm spans, under `jax.pmap` or `jax.vmap`.
        method: "auto"; "tuned", which times the backends on the device; "block" (the definition);
            or "matmul", which composes the convolutions. The parameters are the same for all.

    As in `hyperjax.QuaternionDense`: ``dtype``, ``param_dtype`` and ``precision``.

    >>> decoder = hj.capsules.ClassIndependentDecoder((23, 24, 3))
    >>> capsules, labels = jnp.ones((2, 10, 16)), jnp.array([3, 5])
    >>> jax.eval_shape(decoder.init_with_output, jax.random.key(0), capsules, labels)[0].shape
    (2, 23, 24, 3)
    """

    _: dataclasses.KW_ONLY
    axis_name: str | None = None
    method: str = "auto"

    @nn.compact
    def __call__(
        self,
        capsules: jax.Array,
        labels: jax.Array,
        train: bool = False,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Examples where ``mask (batch,)`` is false stay out of batch norm's statistics."""
        features = math.prod(functions.seed_shape(self.image_shape))
        shapes = functions.growing_kernels(self.image_shape)
        dense = self._dense(features, "dense")
        norm = BatchNorm(features, self.axis_name, self.param_dtype, name="norm")
        return functions.decode_chosen(
            capsules,
            labels,
            lambda x: norm(dense(x), train, mask),
            lambda name: KernelAndBias(shapes[name], self.param_dtype, name=name)(),
            self.image_shape,
            method_of(self, self.is_initializing()),
            self.precision,
        )

    @nn.nowrap
    def layer_spec(self, inputs: Shape, outputs: Shape) -> LayerSpec:
        return specs.decoder_spec(self, outputs)
