"""The layers that people have in PyTorch: their keys, their axes, and what they compute."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from hyperjax.algebra import QUATERNION, REAL, families
from hyperjax.errors import UserError
from hyperjax.layers.base import Layer
from hyperjax.layers.real import RealConv
from hyperjax.layers.rotation import Rotation
from hyperjax.weights import mismatches, nearest, single_layers
from hyperjax.weights.single_layers import groups_of, window_of

State = dict[str, np.ndarray]
Shapes = dict[str, mismatches.Shape]


class Convention(NamedTuple):
    """The keys of a layer's kernels, and of its rule where that is learned."""

    name: str
    kernels: tuple[str, ...]
    rule: str | None = None


REAL_WEIGHT = Convention("real", ("weight",))
QUATERNION_WEIGHTS = Convention("quaternion", ("r_weight", "i_weight", "j_weight", "k_weight"))
VECTORMAP_WEIGHT = Convention("vectormap", ("v_weight",))
PHM_WEIGHTS = [Convention("PHM", (kernel,), rule) for rule, kernel in ("as", "AS", "AF")]
_CONVENTIONS = (QUATERNION_WEIGHTS, VECTORMAP_WEIGHT, *PHM_WEIGHTS, REAL_WEIGHT)
_OF_ROTATIONS = ("zero_kernel", "scale_param")


def convention_of(state: Mapping[str, Any]) -> Convention | None:
    """The one that has the most of its keys in ``state``."""

    def count(convention: Convention) -> int:
        return len({*convention.kernels, convention.rule} & state.keys())

    likeliest = max(_CONVENTIONS, key=count)
    return likeliest if count(likeliest) else None


def wanted_shapes(layer: Any, state: State, inputs: int | None) -> Shapes:
    """What ``state`` should hold for ``layer``, in its own convention if that is any."""
    _require_counterpart(layer, state)
    n, convention = components(layer), convention_of(state) or _usual_convention(layer)
    if n > 1 if convention is REAL_WEIGHT else is_plain(layer):
        advice = "hj.from_real fits one to it" if n > 1 else "hj.to_real expands one"
        raise UserError(
            f"from_torch: these weights are {convention.name}, and {type(layer).__name__} is not. "
            f"Load them into a {convention.name} layer first; {advice}."
        )
    sizes: list[int | str] = [-(-layer.features // n), "in"]
    if inputs is not None:
        sizes[1] = -(-inputs // (n * groups_of(layer)))
    if _is_transposed(layer) or _has_inputs_first(layer, convention):
        sizes.reverse()
    shape = (*sizes, *window_of(layer))
    is_stacked = convention is VECTORMAP_WEIGHT or convention.rule
    shapes: Shapes = dict.fromkeys(convention.kernels, (n, *shape) if is_stacked else shape)
    if convention.rule:
        shapes[convention.rule] = (n, n, n)
    key = _bias_key(state)
    # SpeechBrain stores zeros for a convolution that has no bias.
    is_idle = key in state and (_ignores_bias(layer, convention) or not state[key].any())
    if is_idle or (layer.use_bias and not _ignores_bias(layer, convention)):
        shapes[key] = (layer.features,)
    return shapes


def params_from(layer: Any, state: State) -> dict[str, np.ndarray]:
    """``state`` must have the `wanted_shapes`."""
    convention = convention_of(state)
    assert convention is not None
    rule, kernel = _terms(convention, state)
    if not _has_inputs_first(layer, convention):
        kernel = np.moveaxis(kernel, (1, 2), (-1, -2))
    # PyTorch's is the adjoint of the convolution that has its weight.
    if _is_transposed(layer) and not layer.transpose_kernel:
        kernel = np.flip(kernel, tuple(range(1, kernel.ndim - 2))).swapaxes(-1, -2)
        rule = rule.swapaxes(1, 2)
    if is_plain(layer):
        params = {"kernel": kernel[0]}
    else:
        params = _in_own_rule(layer, convention, nearest.Terms(rule, kernel))
    if layer.use_bias:
        params["bias"] = _bias(layer, convention, state)
    return params


def is_plain(layer: Any) -> bool:
    """Whether its kernel has no axis of components."""
    return isinstance(layer, nn.Dense | nn.Conv | nn.ConvTranspose | RealConv)


def components(layer: Any) -> int:
    return 1 if is_plain(layer) else layer._components()


def _terms(convention: Convention, state: State) -> tuple[np.ndarray, np.ndarray]:
    """The rule, and the kernels along a first axis."""
    first = state[convention.kernels[0]]
    if convention.rule:
        return state[convention.rule], first
    if convention is VECTORMAP_WEIGHT:
        return families.vectormap(len(first)).rule, first
    algebra = REAL if convention is REAL_WEIGHT else QUATERNION
    return algebra.rule, np.stack([state[key] for key in convention.kernels])


def _in_own_rule(layer: Layer, convention: Convention, theirs: nearest.Terms) -> State:
    """The same sum, with the rule that ``layer`` has or can learn."""
    learned = single_layers.learned_name(layer)
    if learned == "rule" and len(theirs.rule) == components(layer):
        return {"rule": theirs.rule, "kernel": theirs.kernel}
    rule, params = single_layers.first_rule(layer), {}
    if rule.shape == theirs.rule.shape:
        if learned == "mixing":
            params["mixing"] = theirs.rule.sum(0)
            rule = (rule != 0) * params["mixing"]
        wanted = np.moveaxis(theirs.rule, 0, -1)
        change = nearest.with_rule(rule, wanted)
        if np.allclose(change.blocks(), wanted, rtol=0, atol=1e-7 * np.abs(wanted).max()):
            return params | {"kernel": np.tensordot(change.kernel.round(12), theirs.kernel, 1)}
    raise UserError(
        f"from_torch: {type(layer).__name__} cannot multiply as these {convention.name} weights "
        f"do. A PHM layer with n={len(theirs.rule)} can."
    )


def _bias(layer: Any, convention: Convention, state: State) -> np.ndarray:
    if not _ignores_bias(layer, convention):
        return state[_bias_key(state)]
    if np.any(state.get("bias", 0)):
        warnings.warn(
            "from_torch: HyperNets' convolutions store a bias and never add it, so ours is zero. "
            'If your layer adds it, set params["bias"] yourself; if not, pass use_bias=False.',
            stacklevel=1,
        )
    return np.zeros(layer.features)


def _require_counterpart(layer: Any, state: State) -> None:
    name = type(layer).__name__
    if isinstance(layer, Rotation) or state.keys() & _OF_ROTATIONS:
        raise UserError(
            "from_torch takes no rotation layers: PyTorch's normalise their weights and lay out "
            "the rotation differently, so the same weights are another function."
        )
    if groups_of(layer) > 1 and components(layer) > 1:
        raise UserError(
            f"from_torch: {name} has groups. PyTorch's layers cut their block kernel into groups, "
            "which parts the components of a number, so they are no hypercomplex product. Build "
            "that real weight in PyTorch, and load it into flax.linen.Conv with the same groups."
        )
    for field in ("rank", "shared_rule", "mask"):
        if getattr(layer, field, None) is not None:
            raise UserError(f"from_torch: PyTorch's layers have no {field}; leave out {name}'s.")


def _usual_convention(layer: Any) -> Convention:
    n = components(layer)
    if n == 1:
        return REAL_WEIGHT
    if hasattr(layer, "learn_mixing"):
        return VECTORMAP_WEIGHT
    return QUATERNION_WEIGHTS if n == 4 and not hasattr(layer, "learn_rule") else PHM_WEIGHTS[0]


def _is_transposed(layer: Any) -> bool:
    return hasattr(layer, "transpose_kernel")


def _has_inputs_first(layer: Any, convention: Convention) -> bool:
    return convention is QUATERNION_WEIGHTS and not window_of(layer)


def _ignores_bias(layer: Any, convention: Convention) -> bool:
    return convention.kernels == ("F",) and bool(window_of(layer))  # HyperNets' convolutions.


def _bias_key(state: State) -> str:
    return "b" if "b" in state else "bias"  # SpeechBrain's dense layer has the short name.
