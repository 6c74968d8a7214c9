"""`from_torch`: a layer's or a ResNet's weights, from a PyTorch ``state_dict``."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from hyperjax.errors import UserError
from hyperjax.layers.base import Layer
from hyperjax.models.resnet import ResNet
from hyperjax.weights import mismatches, torch_layers, torch_resnets
from hyperjax.weights.resnet_names import NORM_NAMES, STEP_COUNT
from hyperjax.weights.single_layers import window_of
from hyperjax.weights.torch_layers import State

# What DataParallel and torch.compile put into a key, around the model or any module in it.
_WRAPPER = r"(?:\b(?:module|_orig_mod)\.)"


def from_torch(
    layer: Any,
    state_dict: Mapping[str, Any],
    *,
    prefix: str = "",
    flattened: Sequence[int] | None = None,
    swap_window: bool = False,
) -> dict[str, Any]:
    """A layer's parameters, or a ResNet's variables, from PyTorch's tensors or from arrays.

    The keys tell the convention. Any that is missing, spare or misshapen is named.

    Args:
        layer: A dense layer, convolution or transposed convolution of ours, in linen or NNX, or of
            `flax.linen`. A `hyperjax.models.ResNet` or a `flax.linen.BatchNorm` gives variables.
        state_dict: Arrays by dotted name.
        prefix: The name of the module to take, such as ``"encoder.0"``. Other keys are ignored.
        flattened: For a dense layer behind a flatten, the ``(channels, *size)`` that PyTorch
            flattens. The kernel's rows are put in the order of a channels-last array.
        swap_window: Reverses the window's axes, for SpeechBrain's ``QConv2d``, which by default
            transposes its input.

    >>> state = {f"{c}_weight": np.full((3, 2), x) for x, c in enumerate("rijk")}
    >>> hj.from_torch(hj.QuaternionDense(8, use_bias=False), state)["kernel"][:, 0, 0].tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    state = as_state(state_dict, prefix)
    if flattened is not None and (window_of(layer) or isinstance(layer, ResNet | nn.BatchNorm)):
        raise UserError(f"from_torch: flattened is for dense layers, not {type(layer).__name__}.")
    if swap_window and len(window_of(layer)) != 2:
        raise UserError("from_torch: swap_window is for a convolution with two spatial axes.")
    if isinstance(layer, ResNet):
        flat = torch_resnets.variables_from(layer, state)
    elif isinstance(layer, nn.BatchNorm):
        flat = _norm_variables(layer, state)
    else:
        params = _layer_params(layer, state, flattened, swap_window)
        flat = {(name,): array.astype(layer.param_dtype) for name, array in params.items()}
    return unflatten_dict({place: jnp.asarray(array) for place, array in flat.items()})


def as_state(state_dict: Mapping[str, Any], prefix: str = "") -> State:
    if not isinstance(state_dict, Mapping):
        raise UserError(
            f"from_torch takes a state_dict; got {type(state_dict).__name__}. It unpickles "
            "nothing: pass torch.load(path, weights_only=True), or a safetensors file's arrays."
        )
    if nested := [repr(key) for key, value in state_dict.items() if isinstance(value, Mapping)]:
        raise UserError(
            f"from_torch: this is a checkpoint. Pass its state_dict: {' or '.join(nested)}."
        )
    keys = _keys_under(state_dict, prefix) or _keys_under(state_dict, _unwrapped(f"{prefix}."))
    if prefix and not keys:
        known = ", ".join(dict.fromkeys(_unwrapped(key).partition(".")[0] for key in state_dict))
        raise UserError(f"from_torch: no key is under {prefix!r}. They begin with {known}.")
    return {name: _as_array(key, state_dict[key]) for name, key in keys.items()}


def _keys_under(keys: Iterable[str], prefix: str) -> dict[str, str]:
    """The keys of one module, by their names within it."""
    start = "".join(rf"{_WRAPPER}*{re.escape(part)}\." for part in prefix.split(".") if part)
    found: dict[str, str] = {}
    for key in keys:
        if match := re.match(start, key):
            name = _unwrapped(key[match.end() :])
            if found.setdefault(name, key) != key:
                raise UserError(
                    f"from_torch: {found[name]} and {key} both stand for {name}. Leave one out."
                )
    return found


def _unwrapped(key: str) -> str:
    return re.sub(_WRAPPER, "", key)


def _as_array(key: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy lacks bfloat16.
            value = value.float()
        value = value.numpy()
    array = np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise UserError(f"from_torch: {key} must hold real numbers; got {array.dtype}.")
    return array.astype(np.float32) if array.itemsize < 4 else array


def _layer_params(
    given: Any, state: State, flattened: Sequence[int] | None, swap_window: bool
) -> State:
    layer, inputs = given, None
    if hasattr(given, "_twin"):
        layer, inputs = given._twin(), given.in_features
        if getattr(given, "shared_rule", None) is not None:
            layer = layer.clone(shared_rule=given.shared_rule)
    if not (isinstance(layer, Layer) or torch_layers.is_plain(layer)):
        raise UserError(
            f"from_torch takes a layer or a ResNet; got {type(layer).__name__}. "
            "Load any other model layer by layer, with prefix=."
        )
    if flattened is not None:
        _require_reorderable(layer, flattened)
        inputs = math.prod(flattened)
    if swap_window:
        state = {key: x.swapaxes(-1, -2) if x.ndim > 3 else x for key, x in state.items()}
    found = {key: array.shape for key, array in state.items()}
    wanted = torch_layers.wanted_shapes(layer, state, inputs)
    is_whole_model = any("." in key for key in state)
    advice = "Choose one layer of a model with prefix=." if is_whole_model else ""
    mismatches.require_none("from_torch", found, wanted, advice)
    if len({state[key].shape for key in wanted if key.endswith("_weight")}) > 1:
        raise UserError(f"from_torch: the components differ in shape: {found}.")
    params = torch_layers.params_from(layer, state)
    if flattened is not None and torch_layers.components(layer) == 1:
        kernel = params["kernel"]
        by_channel = kernel.reshape(flattened[0], -1, kernel.shape[-1])
        params["kernel"] = by_channel.swapaxes(0, 1).reshape(kernel.shape)
    return params


def _require_reorderable(layer: Any, flattened: Sequence[int]) -> None:
    if torch_layers.components(layer) > 1 and flattened[0] > 1 and math.prod(flattened[1:]) > 1:
        raise UserError(
            "from_torch: a channels-last flatten interleaves the components, and no order of "
            f"{type(layer).__name__}'s weights undoes that. Flatten as PyTorch does, with "
            "jnp.moveaxis(x, -1, 1).reshape(len(x), -1), and leave out flattened."
        )


def _norm_variables(norm: nn.BatchNorm, state: State) -> dict[tuple[str, ...], np.ndarray]:
    unused = {"scale": not norm.use_scale, "bias": not norm.use_bias}
    places = {key: place for place, key in NORM_NAMES.items() if not unused.get(place[1])}
    found = {key: array.shape for key, array in state.items() if key != STEP_COUNT}
    shape = found.get("running_mean", ("features",))
    mismatches.require_none("from_torch", found, dict.fromkeys(places, shape))
    dtypes = {"params": norm.param_dtype, "batch_stats": np.float32}
    return {place: state[key].astype(dtypes[place[0]]) for key, place in places.items()}
