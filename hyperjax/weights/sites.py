"""Where a model has hypercomplex layers, and how each stands to a real one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from hyperjax.checks import is_nnx
from hyperjax.layers.base import Layer
from hyperjax.layers.real import RealConv
from hyperjax.layers.rules import unboxed
from hyperjax.models.classifier import initial_variables
from hyperjax.models.resnet import PHMHead, ResNet
from hyperjax.weights.single_layers import groups_of, kernel_shape, window_of

Place = tuple[Any, ...]
Flat = dict[Place, Any]
_PARAMETERS = ("kernel", "kernel_left", "kernel_right", "rule", "mixing", "bias")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A hypercomplex layer in a model.

    Attributes:
        layer: An unbound linen layer like it, with no shared rule.
        stack: The leading axes that a scan or a vmap gives its parameters.
        shared_rule: The place of that rule's array, if it has one.
        rows: Which of the expanded kernel's inputs the real layer has. The others are padding.
        columns: Likewise for its outputs.
        obstacle: Why it cannot be converted, if so.
    """

    layer: Layer
    stack: tuple[int, ...]
    shared_rule: Place | None
    rows: np.ndarray
    columns: np.ndarray
    obstacle: str = ""

    @property
    def real_shape(self) -> tuple[int, ...]:
        return *self.stack, *window_of(self.layer), int(self.rows.sum()), int(self.columns.sum())

    def is_real_in(self, variables: Flat, place: Place) -> bool:
        """Whether ``variables`` hold the real layer's kernel there."""
        return np.shape(variables.get((*place, "kernel"), ())) == self.real_shape


class Survey(NamedTuple):
    """A model's variables or their shapes, and its hypercomplex layers, each by its place."""

    variables: Flat
    sites: dict[Place, Site]


def params_at(variables: Mapping[Place, Any], place: Place) -> dict[str, Any]:
    """Those of the layer at ``place``."""
    return {name: variables[*place, name] for name in _PARAMETERS if (*place, name) in variables}


def name_of(place: Place) -> str:
    return "/".join(map(str, place[place[:1] == ("params",) :]))


def of_linen(initialise: Callable[[jax.Array], Any]) -> Survey:
    """Traces ``initialise(key)``, which gives a model's variables. Nothing is computed."""
    layers: dict[Place, tuple[Layer, Place | None]] = {}
    channels: dict[Place, int] = {}  # Of the inputs that a ResNet pads.
    stems: dict[Place, ResNet] = {}
    wrapped: dict[Place, str] = {}
    wrappers = [""]  # Those whose calls are under way.

    def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return call(*args, **kwargs)
        place = ("params", *module.path)
        if isinstance(module, ResNet | PHMHead) and context.method_name == "__call__":
            padded = (*place, "stem", "conv") if isinstance(module, ResNet) else place
            channels[padded] = (args[0] if args else next(iter(kwargs.values()))).shape[-1]
            if isinstance(module, ResNet):
                stems[padded] = module.clone()
        is_wrapper = isinstance(module, nn.WeightNorm | nn.SpectralNorm)
        wrappers.append(type(module).__name__ if is_wrapper else wrappers[-1])
        result = call(*args, **kwargs)
        wrapper = wrappers.pop()
        if _is_hypercomplex(module) and context.method_name != "setup":
            layers[place], wrapped[place] = _unbound(module), wrapped.get(place) or wrapper
        return result

    with nn.intercept_methods(note):
        shapes = flatten_dict(unboxed(jax.eval_shape(initialise, jax.random.key(0))))
    sites = {}
    for place, (layer, shared_rule) in layers.items():
        if not (params := params_at(shapes, place)):
            continue  # A lifted transform also visits layers that no module has adopted yet.
        site = _site(layer, params, shared_rule, wrapped[place])
        if place in stems:
            with jax.ensure_compile_time_eval():  # The caller may be under jit.
                lifted = stems[place]._lifted(jnp.ones(channels[place]))
            site = dataclasses.replace(site, rows=np.asarray(lifted) != 0)
        elif place in channels:
            rows = np.arange(len(site.rows)) < channels[place]
            columns = np.arange(len(site.columns)) < layer.features
            site = dataclasses.replace(site, rows=rows, columns=columns)
        sites[place] = site
    return Survey(shapes, sites)


def of_nnx(model: Any) -> Survey:
    from flax import nnx

    from hyperjax.nnx.base import Layer as NNXLayer
    from hyperjax.nnx.wrappers import wrappers_in

    variables, wrappers = nnx_variables(model), wrappers_in(model)
    modules = list(nnx.iter_modules(model))
    places = {id(module): place for place, module in modules}
    sites = {}
    for place, module in modules:
        if isinstance(module, NNXLayer) and _is_hypercomplex(twin := module._twin()):
            shared = getattr(module, "shared_rule", None)
            shared_rule = None if shared is None else (*places[id(shared)], "rule")
            wrapper = next((type(each).__name__ for each, _ in wrappers[id(module)]), "")
            sites[place] = _site(twin, params_at(variables, place), shared_rule, wrapper)
    return Survey(variables, sites)


def of_classifier(model: Any, shape: tuple[int, ...]) -> Survey:
    """A model as the trainer has it, for examples of ``shape``. It may host one of NNX."""
    survey = of_linen(functools.partial(initial_variables, model, shape=shape))
    if not is_nnx(getattr(model, "kind", None)):
        return survey
    from flax import nnx

    def hosted(place: Place) -> Place:
        return "params", *map(str, place)

    inner = of_nnx(nnx.eval_shape(lambda: model._created(jax.random.key(0), shape)))
    for place, site in inner.sites.items():
        shared_rule = site.shared_rule and hosted(site.shared_rule)
        survey.sites[hosted(place)] = dataclasses.replace(site, shared_rule=shared_rule)
    return survey


def nnx_variables(module_or_state: Any) -> Flat:
    """Without its random streams, which a copy should not share."""
    from flax import nnx

    return _nnx_state(module_or_state, nnx.All(nnx.Variable, nnx.Not(nnx.RngState)))


def bare_arrays(source: Any, survey: Survey) -> Flat:
    """What an NNX module or state holds outside variables, as a WeightNorm does its scales.

    A layer that is converted keeps its own, such as a mask.
    """
    from flax import nnx

    arrays = _nnx_state(source, nnx.Not(nnx.Variable))
    return {place: x for place, x in arrays.items() if place[:-1] not in survey.sites}


def _nnx_state(module_or_state: Any, wanted: Any) -> Flat:
    from flax import nnx

    is_state = isinstance(module_or_state, nnx.State)
    state = module_or_state if is_state else nnx.state(module_or_state)
    return flatten_dict(nnx.to_pure_dict(nnx.filter_state(state, wanted)))


def _is_hypercomplex(module: Any) -> bool:
    return isinstance(module, Layer) and not isinstance(module, RealConv)


def _unbound(layer: Layer) -> tuple[Layer, Place | None]:
    if isinstance(getattr(layer, "mask", None), jax.core.Tracer):
        raise layer._error("to convert a whole model, make the layer's mask with NumPy.")
    shared = getattr(layer, "shared_rule", None)
    if shared is None:
        return layer.clone(), None
    return layer.clone(shared_rule=None), ("params", *shared.path, "rule")


def _site(layer: Layer, params: Mapping[str, Any], shared_rule: Place | None, wrapper: str) -> Site:
    shape, n = kernel_shape(params), layer._components()
    stack = shape[: -3 - len(window_of(layer))]
    rows, columns = np.ones(n * groups_of(layer) * shape[-2], bool), np.ones(n * shape[-1], bool)
    obstacle = ""
    has_other_bias = "bias" in params and jnp.shape(params["bias"]) != (*stack, layer.features)
    if wrapper:
        obstacle = (
            f"the {wrapper} around it normalises the stored components of its kernel, and would "
            "compute something else around a real layer"
        )
    elif stack and (shape[len(stack)] != n or has_other_bias):
        obstacle = "its layers are stacked along another axis than the first"
    return Site(layer, stack, shared_rule, rows, columns, obstacle)
