"""Parameters that training leaves alone, and the batch statistics that go with them."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax import walk
from hyperjax.weights.patterns import ParamPath, matches


def trainable(params: Any, freeze: Sequence[str]) -> Any:
    if not freeze:
        return params
    return unflatten_dict({p: x for p, x in flatten_dict(params).items() if not matches(p, freeze)})


def overlaid(tree: Any, part: Any) -> Any:
    """``tree``, with the arrays of ``part`` in place of its own."""
    return unflatten_dict(flatten_dict(tree, keep_empty_nodes=True) | flatten_dict(part))


def frozen_statistics(variables: Any, freeze: Sequence[str]) -> dict[ParamPath, Any]:
    """Those of a module that matches, or whose parameters all do."""
    params = list(flatten_dict(variables["params"]))

    def is_frozen(path: ParamPath) -> bool:
        beside = [matches(other, freeze) for other in params if other[:-1] == path[:-1]]
        return all(beside) if beside else matches(path, freeze)

    statistics = flatten_dict(variables.get("batch_stats", {})) if freeze else {}
    return {path: value for path, value in statistics.items() if is_frozen(path)}


def using_statistics(frozen: dict[ParamPath, Any]) -> contextlib.AbstractContextManager[None]:
    """Has the norms that own these use them, so that they train on what evaluation will see."""
    norms = {path[:-1] for path in frozen}
    return walk.intercept(_in_evaluation, norms.__contains__) if norms else contextlib.nullcontext()


def _in_evaluation(call: walk.Call) -> Any:
    """Flax's norms take ``use_running_average`` as a field or in the call. Ours take ``train``."""
    norm, proceed = call.module, call.proceed
    if call.method != "__call__":
        return proceed(*call.args, **call.kwargs)
    field = getattr(norm, "use_running_average", None)
    if field is not None and not field:
        if isinstance(norm, nn.Module):
            norm = norm.clone(parent=walk.scope_of(norm), use_running_average=True)
            return norm(*call.args, **call.kwargs)
        norm.use_running_average = True
    given = inspect.signature(proceed).bind(*call.args, **call.kwargs)
    if "use_running_average" in given.signature.parameters:
        if field is None or given.arguments.get("use_running_average") is not None:
            given.arguments["use_running_average"] = True
    elif "train" in given.signature.parameters and call.path:
        given.arguments["train"] = False
    return proceed(*given.args, **given.kwargs)
