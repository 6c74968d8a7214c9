"""Mixup and CutMix."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import betaincinv

from hyperjax.tasks.base import Recipe

_QUANTILES = 1024


def mixed(
    keys: jax.Array, inputs: jax.Array, targets: jax.Array, mask: jax.Array, recipe: Recipe
) -> tuple[jax.Array, jax.Array]:
    """Each example with a share of the next one, and its target ``(batch, classes)`` likewise."""
    if not (recipe.mixup or recipe.cutmix):
        return inputs, targets
    kept = jax.vmap(lambda key: _kept(key, inputs.shape[1:-1], recipe.mixup, recipe.cutmix))(keys)
    share = kept.reshape(len(kept), -1).mean(1, keepdims=True)
    inputs = kept[..., None] * inputs + (1 - kept[..., None]) * _partners(inputs, mask)
    return inputs, share * targets + (1 - share) * _partners(targets, mask)


def _kept(key: jax.Array, sides: tuple[int, ...], mixup: float, cutmix: float) -> jax.Array:
    """How much of an example stays at each position."""
    choice, draw, *corner = jax.random.uniform(key, (2 + len(sides),), jnp.float32)
    if not cutmix:
        return jnp.full(sides, _larger_share(mixup, draw))
    scale = (1 - _larger_share(cutmix, draw)) ** (1 / len(sides))
    is_inside = jnp.ones(sides, bool)
    for side, at, where in zip(sides, jnp.indices(sides, sparse=True), corner, strict=True):
        length = jnp.round(scale * side)
        start = jnp.floor(where * (side - length + 1))
        is_inside &= (start <= at) & (at < start + length)
    cut = 1 - is_inside.astype(jnp.float32)
    return jnp.where(choice < 0.5, _larger_share(mixup, draw), cut) if mixup else cut


def _partners(x: jax.Array, mask: jax.Array) -> jax.Array:
    """The next real example, so that padding, and with it the devices, make no difference."""
    has_next = jnp.roll(mask, -1).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(has_next, jnp.roll(x, -1, 0), x[:1])


def _larger_share(alpha: float, uniform: jax.Array) -> jax.Array:
    """max(λ, 1 − λ) for λ ~ Beta(α, α). A table spares a GPU the loop in `jax.random.beta`."""
    levels = 0.5 + (np.arange(_QUANTILES) + 0.5) / (2 * _QUANTILES)
    table = jnp.asarray(betaincinv(alpha, alpha, levels), jnp.float32)
    return table[jnp.int32(uniform * _QUANTILES)]
