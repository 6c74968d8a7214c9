"""Dropout of whole hypercomplex elements."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from hyperjax.functional.components import dropped, require_droppable


class _Keys(nn.Module):
    def __call__(self, collection: str) -> jax.Array:
        return self.make_rng(collection)


class HyperDropout(nn.Module):
    """Zeroes all ``n`` components of an element together, and divides the rest by ``1 − rate``.

    Dropping single components would turn the elements that remain.

    Attributes:
        rate: The chance that an element is dropped.
        n: The number of components.
        broadcast_dims: The axes along which all positions share their fate.
        deterministic: Whether to drop nothing, as in evaluation. Give it here or in the call.
        rng_collection: The random stream to draw from.

    >>> layer = hj.HyperDropout(0.5, n=4, deterministic=False)
    >>> y = layer.apply({}, jnp.ones(4 * 6), rngs={"dropout": jax.random.key(0)}).reshape(4, 6)
    >>> bool((y == y[0]).all())
    True
    """

    rate: float
    n: int = 4
    _: dataclasses.KW_ONLY
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        def next_key() -> jax.Array:
            # Keys depend on the path. This one gives the masks of a `flax.linen.Dropout` within.
            return _Keys(name="Dropout_0")(self.rng_collection) if rng is None else rng

        options = self.rate, self.n, self.broadcast_dims
        require_droppable("HyperDropout", inputs, *options)
        if nn.merge_param("deterministic", self.deterministic, deterministic):
            return jnp.asarray(inputs)
        return dropped(next_key, inputs, *options)
