"""Dropout of whole hypercomplex elements, for NNX."""

from collections.abc import Sequence

import jax
from flax import nnx

from hyperjax.checks import require_integer
from hyperjax.functional.components import dropped, require_droppable, require_rate
from hyperjax.nnx.linear import chosen


class HyperDropout(nnx.Dropout):
    """Zeroes all ``n`` components of an element together, and divides the rest by ``1 − rate``.

    Attributes:
        deterministic: Whether to drop nothing. ``eval()`` and ``train()`` set it, and a call may
            override it.
        rngs: The layer keeps a stream forked from it. Without one, pass ``rngs`` in each call.

    As in `hyperjax.HyperDropout`: ``rate``, ``n``, ``broadcast_dims`` and ``rng_collection``.

    >>> from flax import nnx
    >>> y = hj.nnx.HyperDropout(0.5, rngs=nnx.Rngs(0))(jnp.ones(4 * 6)).reshape(4, 6)
    >>> bool((y == y[0]).all())
    True
    """

    def __init__(
        self,
        rate: float,
        n: int = 4,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> None:
        require_rate("HyperDropout", rate)
        require_integer("HyperDropout", n=n)
        super().__init__(
            rate,
            broadcast_dims=tuple(broadcast_dims),
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )
        self.n = n

    def __call__(
        self,
        inputs: jax.Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        def next_key() -> jax.Array:
            source = chosen(self, "rngs", rngs)
            stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
            return stream() if isinstance(stream, nnx.RngStream) else stream

        options = self.rate, self.n, self.broadcast_dims
        require_droppable("HyperDropout", inputs, *options)
        if chosen(self, "deterministic", deterministic):
            return inputs
        return dropped(next_key, inputs, *options)
