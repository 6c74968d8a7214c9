"""Compacter's residual block."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype

from hyperjax.checks import require_feature_axis, require_integer, require_multiple
from hyperjax.layers.linear import PHMDense
from hyperjax.layers.rules import PHMRule


class PHMAdapter(nn.Module):
    """``x + up(gelu(down(x)))``, of two PHM layers: Compacter (Mahabadi and others, 2021).

    ``up`` starts at zero, so a new adapter changes nothing.

    Attributes:
        reduction: The input's width over the bottleneck's, which is rounded up to a multiple of
            ``n``.
        n: The number of components.
        rank: That of each component's kernel, or None for full kernels.
        shared_rule: A `PHMRule` for both layers. Compacter has one for all its adapters. By
            default, each layer has its own.
        dtype: The type in which the layers compute.
        param_dtype: The type of the parameters.

    >>> shapes = jax.eval_shape(hj.PHMAdapter().init, jax.random.key(0), jnp.ones(768))
    >>> {name: leaf.shape for name, leaf in shapes["params"]["down"].items()}
    {'bias': (24,), 'kernel_left': (4, 192, 1), 'kernel_right': (4, 1, 6), 'rule': (4, 4, 4)}
    """

    reduction: int = 32
    n: int = 4
    rank: int | None = 1
    _: dataclasses.KW_ONLY
    shared_rule: PHMRule | None = None
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        require_feature_axis("PHMAdapter", inputs)
        features = inputs.shape[-1]
        dense = functools.partial(
            PHMDense,
            n=self.n,
            rank=self.rank,
            shared_rule=self.shared_rule,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
        )
        down = dense(bottleneck(features, self.reduction, self.n), name="down")
        up = dense(features, kernel_init=nn.initializers.zeros, name="up")
        return inputs + up(nn.gelu(down(inputs)))


def bottleneck(features: int, reduction: int, n: int) -> int:
    require_integer("PHMAdapter", features=features, reduction=reduction, n=n)
    require_multiple("PHMAdapter", "features", features, n)
    return n * math.ceil(features / (reduction * n))
