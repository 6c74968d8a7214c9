"""A plain convolutional network: the baseline for a capsule network's robustness."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from hyperjax import initializers
from hyperjax.functional.capsules import checked_images, require_positive
from hyperjax.layers.linear import RealConv
from hyperjax.layers.spec import numerics
from hyperjax.models.classifier import Classifier

_STAGES, _WINDOW, _DROPOUT = 3, 5, 0.5


class ConvNet(Classifier):
    """3 × (5×5 convolution → ReLU → 2×2 max pool) → dense → ReLU → dropout of half → logits.

    Attributes:
        width: The channels of the first convolution. Each later one doubles them.
        hidden: The features of the dense layer.

    As in `hyperjax.Classifier`: ``num_classes``, ``dtype``, ``param_dtype``, ``precision``,
    ``axis_name``, ``method`` and ``remat``.

    >>> model, images = hj.models.ConvNet(10), jnp.ones((2, 40, 40, 1))
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), images)[0].shape
    (2, 10)
    """

    _: dataclasses.KW_ONLY
    width: int = 32
    hidden: int = 1024

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        """Training needs the random stream ``"dropout"``."""
        require_positive(self, "width", "hidden")
        x = checked_images("ConvNet", images, 2**_STAGES)
        fields: dict[str, Any] = numerics(self) | {"kernel_init": initializers.he()}
        stage = nn.remat(_stage) if self.remat else _stage
        for index in range(_STAGES):
            name, window = f"conv{index}", (_WINDOW, _WINDOW)
            conv = RealConv(self.width << index, window, method=self.method, name=name, **fields)
            x = stage(conv, x)
        x = nn.relu(nn.Dense(self.hidden, name="dense", **fields)(lax.collapse(x, 1)))
        x = nn.Dropout(_DROPOUT, deterministic=not train)(x)
        fields["kernel_init"] = initializers.glorot()
        return nn.Dense(self.num_classes, name="head", **fields)(x)


def _stage(conv: RealConv, x: jax.Array) -> jax.Array:
    x = conv(x, relu=True)
    # By slices, because the gradient of `nn.max_pool` is slow on a CPU.
    x = jnp.maximum(x[:, :-1:2], x[:, 1::2])
    return jnp.maximum(x[:, :, :-1:2], x[:, :, 1::2])
