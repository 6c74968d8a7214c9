"""Where layers keep the weights that `hyperjax.prepare` makes ready to multiply by.

They have a variable collection of their own. But `flax.linen.scan` and `vmap` let through only the
collections that their caller named, so under those the weights travel among the parameters.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.functional.operands import Operands
from hyperjax.ops.geometry import Geometry

PREPARED = "prepared"
_COLLECTIONS = (PREPARED, "params")
_NAME = "prepared_weights"

# The paths of the layers that ran, while `gather` does. Mutability alone is no sign of that: under
# `mutable=True` the weights would slip into the user's state, and stand in for the parameters.
_visited: contextvars.ContextVar[set[tuple[str, ...]]] = contextvars.ContextVar("visited")


def gather(apply: Callable[..., Any]) -> tuple[dict[tuple[str, ...], Any], list[str]]:
    """The weights that ``apply(mutable=...)`` prepares, and the layers that could keep none."""
    visited: set[tuple[str, ...]] = set()
    token = _visited.set(visited)
    try:
        _, state = apply(mutable=list(_COLLECTIONS))
    finally:
        _visited.reset(token)
    weights = {path: value for path, value in flatten_dict(state).items() if path[-1] == _NAME}
    missed = visited - {path[1:-1] for path in weights}
    return weights, sorted(map("/".join, missed))


def merge(variables: Mapping[str, Any], weights: Mapping[tuple[str, ...], Any]) -> Any:
    """``variables``, with the weights that `gather` found."""
    return unflatten_dict(flatten_dict(dict(variables), keep_empty_nodes=True) | weights)


def weights_of(
    layer: nn.Module, operands: Operands, x: jax.Array, geometry: Geometry, scale: jax.Array | None
) -> Any:
    """The `hyperjax.functional.operands.Store` of ``layer``."""
    weights = find_or_keep(layer, lambda: operands.prepare(x, geometry))
    # The scale is no part of what is prepared, since it may differ from call to call.
    return weights and dataclasses.replace(weights, scale=scale)


def find_or_keep(layer: nn.Module, make: Callable[[], Any]) -> Any:
    """What ``layer`` has prepared, or None. While `gather` runs, that is ``make()``."""
    for collection in _COLLECTIONS:
        if layer.has_variable(collection, _NAME):
            return layer.get_variable(collection, _NAME)
    visited = _visited.get(None)
    if visited is None or layer.scope is None or layer.is_initializing():
        return None
    visited.add(layer.path)
    # A wrapper such as `flax.linen.SpectralNorm` would take the weights for parameters to change.
    if any("map_variables(" in part for part in layer.scope.debug_path):
        return None
    for collection in _COLLECTIONS:
        if layer.is_mutable_collection(collection):
            weights = make()
            layer.put_variable(collection, _NAME, weights)
            return weights
    return None
