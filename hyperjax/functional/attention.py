"""Multi-head attention that keeps each hypercomplex element within one head, and its KV cache."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from hyperjax.checks import broadcasts_to, require_integer, require_multiple
from hyperjax.functional.components import join_components, split_components


def require_heads(owner: str, num_heads: int, qkv_features: int, n: int) -> None:
    require_integer(owner, num_heads=num_heads, qkv_features=qkv_features)
    what = f"features, for {num_heads} heads of elements with {n} components,"
    require_multiple(owner, what, qkv_features, num_heads * n)


def sources(owner: str, for_query: Any, for_key: Any, for_value: Any) -> tuple[Any, Any, Any]:
    """The three inputs, where each that is None is the one before it."""
    if for_key is None and for_value is not None:
        raise ValueError(f"{owner}: inputs_v needs inputs_k. To use one array for both, pass that.")
    for_key = for_query if for_key is None else for_key
    for_value = for_key if for_value is None else for_value
    query, key, value = shapes = [jnp.shape(x) for x in (for_query, for_key, for_value)]
    if min(map(len, shapes)) < 2 or query[:-2] != key[:-2] or key[:-1] != value[:-1]:
        raise ValueError(
            f"{owner}: the inputs must be (*batch, length, features), of one batch, with as many "
            f"keys as values; got shapes {query}, {key} and {value}."
        )
    return for_query, for_key, for_value


def to_heads(x: jax.Array, num_heads: int, n: int) -> jax.Array:
    """``(..., features) → (..., heads, features / heads)``, as `split` would cut them."""
    parts = split_components(x, n, "attention")
    by_head = parts.reshape(*parts.shape[:-1], num_heads, parts.shape[-1] // num_heads)
    return join_components(by_head.swapaxes(-3, -2))


def from_heads(x: jax.Array, n: int) -> jax.Array:
    """Undoes `to_heads`."""
    return lax.collapse(split_components(x, n, "attention").swapaxes(-3, -2), x.ndim - 2)


class Cache(NamedTuple):
    """Keys and values ``(*batch, length, heads, depth)``, of which so many are ``filled``."""

    key: jax.Array
    value: jax.Array
    filled: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Cache":
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), jnp.int32))

    def extended(self, owner: str, key: jax.Array, value: jax.Array) -> "Cache":
        """With the keys and values of the next tokens."""
        *batch, length, _, _ = self.key.shape
        if list(key.shape[:-3]) != batch:
            raise ValueError(
                f"{owner}: the cache is for a batch of shape {tuple(batch)}; got {key.shape[:-3]}."
            )
        filled = self.filled + key.shape[-3]
        least = key.shape[-3] if isinstance(filled, jax.core.Tracer) else int(filled)
        if least > length:
            raise ValueError(f"{owner}: the cache holds {length} tokens, and {least} do not fit.")
        # Under jit nothing can be raised, and JAX would overwrite the last tokens in silence.
        value = jnp.where(filled > length, jnp.nan, value)

        def written(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.filled, -3)

        return Cache(written(self.key, key), written(self.value, value), filled)

    def mask(self, queries: int, given: jax.Array | None) -> jax.Array:
        """Lets each of the newest tokens see itself and those before it, where ``given`` does."""
        places = self.filled - queries + jnp.arange(queries)
        causal = jnp.arange(self.key.shape[-3]) <= places[:, None]
        causal = jnp.broadcast_to(causal, (*self.key.shape[:-3], 1, *causal.shape))
        return causal if given is None else jnp.logical_and(causal, given)


def require_decodable(owner: str, query: jax.Array, key: jax.Array) -> None:
    if query.shape != key.shape:
        raise ValueError(
            f"{owner}: decoding takes a key for each query; got {key.shape[-3]} for "
            f"{query.shape[-3]}. Cross-attention needs decode=False."
        )


def require_mask(owner: str, mask: Any, query: jax.Array, key: jax.Array) -> None:
    if mask is None:
        return
    *batch, queries, heads, _ = query.shape
    shape, given = (*batch, heads, queries, key.shape[-3]), jnp.shape(mask)
    if not broadcasts_to(given, shape):
        raise ValueError(
            f"{owner}: mask must broadcast to (*batch, heads, queries, keys) = {shape}; "
            f"got {given}."
        )


def options_for(
    owner: str, function: Callable[..., jax.Array], options: dict[str, Any]
) -> dict[str, Any]:
    """Those that ``function`` takes. Flax would also leave out a mask or dropout that is in use."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return options
    for name, what in {"mask": "mask", "dropout_rng": "dropout"}.items():
        if options[name] is not None and name not in parameters:
            raise ValueError(f"{owner}: attention_fn takes no {name}, so the {what} would be lost.")
    return {name: value for name, value in options.items() if name in parameters}


def adapted_from_jax(
    owner: str, function: Callable[..., jax.Array], is_decoding: bool
) -> Callable[..., jax.Array]:
    """`jax.nn.dot_product_attention` or a partial of it, for any batch axes and mixed types."""
    if is_decoding:
        # It counts a query's position from the start of the call, and not of the cache.
        if getattr(function, "keywords", {}).get("local_window_size") is not None:
            raise ValueError(f"{owner}: to decode, give local_window_size as a mask instead.")
        function = functools.partial(function, is_causal=False)  # The cache's mask is causal.

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, precision: Any
    ) -> jax.Array:
        batch, dtype = query.shape[:-3], jnp.result_type(query, key, value)

        def with_one_batch_axis(x: jax.Array) -> jax.Array:
            x = jnp.broadcast_to(x, (*batch, *(1, 1, 1, *x.shape)[-3:]))
            return x.reshape(math.prod(batch), *x.shape[-3:])

        inputs = [with_one_batch_axis(x.astype(dtype)) for x in (query, key, value)]
        masks = {} if mask is None else {"mask": with_one_batch_axis(mask)}
        with _by_default(precision):
            return function(*inputs, **masks).reshape(query.shape)

    return attend


def _by_default(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, lax.DotAlgorithmPreset):
        return jax.default_matmul_precision(precision.name)
    pair = precision if isinstance(precision, tuple) else (precision,)
    highest = max(map(lax.Precision, pair), key=lambda each: each.value)
    return jax.default_matmul_precision(highest.name.lower())
