"""A U-Net with any of our convolutions: an output for each pixel."""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from hyperjax.checks import require_integer
from hyperjax.functional.components import concatenate, lift_image
from hyperjax.functional.norms import zero_masked
from hyperjax.layers.linear import RealConv
from hyperjax.layers.spec import numerics
from hyperjax.models.classifier import Classifier
from hyperjax.models.conv_norm import ModuleFactory, conv_norm_of, require_images_or_series
from hyperjax.ops.sharding import whole_after

# Small, so that a denoiser soon learns to pass its input on. At zero, masks are slow to start.
_HEAD_INIT = nn.initializers.variance_scaling(0.1, "fan_in", "normal")


class _Stage(nn.Module):
    """Two 3×3 layers."""

    features: int
    stride: int
    layer: ModuleFactory

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, mask: jax.Array | None) -> jax.Array:
        x = self.layer(self.features, 3, self.stride, name="layer0")(x, train, mask)
        return self.layer(self.features, 3, 1, name="layer1")(x, train, mask)


class UNet(Classifier):
    """Images ``(batch, height, width, channels)`` to ``(batch, height, width, num_classes)``.

    Strided convolutions halve the size, rounding up. On the way back, pixels are repeated and cut
    to the size that they had, so any size works. The head is real, and also sees the input. Given
    series ``(batch, steps, channels)``, it has 1-D kernels.

    Attributes:
        width: The real channels at full size. Each halving doubles them.
        depth: How many times the size is halved.
        conv: The convolution's class.
        n: The components of ``conv``, to which the image's channels are lifted.
        skips: Whether there are skip connections. Without them, it is an autoencoder.

    As in `hyperjax.Classifier`: ``num_classes``, ``dtype``, ``param_dtype``, ``precision``,
    ``axis_name``, ``method`` and ``remat``.

    >>> model = hj.models.UNet(2, width=8, conv=hj.QuaternionConv, n=4)
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.ones((1, 21, 30, 3)))[0].shape
    (1, 21, 30, 2)
    """

    masks_padding: ClassVar[bool] = True

    _: dataclasses.KW_ONLY
    width: int = 32
    depth: int = 3
    conv: ModuleFactory = RealConv
    n: int = 1
    skips: bool = True

    @nn.compact
    def __call__(
        self, images: jax.Array, train: bool = False, *, mask: jax.Array | None = None
    ) -> jax.Array:
        """Examples where ``mask (batch,)`` is false stay out of batch norm's statistics."""
        require_images_or_series("UNet", images)
        require_integer("UNet", width=self.width, depth=self.depth)
        layer = conv_norm_of(self, self.conv)
        stage = nn.remat(_Stage, static_argnums=(2,)) if self.remat else _Stage
        images = zero_masked(whole_after(images, 1), mask if train else None)

        x, levels = lift_image(images, self.n), []
        for level in range(self.depth + 1):
            x = stage(self.width << level, 2 if level else 1, layer, name=f"down{level}")(
                x, train, mask
            )
            levels.append(x)
        for level in reversed(range(self.depth)):
            x = layer(self.width << level, 1, 1, name=f"narrow{level}")(x, train, mask)
            x = _doubled(x, levels[level].shape[1:-1])
            if self.skips:
                x = concatenate([levels[level], x], self.n)
            x = stage(self.width << level, 1, layer, name=f"up{level}")(x, train, mask)

        if self.skips:
            x = jnp.concatenate([x, images.astype(x.dtype)], -1)
        head = nn.Dense(self.num_classes, kernel_init=_HEAD_INIT, name="head", **numerics(self))
        return head(x)


def _doubled(x: jax.Array, sides: tuple[int, ...]) -> jax.Array:
    for axis, side in enumerate(sides, 1):
        x = jax.lax.collapse(jnp.stack([x, x], axis + 1), axis, axis + 2)
        x = jax.lax.slice_in_dim(x, 0, side, axis=axis)
    return x
