"""The one walk over a model's layers, for linen and NNX.

`of_linen` and `of_nnx` list a model's modules, each with its `LayerSpec`. A linen model has its
modules only while it runs, so it is traced under `intercept`, which also lets freezing and
converted copies step in. An NNX model holds its modules, and `replace_modules` changes them.

Nothing here loads NNX until it meets an NNX model.
"""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from hyperjax.layers.rules import unboxed
from hyperjax.layers.spec import REAL_FAMILY, LayerSpec, Linear, Shape

Path = tuple[Any, ...]  # Names and, in NNX, indices.
Flat = dict[Path, Any]


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def name_in_model(path: Path) -> str:
    """Without the collection that a linen parameter's path begins with."""
    return name_of(path[1:] if path[:1] == ("params",) else path)


# Describing one module.


def describe(module: Any, inputs: Shape = (), outputs: Shape = ()) -> LayerSpec:
    """What ``module`` says of itself, or else what is known of Flax's class.

    The shapes are those of a call's first argument and of its result, or () without a call.
    """
    if hasattr(type(module), "layer_spec"):
        return module.layer_spec(inputs, outputs)
    name = type(module).__name__
    if is_flax(module, "Dense", "Linear", "Conv", "ConvTranspose"):
        if isinstance(module, nn.Module):
            sizes = module.features, inputs[-1] if inputs else None
        else:
            sizes = module.out_features, module.in_features
        return Linear.of(module, name, *sizes, REAL_FAMILY).spec(inputs, outputs)
    if is_flax(module, "BatchNorm"):
        return LayerSpec("batch norm", outputs, is_norm=True)
    return LayerSpec(name, outputs, is_norm=is_flax(module, "LayerNorm", "GroupNorm", "RMSNorm"))


def is_flax(module: Any, *names: str) -> bool:
    library = nn if isinstance(module, nn.Module) else sys.modules.get("flax.nnx")
    return any(isinstance(module, getattr(library, name, ())) for name in names)


# Listing a model's modules.


class Node(NamedTuple):
    """A module in a model.

    Attributes:
        wrapper: The name of a WeightNorm or SpectralNorm around it, which rewrites its parameters.
        shared_rule: The path of the array of its `PHMRule`.
        inputs: The shape of its first call's first argument, where it has been called.
    """

    module: Any
    spec: LayerSpec
    wrapper: str = ""
    shared_rule: Path | None = None
    inputs: Shape = ()


class Walk(NamedTuple):
    """A model's variables or their shapes, and its modules by the path of their parameters.

    In linen that path begins with "params". Modules come in the order in which their calls end,
    and any that is not called comes last.
    """

    variables: Flat
    nodes: dict[Path, Node]


def of_linen(initialise: Callable[[jax.Array], Any]) -> Walk:
    """Traces ``initialise(key)``, which gives a model's variables. Nothing is computed."""
    shapes: dict[Path, tuple[Shape, ...]] = {}  # Of the first argument and the result.
    modules: dict[Path, tuple[nn.Module, str]] = {}
    nnx_models: list[Any] = []

    def note(call: Call) -> Any:
        module, path = call.module, ("params", *call.path)
        result = call.proceed(*call.args, **call.kwargs)
        # The innermost call at a path ends first. It computes, as a copy's new layer does.
        if path not in shapes and call.method != "setup":
            if isinstance(module, nn.Module):
                modules[path] = module, call.wrapper
            if call.method == "__call__":
                shapes[path] = call.input_shape, getattr(result, "shape", ())
        return result

    def keep(model: Any) -> None:
        from flax import nnx

        nnx_models.append(nnx.clone(model))  # Its modules are about to become intercepted ones.

    with intercept(note, on_hosted=keep):
        variables = flatten_dict(unboxed(jax.eval_shape(initialise, jax.random.key(0))))

    nodes = {}
    for path, (module, wrapper) in modules.items():
        inputs, outputs = shapes.get(path, ((), ()))
        spec = describe(module, inputs, outputs)
        rule = _shared_rule(spec)
        is_bound = rule is not None and rule.scope is not None
        rule_path = ("params", *rule.path, "rule") if is_bound else None
        nodes[path] = Node(module, spec, wrapper, rule_path, inputs)
    for model in nnx_models:
        nodes |= _nnx_nodes(model, lambda path: ("params", *map(str, path)), shapes)
    for path, parent in list(nodes.items()):
        for name, spec in parent.spec.parts.items():
            if part := nodes.get((*path, name)):
                nodes[*path, name] = part._replace(spec=spec)
    return Walk(variables, {path: nodes[path] for path in [*shapes, *nodes] if path in nodes})


def of_nnx(model: Any) -> Walk:
    return Walk(nnx_variables(model), _nnx_nodes(model, tuple, {}))


def nnx_variables(module_or_state: Any, wanted: Any = None) -> Flat:
    """By default all variables but the random streams, which a copy should not share."""
    from flax import nnx

    is_state = isinstance(module_or_state, nnx.State)
    state = module_or_state if is_state else nnx.state(module_or_state)
    wanted = wanted or nnx.All(nnx.Variable, nnx.Not(nnx.RngState))
    return flatten_dict(nnx.to_pure_dict(nnx.filter_state(state, wanted)))


def norm_wrappers(model: Any) -> dict[int, list[tuple[Any, Path]]]:
    """By an NNX module's id, each WeightNorm or SpectralNorm around it, and its path in that."""
    from flax import nnx

    found = collections.defaultdict(list)
    for _, wrapper in nnx.iter_modules(model):
        if isinstance(wrapper, nnx.WeightNorm | nnx.SpectralNorm):
            for path, module in nnx.iter_modules(wrapper.layer_instance):
                found[id(module)].append((wrapper, path))
    return found


def _nnx_nodes(
    model: Any, stored_at: Callable[[Path], Path], shapes: Mapping[Path, tuple[Shape, ...]]
) -> dict[Path, Node]:
    from flax import nnx

    modules = {stored_at(path): module for path, module in nnx.iter_modules(model)}
    paths, wrappers = {id(module): path for path, module in modules.items()}, norm_wrappers(model)
    nodes = {}
    for path, module in modules.items():
        spec = describe(module, *shapes.get(path, ()))
        wrapper = next((type(each).__name__ for each, _ in wrappers[id(module)]), "")
        rule = _shared_rule(spec)
        nodes[path] = Node(module, spec, wrapper, rule and (*paths[id(rule)], "rule"))
    return nodes


def _shared_rule(spec: LayerSpec) -> Any:
    return spec.linear.family.shared if spec.linear else None


# Stepping in between modules and their callers.


class Call(NamedTuple):
    """A call of a module's ``method``. ``proceed(*args, **kwargs)`` carries it out.

    ``wrapper`` names a linen WeightNorm or SpectralNorm whose own call is under way.
    """

    path: tuple[str, ...]
    module: Any
    method: str
    proceed: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wrapper: str = ""

    @property
    def input_shape(self) -> Shape:
        """That of the first argument, or () if that is no array."""
        return getattr(next(iter([*self.args, *self.kwargs.values()]), None), "shape", ())


class _Interceptor(NamedTuple):
    on_call: Callable[[Call], Any]
    where: Callable[[tuple[str, ...]], bool]
    on_hosted: Callable[[Any], None]


# JAX keys its caches by this, so a module under `jit` is not skipped for having been traced before.
_interceptors = jax.make_user_context(())
_wrapper = jax.make_user_context("")


@contextlib.contextmanager
def intercept(
    on_call: Callable[[Call], Any],
    where: Callable[[tuple[str, ...]], bool] = lambda _: True,
    on_hosted: Callable[[Any], None] = lambda _: None,
) -> Iterator[None]:
    """Has ``on_call`` answer the calls of the modules whose paths satisfy ``where``.

    That covers every method of a linen module, and ``__call__`` in an NNX model that is `hosted`
    within one. ``on_hosted`` is shown such a model first.
    """

    def interceptor(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_wrapper = is_flax(module, "WeightNorm", "SpectralNorm")
        with _wrapper(wrapper := type(module).__name__ if is_wrapper else _wrapper.value):
            if module.scope is None or not where(module.path):
                return proceed(*args, **kwargs)
            method = context.method_name
            return on_call(Call(module.path, module, method, proceed, args, kwargs, wrapper))

    new = _Interceptor(on_call, where, on_hosted)
    if _interceptors.value[-1:] == (new,):  # One method of a model has called another.
        yield
        return
    with _interceptors((*_interceptors.value, new)), nn.intercept_methods(interceptor):
        yield


def scope_of(module: nn.Module) -> Any:
    """As the ``parent`` of another module, it gives that one the variables of ``module``."""
    assert module.scope is not None
    return module.scope.rewound()


def hosted(model: Any) -> None:
    """Puts an NNX model, which a linen module is about to call, under the current `intercept`."""
    interceptors = _interceptors.value
    for interceptor in interceptors:
        interceptor.on_hosted(model)

    def intercepted(path: Path, module: Any) -> Any:
        path = tuple(map(str, path))
        answers = tuple(each.on_call for each in interceptors if each.where(path))
        if not (answers and callable(module)):
            return module
        return extended(module, _Intercepted, _interception=(path, answers))

    if interceptors:
        replace_modules(model, intercepted)


class _Intercepted:
    _interception: tuple[tuple[str, ...], tuple[Callable[[Call], Any], ...]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        path, answers = self._interception

        def wrap(proceed: Any, answer: Callable[[Call], Any]) -> Any:
            return functools.wraps(proceed)(
                lambda *args, **kwargs: answer(Call(path, self, "__call__", proceed, args, kwargs))
            )

        own = super().__call__  # type: ignore[misc]
        return functools.reduce(wrap, reversed(answers), own)(*args, **kwargs)


# Changing an NNX model.


def replace_modules(model: Any, replace: Callable[[Path, Any], Any]) -> None:
    """Puts ``replace(path, module)`` in the place of each submodule. Shared ones stay shared.

    Unlike `flax.nnx.recursive_map`, it works in place, and also within plain lists and dicts.
    """
    from flax import nnx

    def is_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree)

    objects = [(path, node) for path, node in nnx.iter_graph(model) if is_object(node)]
    new = {
        id(old): replace(path, old) for path, old in objects if path and isinstance(old, nnx.Module)
    }
    replaced = {id(old) for _, old in objects if new.get(id(old), old) is not old}
    for parent in (new.get(id(old), old) for _, old in objects):
        for name, value in list(vars(parent).items()):
            leaves, structure = jax.tree.flatten(value, is_object)
            if replaced.intersection(map(id, leaves)):
                children = [new.get(id(leaf), leaf) for leaf in leaves]
                setattr(parent, name, jax.tree.unflatten(structure, children))


def extended(module: Any, mixin: type, **attributes: Any) -> Any:
    """An NNX module with the attributes of ``module``, of a subclass that has ``mixin`` too.

    Unlike a wrapper, it adds no name to the paths of the variables.
    """
    kind: Any = type(module)
    is_pytree = not jax.tree_util.all_leaves([module])
    return _subclass(kind, mixin, is_pytree)(module, attributes)


@functools.lru_cache(maxsize=256)  # Models of the same classes share their compiled code.
def _subclass(kind: type, mixin: type, is_pytree: bool) -> Any:
    def init(self: Any, original: Any, attributes: dict[str, Any]) -> None:
        vars(self).update(vars(original))
        for name, value in attributes.items():
            setattr(self, name, value)

    members = {"__init__": init, "__module__": kind.__module__}
    options = {"pytree": is_pytree}
    return types.new_class(kind.__name__, (mixin, kind), options, lambda body: body.update(members))
