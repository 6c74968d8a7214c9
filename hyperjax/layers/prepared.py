"""Where linen layers keep the weights that `hyperjax.prepare` makes ready to multiply by.

They have a variable collection of their own. But `flax.linen.scan` and `vmap` let through only the
collections that their caller named, so under those the weights travel among the parameters.
"""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.layers.spec import block_only

Weights = dict[tuple[str, ...], Any]  # By their paths among the variables.
_COLLECTIONS = ["prepared", "params"]
_NAME = "prepared_weights"

# The paths of the layers that ran, while `gather` does. Mutability alone is no sign of that: under
# `mutable=True` the weights would slip into the user's state, and stand in for the parameters.
_visited: contextvars.ContextVar[set[tuple[str, ...]]] = contextvars.ContextVar("visited")


def find_or_keep(layer: nn.Module, make: Callable[[], Any]) -> Any:
    """What ``layer`` has prepared, or None. While `gather` runs, that is ``make()``."""
    for collection in _COLLECTIONS:
        if layer.has_variable(collection, _NAME):
            weights: Any = layer.get_variable(collection, _NAME)
            return None if any(map(_is_decoy, jax.tree.leaves(weights))) else weights
    visited = _visited.get(None)
    if visited is None or layer.scope is None or layer.is_initializing():
        return None
    visited.add(layer.path)
    for collection in _COLLECTIONS:
        if layer.is_mutable_collection(collection):
            weights = make()
            layer.put_variable(collection, _NAME, weights)
            return weights
    return None


def gather(apply: Callable[..., Any], variables: Any) -> tuple[Weights, list[str]]:
    """The weights that ``apply(variables)`` prepares, and the layers that could keep none."""
    visited: set[tuple[str, ...]] = set()
    token = _visited.set(visited)
    try:
        _, state = apply(variables, mutable=_COLLECTIONS)
    finally:
        _visited.reset(token)
    weights = {path: value for path, value in flatten_dict(state).items() if path[-1] == _NAME}
    weights = _left_alone(apply, variables, weights)
    missed = visited - {path[1:-1] for path in weights}
    return weights, sorted(map("/".join, missed))


def merge(variables: Mapping[str, Any], weights: Weights) -> Any:
    return unflatten_dict(flatten_dict(dict(variables), keep_empty_nodes=True) | weights)


def _left_alone(apply: Callable[..., Any], variables: Any, weights: Weights) -> Weights:
    """Those that no wrapper, such as `flax.linen.SpectralNorm`, takes for parameters to change.

    A trace with random keys in their place tells, since JAX refuses all arithmetic on those.
    """

    def trial() -> Any:
        decoys = jax.tree.map(lambda x: jax.random.split(jax.random.key(0), x.shape), weights)
        with block_only(True):  # It is the soonest to trace.
            return apply(merge(variables, decoys), mutable=_COLLECTIONS)

    try:
        if weights:
            jax.eval_shape(trial)
    except Exception:  # It is the wrapper's code, and may raise anything.
        items = list(weights.items())
        if len(items) == 1:
            return {}
        halves = dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
        return _left_alone(apply, variables, halves[0]) | _left_alone(apply, variables, halves[1])
    return weights


def _is_decoy(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
