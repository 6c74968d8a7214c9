"""Any model, with hypercomplex layers in the places of its real ones, under the same names.

An NNX model has its layers replaced. A linen model has them only while it runs, so its copy is of a
subclass in which the new layers answer the calls of the old.
"""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from hyperjax import walk
from hyperjax.layers import converted
from hyperjax.layers.spec import Shape
from hyperjax.models.replacements import Conversion, Replacement, flax_class
from hyperjax.walk import Path

_VECTORS = ("bias", "scale")  # Even where a scan or attention's heads give them more axes.


# What is replaced, and what stays.


def survey(model: walk.Walk, conversion: Conversion) -> dict[Path, Replacement | str]:
    """For all that holds a weight matrix, its replacement or the reason why it has none.

    A linen model is to be walked as its `unconverted` copy.
    """
    ties, found = _ties(model), {}
    for path, node in model.nodes.items():
        if flax_class(node.module):
            found[path] = _decided(model, path, conversion, ties.get(path))
        elif node.spec.linear and not node.spec.linear.is_real:
            found[path] = "it is hypercomplex already"
    return found | dict(_other_matrices(model, found))


def _decided(
    model: walk.Walk, path: Path, conversion: Conversion, tie: Path | None
) -> Replacement | str:
    node = model.nodes[path]
    real, is_linen = node.module, isinstance(node.module, nn.Module)
    if is_linen and not node.inputs:
        return "the model does not call it as a layer"
    if not is_linen and ("state", *path[1:], "mask") in model.variables:
        return "its mask is part of the run's state"
    found = conversion.replacement(real, node.inputs, node.wrapper)
    if isinstance(found, str):
        return found
    if tie is not None and not conversion.is_plain:
        return f"its weights are tied to those of {walk.name_in_model(tie) or 'the model'}"
    kernel = model.variables.get((*path, "kernel")) if is_linen else real.kernel
    bias = model.variables.get((*path, "bias")) if is_linen else real.bias
    if kernel is None:
        return "its kernel is not among the parameters"
    stack = stack_of(kernel.shape, found)
    if conversion.is_plain:
        return "convert=plain leaves it" if stack and not is_linen else found
    has_other_bias = bias is not None and bias.shape[: len(stack)] != stack
    if kernel.shape != (*stack, *found.kernel_shape) or has_other_bias:
        return f"its kernel is {kernel.shape}, and not {found.kernel_shape} or a stack along axis 0"
    if not jnp.issubdtype(kernel.dtype, jnp.floating):
        return f"its kernel is {kernel.dtype}"
    return found


def stack_of(kernel_shape: Shape, replacement: Replacement) -> Shape:
    """The leading axes that a scan or a vmap has given a real kernel."""
    return kernel_shape[: -len(replacement.kernel_shape)]


def _ties(model: walk.Walk) -> dict[Path, Path]:
    """For an NNX module that shares a variable with another, the path of that other."""
    nodes = {
        path: x.module for path, x in model.nodes.items() if not isinstance(x.module, nn.Module)
    }
    if not nodes:
        return {}
    from flax import nnx

    owners = collections.defaultdict(list)
    for path, module in nodes.items():
        held = jax.tree.leaves(vars(module), lambda x: isinstance(x, nnx.Variable | nnx.Module))
        for variable in {id(leaf) for leaf in held if isinstance(leaf, nnx.Variable)}:
            owners[variable].append(path)
    return {a: b for paths in owners.values() for a in paths for b in paths if a != b}


def _other_matrices(model: walk.Walk, known: dict[Path, Any]) -> Iterator[tuple[Path, str]]:
    rules = {node.shared_rule for node in model.nodes.values()}
    for path, array in _weights(model).items():
        node = model.nodes.get(path[:-1])
        is_vector = (
            getattr(array, "ndim", 0) < 2 or path[-1] in _VECTORS or (node and node.spec.is_norm)
        )
        if is_vector or path[:-1] in known or path in rules:
            continue
        if node and walk.is_flax(node.module, "Embed"):
            yield path[:-1], "it is an embedding, whose rows are looked up"
            continue
        reason = "the example's call does not reach it"
        if node:
            reason = f"{type(node.module).__name__} computes with it in code of its own"
        elif () in model.nodes:
            reason = "it belongs to no layer"
        yield path[:-1] if path[-1] == "kernel" else path, reason


def _weights(model: walk.Walk) -> walk.Flat:
    """The variables, without statistics, caches and the like."""
    if () not in model.nodes:
        return {path: x for path, x in model.variables.items() if path[0] == "params"}
    from flax import nnx

    others = nnx.Any(nnx.BatchStat, nnx.Cache, nnx.Intermediate, nnx.Perturbation, nnx.RngState)
    return walk.nnx_variables(model.nodes[()].module, nnx.Not(others))


# NNX.


def nnx_layer(real: Any, replacement: Replacement, rngs: Any) -> Any:
    """The replacement of ``real``, or a stack of them, with fresh weights."""
    from flax import nnx

    kind, *sizes, fields, _ = replacement
    if not (stack := stack_of(real.kernel.shape, replacement)):
        return kind(*sizes, rngs=rngs, **fields)

    def make(key: jax.Array) -> Any:
        return kind(*sizes, rngs=nnx.Rngs(key), **fields)

    for_each = functools.reduce(lambda function, _: nnx.vmap(function), stack, make)
    return for_each(jax.random.split(rngs.params(), stack))


def _replace_hosted(model: Any, conversion: Conversion, key: jax.Array) -> None:
    from flax import nnx

    rngs, found = nnx.Rngs(key), survey(walk.of_nnx(model), conversion)

    def replace(path: Path, real: Any) -> Any:
        new = found.get(path)
        is_chosen = conversion.paths is None or tuple(map(str, path)) in conversion.paths
        if isinstance(new, Replacement) and is_chosen and "mask" not in new.fields:
            return nnx_layer(real, new, rngs)
        return real

    walk.replace_modules(model, replace)


# Linen.


def linen_copy(model: nn.Module, conversion: Conversion) -> nn.Module:
    kind: Any = type(model)
    fields = {f.name: getattr(model, f.name) for f in dataclasses.fields(model) if f.init}
    return _subclass(kind, conversion)(**fields)


def unconverted(model: nn.Module, conversion: Conversion) -> nn.Module:
    """It has the real model's variables and values, and calls its layers as the copy does."""
    return linen_copy(model, dataclasses.replace(conversion, paths=frozenset()))


@dataclasses.dataclass(frozen=True)
class _Replacer:
    """Answers the calls within the model that lies at ``root``."""

    conversion: Conversion
    root: Path

    def __call__(self, call: walk.Call) -> Any:
        is_within = call.path[: len(self.root)] == self.root and call.method == "__call__"
        layer = self._layer(call) if is_within and isinstance(call.module, nn.Module) else None
        return (layer or call.proceed)(*call.args, **call.kwargs)

    def _layer(self, call: walk.Call) -> nn.Module | None:
        real, conversion = call.module, self.conversion
        if type(real) is nn.OptimizedLSTMCell and not conversion.is_plain:
            # It multiplies by its kernels itself. This cell has the same ones, in dense layers.
            names = {field.name for field in dataclasses.fields(nn.LSTMCell)} - {"parent", "name"}
            fields = {name: getattr(real, name) for name in names}
            return nn.LSTMCell(parent=walk.scope_of(real), **fields)
        is_chosen = conversion.paths is None or call.path[len(self.root) :] in conversion.paths
        if not (is_chosen and flax_class(real) and call.input_shape):
            return None
        new = conversion.replacement(real, call.input_shape, call.wrapper)
        if isinstance(new, str):
            return None
        inits = {"kernel": real.kernel_init, "bias": real.bias_init}
        if "contraction" in new.fields:
            layer = new.kind(new.features, parent=None, **new.fields).as_linear()
            inits = {name: converted.matrix_init(x, layer, name) for name, x in inits.items()}
        return new.kind(
            new.features,
            kernel_init=inits["kernel"],
            bias_init=inits["bias"],
            method=getattr(real, "method", "auto"),
            parent=walk.scope_of(real),
            **new.fields,
        )


@functools.lru_cache(maxsize=64)  # Equal copies share their compiled code.
def _subclass(kind: Any, conversion: Conversion) -> type[nn.Module]:
    def intercepted(name: str, starts_a_model: bool) -> Callable[..., Any]:
        method = getattr(kind, name)

        @nn.nowrap
        @functools.wraps(method)
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            root = () if starts_a_model or self.scope is None else self.path
            with walk.intercept(_Replacer(conversion, root)):
                return method(self, *args, **kwargs)

        return call

    @nn.nowrap
    def create_nnx(host: Any, key: jax.Array, shape: Shape) -> Any:
        own_key, new_key = jax.random.split(key)
        model = kind.create_nnx(host, own_key, shape)
        _replace_hosted(model, conversion, new_key)
        return model

    members: dict[str, Any] = {"create_nnx": create_nnx}
    if not hasattr(kind, "create_nnx"):
        # Its own methods are the way in where it is bound, or is part of a larger model.
        own = set(dir(kind)) - set(dir(nn.Module)) - kind.__dataclass_fields__.keys()
        members = {
            name: intercepted(name, starts_a_model=False)
            for name in own
            if inspect.isfunction(inspect.getattr_static(kind, name))
            and (name == "__call__" or not name.startswith("_"))
        }
        members |= {name: intercepted(name, True) for name in ("apply", "init_with_output")}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
