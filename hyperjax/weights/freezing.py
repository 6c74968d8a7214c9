"""Parameters that training leaves alone, and the batch statistics that go with them."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.weights.patterns import Place, matches


def trainable(params: Any, freeze: Sequence[str]) -> Any:
    if not freeze:
        return params
    return unflatten_dict({p: x for p, x in flatten_dict(params).items() if not matches(p, freeze)})


def overlaid(tree: Any, part: Any) -> Any:
    """``tree``, with the arrays of ``part`` in place of its own."""
    return unflatten_dict(flatten_dict(tree, keep_empty_nodes=True) | flatten_dict(part))


def frozen_statistics(variables: Any, freeze: Sequence[str]) -> dict[Place, Any]:
    """Those of a module that matches, or whose parameters all do."""
    params = list(flatten_dict(variables["params"]))

    def is_frozen(place: Place) -> bool:
        beside = [matches(other, freeze) for other in params if other[:-1] == place[:-1]]
        return all(beside) if beside else matches(place, freeze)

    statistics = flatten_dict(variables.get("batch_stats", {})) if freeze else {}
    return {place: value for place, value in statistics.items() if is_frozen(place)}


def using_statistics(frozen: dict[Place, Any]) -> contextlib.AbstractContextManager[None]:
    """Has the norms that own these use them, so that they train on what evaluation will see."""
    norms = {place[:-1] for place in frozen}

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name == "has_frozen_statistics":  # The host of an NNX model asks.
            return args[0] in norms
        if context.method_name != "__call__" or module.scope is None or module.path not in norms:
            return call(*args, **kwargs)
        signature = inspect.signature(module.__call__)
        given = signature.bind(*args, **kwargs)
        if "use_running_average" in signature.parameters:
            object.__setattr__(module, "use_running_average", None)  # Flax takes it only once.
            given.arguments["use_running_average"] = True
        elif "train" in signature.parameters and module.path:
            given.arguments["train"] = False
        return call(*given.args, **given.kwargs)

    return nn.intercept_methods(intercept) if norms else contextlib.nullcontext()
