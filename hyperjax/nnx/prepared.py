"""Where NNX layers keep the weights that `hyperjax.prepare` makes ready to multiply by.

A module cannot gain a variable inside `flax.nnx.scan`. So one trace notes what each layer is given,
and the weights are then made from outside, for each layer of a stack.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import Partial

from hyperjax import walk
from hyperjax.backends import Weights
from hyperjax.nnx.linear import LinearLayer
from hyperjax.ops.geometry import Geometry


class Prepared(nnx.Param):
    """It is a parameter so that a scan over parameters slices it with them."""


class _Request(NamedTuple):
    """A layer's input, and the shapes of its arrays, as they are inside any transform."""

    x: jax.ShapeDtypeStruct
    geometry: Geometry
    shapes: list[tuple[int, ...]]


class _Listener:
    """Notes a layer's first input."""

    request: _Request | None = None

    def __call__(self, layer: LinearLayer, x: jax.Array, geometry: Geometry) -> None:
        if self.request is None:
            shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(nnx.state(layer))]
            self.request = _Request(jax.ShapeDtypeStruct(x.shape, x.dtype), geometry, shapes)


def prepare(
    model: nnx.Module, *examples: Any, method: Any = "__call__", **options: Any
) -> Callable[..., Any]:
    """`hyperjax.prepare`, for a copy of ``model`` in evaluation mode."""
    model = nnx.clone(model)
    model.eval()
    function = getattr(type(model), method) if isinstance(method, str) else method
    call = functools.partial(function, **options)

    @jax.jit
    def find(parts: Any, *examples: Any) -> list[Weights | None]:
        return gather(nnx.merge(*parts), lambda model: call(model, *examples))

    @jax.jit
    def apply(parts: Any, *inputs: Any, **arrays: Any) -> Any:
        return call(nnx.merge(*parts, copy=True), *inputs, **arrays)

    attach(model, find(nnx.split(model), *examples))
    return Partial(apply, jax.device_put(nnx.split(model)))


def gather(model: nnx.Module, run: Callable[[Any], Any]) -> list[Weights | None]:
    """For each layer, its weights if ``run(model)`` calls it. ``model`` stays as it is."""
    watched, listeners = nnx.clone(model), []
    for layer in _layers(watched).values():
        layer._listener = _Listener()
        listeners.append(layer._listener)
    jax.make_jaxpr(lambda parts: run(nnx.merge(*parts, copy=True)))(nnx.split(watched))
    found = []
    for (name, layer), listener in zip(_layers(model).items(), listeners, strict=True):
        weights = _prepare_layer(layer, listener.request) if listener.request else None
        if listener.request and weights is None:
            warnings.warn(
                f"prepare: {name} will build kernels in every call, because it is stacked along "
                "another axis than the first.",
                stacklevel=1,
            )
        found.append(weights)
    return found


def attach(model: nnx.Module, found: list[Weights | None]) -> None:
    for layer, weights in zip(_layers(model).values(), found, strict=True):
        if weights:
            layer.prepared_weights = Prepared(weights)


def _layers(model: nnx.Module) -> dict[str, Any]:
    """Not those whose kernels a WeightNorm or a SpectralNorm rewrites in each call."""
    wrappers = walk.norm_wrappers(model)
    return {
        walk.name_of(path): module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, LinearLayer) and not wrappers[id(module)]
    }


def _prepare_layer(layer: nnx.Module, request: _Request) -> Weights | None:
    """None where the layers of a stack do not lie along the first axes."""
    graph, state = nnx.split(layer)
    arrays, structure = jax.tree.flatten(state)
    pairs = list(zip(arrays, request.shapes, strict=True))
    stacks = [array.shape[: array.ndim - len(shape)] for array, shape in pairs]
    if any(x.shape != (*stack, *shape) for (x, shape), stack in zip(pairs, stacks, strict=True)):
        return None
    stack = max(stacks, key=len)
    if any(other not in ((), stack) for other in stacks):
        return None

    def make(arrays: list[jax.Array]) -> Weights:
        one: Any = nnx.merge(graph, jax.tree.unflatten(structure, arrays))
        return one.operands().prepare(jnp.zeros_like(request.x), request.geometry)

    for_each = functools.reduce(lambda function, _: jax.vmap(function), stack, make)
    return for_each([jnp.broadcast_to(array, (*stack, *shape)) for array, shape in pairs])
