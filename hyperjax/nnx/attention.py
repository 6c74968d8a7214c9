"""Multi-head attention whose projections are hypercomplex dense layers, for NNX."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

from hyperjax.functional import attention
from hyperjax.functional.components import require_rate
from hyperjax.layers import attention as linen
from hyperjax.layers.linear import require_dense
from hyperjax.nnx.linear import Dense, PHMDense, chosen

_OWNER = "HyperAttention"


class HyperAttention(nnx.Module):
    """`flax.nnx.MultiHeadAttention` with hypercomplex projections, and heads of whole elements.

    Attributes:
        in_features: Real channels of the queries' input.
        in_kv_features: Those of the keys' and the values' inputs; by default the same.
        deterministic: Whether to drop nothing. ``eval()`` and ``train()`` set it, and a call may
            override it.
        decode: Whether each call adds its tokens to the cache that `init_cache` makes, and attends
            causally to all that is in it. A call may override it.
        rngs: Draws the parameters. With dropout, the layer keeps a stream forked from it.

    As in `hyperjax.HyperAttention`: ``num_heads``, ``qkv_features``, ``out_features``, ``dense``,
    ``dropout_rate``, ``broadcast_dropout`` and ``attention_fn``.

    >>> from flax import nnx
    >>> layer = hj.nnx.HyperAttention(2, 16, in_kv_features=8, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(layer, jnp.ones((3, 5, 16)), jnp.ones((3, 7, 8))).shape
    (3, 5, 16)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        in_kv_features: int | None = None,
        dense: Callable[..., Dense] = PHMDense,
        dropout_rate: float = 0.0,
        broadcast_dropout: bool = True,
        deterministic: bool | None = False,
        decode: bool = False,
        attention_fn: Callable[..., jax.Array] = nn.dot_product_attention,
        rngs: nnx.Rngs,
    ) -> None:
        require_dense(_OWNER, dense, Dense)
        require_rate(_OWNER, dropout_rate)
        self.num_heads, self.in_features = num_heads, in_features
        self.qkv_features = in_features if qkv_features is None else qkv_features
        self.out_features = in_features if out_features is None else out_features
        self.in_kv_features = in_features if in_kv_features is None else in_kv_features
        self.dropout_rate, self.broadcast_dropout = dropout_rate, broadcast_dropout
        self.deterministic, self.decode, self.attention_fn = deterministic, decode, attention_fn

        self.query = dense(in_features, self.qkv_features, rngs=rngs)
        attention.require_heads(_OWNER, num_heads, self.qkv_features, self.query.as_linear().n)
        self.key = dense(self.in_kv_features, self.qkv_features, rngs=rngs)
        self.value = dense(self.in_kv_features, self.qkv_features, rngs=rngs)
        self.out = dense(self.qkv_features, self.out_features, rngs=rngs)
        self.rngs = nnx.data(rngs.dropout.fork() if dropout_rate > 0 else None)

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        deterministic: bool | None = None,
        decode: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> jax.Array:
        """As `hyperjax.HyperAttention` is called."""
        inputs = attention.sources(_OWNER, inputs_q, inputs_k, inputs_v)
        n, precision = self.query.as_linear().n, self.query.precision
        query, key, value = (
            attention.to_heads(layer(x), self.num_heads, n)
            for layer, x in zip((self.query, self.key, self.value), inputs, strict=True)
        )
        cache = self._extended_cache(query, key, value) if chosen(self, "decode", decode) else None
        dropout_rng = None
        if self.dropout_rate > 0 and not chosen(self, "deterministic", deterministic):
            source = chosen(self, "rngs", rngs)
            dropout_rng = source.dropout() if isinstance(source, nnx.Rngs) else source()
        heads = linen.attend(self, query, key, value, cache, mask, dropout_rng, precision)
        return self.out(attention.from_heads(heads, n))

    def init_cache(self, input_shape: tuple[int, ...], dtype: Dtype = jnp.float32) -> None:
        """Makes an empty cache, for whole sequences ``(*batch, length, in_features)``."""
        shape = (*input_shape[:-1], self.num_heads, self.qkv_features // self.num_heads)
        empty = attention.Cache.empty(shape, dtype)
        self.cached_key, self.cached_value, self.cache_index = map(nnx.Cache, empty)

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """For `flax.nnx.view`.

        Args:
            deterministic: Whether to drop nothing.
            decode: Whether to use the cache.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if decode is not None:
            self.decode = decode

    def _extended_cache(
        self, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> attention.Cache:
        attention.require_decodable(_OWNER, query, key)
        if not hasattr(self, "cached_key"):
            raise ValueError(f"{_OWNER}: call init_cache before decoding.")
        variables = self.cached_key, self.cached_value, self.cache_index
        old = attention.Cache(*(variable[...] for variable in variables))
        new = old.extended(_OWNER, key, value)
        for variable, array in zip(variables, new, strict=True):
            variable[...] = array
        return new
