"""Whole ResNets from PyTorch: torchvision's, timm's, the PHM paper's and HyperNets'."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from hyperjax.errors import UserError
from hyperjax.layers.real import RealConv
from hyperjax.models.resnet import ResNet
from hyperjax.weights import mismatches, sites, torch_layers
from hyperjax.weights.resnet_names import NORM_NAMES, STEP_COUNT, torch_module
from hyperjax.weights.sites import Flat, Place
from hyperjax.weights.torch_layers import Shapes, State


def variables_from(model: ResNet, state: State) -> Flat:
    """All the model's variables. A refusal names the options of the network that would fit."""
    with _advising(_options(state)):
        return _variables(model, state, with_head=True)


def starting_variables(model: ResNet, state: State) -> Flat:
    """Those of a network like ``model``, but with the state's head, and real if the state is."""
    options = {key: x for key, x in _options(state).items() if x is not None}
    if options.get("conv") == "real":
        model = model.clone(conv=RealConv, n=1, zero_first=False)
        del options["conv"], options["n"]
    if classes := options.pop("num_classes", None):
        model = model.clone(num_classes=classes, head_n=_head_n(state))
        model = model.clone(head_algebra=None, learn_head_rule=True)
    with _advising(options):
        return _variables(model, state, with_head=bool(under(state, _head_name(state))))


def _variables(model: ResNet, state: State, with_head: bool) -> Flat:
    shortcut = "shortcut" if any(".shortcut." in key for key in state) else "downsample"
    name_of = functools.partial(torch_module, shortcut=shortcut, head=_head_name(state))
    shapes, layers = _survey(model, state)
    if not with_head:
        del layers["head",]
    norms = {
        f"{name_of(place[1:-1])}.{NORM_NAMES[place[0], place[-1]]}": place
        for place in shapes
        if place[-2] == "norm"
    }
    wanted: Shapes = {}
    for path, (layer, inputs) in layers.items():
        own = torch_layers.wanted_shapes(layer, under(state, name_of(path)), inputs)
        wanted |= {f"{name_of(path)}.{key}": shape for key, shape in own.items()}
    wanted |= {key: shapes[place].shape for key, place in norms.items()}
    found = {key: array.shape for key, array in state.items() if not key.endswith(STEP_COUNT)}
    mismatches.require_none("from_torch", found, wanted)
    if _has_zero_first(state) and not model.zero_first:
        raise UserError(
            "from_torch: these weights expect a zero channel and then RGB, and this model puts RGB "
            "first. No order of the weights makes up for that."
        )

    variables = {place: state[key] for key, place in norms.items()}
    for path, (layer, _) in layers.items():
        params = torch_layers.params_from(layer, under(state, name_of(path)))
        variables |= {("params", *path, name): array for name, array in params.items()}
    return {place: array.astype(shapes[place].dtype) for place, array in variables.items()}


def under(state: State, module: str) -> State:
    """The arrays of one module, by their own names."""
    start = f"{module}."
    return {key.removeprefix(start): x for key, x in state.items() if key.startswith(start)}


def _survey(model: ResNet, state: State) -> tuple[Flat, dict[Place, tuple[Any, int]]]:
    """The shapes of the variables, and each convolution and the head with its input features."""
    layers = {}

    def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name == "__call__" and module.name in ("conv", "head"):
            layers[module.path] = module.clone(), args[0].shape[-1]
        return call(*args, **kwargs)

    n, stem = _stem(state)
    sides = (32,) * (1 if stem.ndim == 3 else 2)
    example = np.zeros((1, *sides, n * stem.shape[1]), np.float32)
    with nn.intercept_methods(note):
        shapes = sites.of_linen(lambda key: model.init(key, example)).variables
    return shapes, layers


def _stem(state: State) -> tuple[int, np.ndarray]:
    """The components of the first convolution, and one's kernel; or else a usual kernel."""
    own = under(state, "conv1")
    convention = torch_layers.convention_of(own)
    if convention and all(key in own for key in convention.kernels):
        kernels = [own[key] for key in convention.kernels]
        if convention is not torch_layers.REAL_WEIGHT and len(kernels) == 1:
            kernels = list(np.atleast_1d(kernels[0]))
        if kernels[0].ndim in (3, 4):
            return len(kernels), kernels[0]
    return 1, np.empty((0, 3, 3, 3))


def _head_name(state: State) -> str:
    return "linear" if under(state, "linear") else "fc"


def _head_n(state: State) -> int | None:
    head = under(state, _head_name(state))
    convention = torch_layers.convention_of(head)
    if convention is torch_layers.QUATERNION_WEIGHTS:
        return 4
    return len(head[convention.rule]) if convention and convention.rule in head else None


def _has_zero_first(state: State) -> bool:
    """The published code feeds ``[0, R, G, B]`` whatever ``n`` is. From 4 up, so do we."""
    n, stem = _stem(state)
    is_real = "conv1.weight" in state
    return not is_real and n < 4 and stem.ndim == 4 and n * stem.shape[1] == 4


def _options(state: State) -> dict[str, Any]:
    """Those of `hyperjax.models.create` that make any ResNet fit the keys and shapes."""
    n, stem = _stem(state)
    convention = torch_layers.convention_of(under(state, "conv1"))
    if convention is None or not stem.size:
        return {}
    names = {match.groups() for key in state if (match := re.match(r"layer(\d)\.(\d+)\.", key))}
    blocks = collections.Counter(stage for stage, _ in sorted(names))
    width = n * len(stem)
    doubled = tuple(width << index for index in range(len(blocks)))
    norms = [state.get(f"layer{stage}.0.bn1.running_mean") for stage in blocks]
    widths = tuple(usual if x is None else x.size for x, usual in zip(norms, doubled, strict=True))
    options: dict[str, Any] = {"width": width} if widths == doubled else {"widths": widths}
    options |= {
        "blocks": tuple(blocks.values()),
        "bottleneck": bool(under(state, "layer1.0.conv3")),
        "stem": "imagenet" if stem.shape[-1] == 7 else "small",
        "head_n": _head_n(state),
    }
    if (bias := state.get(f"{_head_name(state)}.bias")) is not None:
        options["num_classes"] = bias.size
    options |= {"conv": convention.name.lower(), "n": n}
    return options | ({"zero_first": True} if _has_zero_first(state) else {})


@contextlib.contextmanager
def _advising(options: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        listed = ", ".join(f"{key}={value!r}" for key, value in options.items())
        advice = f"The weights look like those of a ResNet with {listed}."
        if not options:
            advice = "A ResNet's keys begin with conv1, bn1, layer1 and so on."
        raise UserError(f"{error}\n{advice}") from None
