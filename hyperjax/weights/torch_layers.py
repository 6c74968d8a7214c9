"""The layers and ResNets that people have in PyTorch: their keys, axes and rules."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hyperjax.algebra import QUATERNION, REAL, families
from hyperjax.errors import UserError
from hyperjax.layers.spec import Linear
from hyperjax.weights import kronecker, mismatches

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
NORM_NAMES = {
    ("params", "scale"): "weight",
    ("params", "bias"): "bias",
    ("batch_stats", "mean"): "running_mean",
    ("batch_stats", "var"): "running_var",
}
STEP_COUNT = "num_batches_tracked"


def torch_module(path: tuple[str, ...], shortcut: str = "downsample", head: str = "fc") -> str:
    """``("stage1_block0", "layer0", "norm") → "layer1.0.bn1"``. The defaults are torchvision's."""
    if path == ("head",):
        return head
    kind = {"conv": "conv", "norm": "bn"}[path[-1]]
    if path[0] == "stem":
        return f"{kind}1"
    block = re.sub(r"stage(\d+)_block(\d+)", r"layer\1.\2", path[0])
    if path[1] == "shortcut":
        return f"{block}.{shortcut}.{int(kind == 'bn')}"
    return f"{block}.{kind}{int(path[1].removeprefix('layer')) + 1}"


def convention_of(state: Mapping[str, Any]) -> Convention | None:
    """The one that has the most of its keys in ``state``."""

    def count(convention: Convention) -> int:
        return len({*convention.kernels, convention.rule} & state.keys())

    likeliest = max(_CONVENTIONS, key=count)
    return likeliest if count(likeliest) else None


def wanted_shapes(layer: Linear, state: State) -> Shapes:
    """What ``state`` should hold for ``layer``, in its own convention if that is any."""
    _require_counterpart(layer, state)
    n, convention = layer.n, convention_of(state) or _usual_convention(layer)
    differs_in_kind = n > 1 if convention is REAL_WEIGHT else layer.is_real
    if differs_in_kind:
        advice = "hj.from_real fits one to it" if n > 1 else "hj.to_real expands one"
        raise UserError(
            f"from_torch: these weights are {convention.name}, and {layer.owner} is not. "
            f"Load them into a {convention.name} layer first; {advice}."
        )
    sizes: list[int | str] = [-(-layer.features // n), "in"]
    if layer.in_features is not None:
        sizes[1] = -(-layer.in_features // (n * layer.groups))
    if layer.is_transposed or _has_inputs_first(layer, convention):
        sizes.reverse()
    shape = (*sizes, *layer.window)
    is_stacked = convention is VECTORMAP_WEIGHT or convention.rule
    shapes: Shapes = dict.fromkeys(convention.kernels, (n, *shape) if is_stacked else shape)
    if convention.rule:
        shapes[convention.rule] = (n, n, n)
    key = _bias_key(state)
    # SpeechBrain stores zeros for a convolution that has no bias.
    is_unused = key in state and (_ignores_bias(layer, convention) or not state[key].any())
    if is_unused or (layer.use_bias and not _ignores_bias(layer, convention)):
        shapes[key] = (layer.features,)
    return shapes


def params_from(layer: Linear, state: State) -> dict[str, np.ndarray]:
    """``state`` must have the `wanted_shapes`."""
    convention = convention_of(state)
    assert convention is not None
    rule, kernel = _terms(convention, state)
    if not _has_inputs_first(layer, convention):
        kernel = np.moveaxis(kernel, (1, 2), (-1, -2))
    # PyTorch's is the adjoint of the convolution that has its weight.
    if layer.is_transposed and not layer.transpose_kernel:
        kernel = np.flip(kernel, tuple(range(1, kernel.ndim - 2))).swapaxes(-1, -2)
        rule = rule.swapaxes(1, 2)
    if layer.is_real:
        params = {"kernel": kernel[0]}
    else:
        params = _in_own_rule(layer, convention, kronecker.Terms(rule, kernel))
    if layer.use_bias:
        params["bias"] = _bias(layer, convention, state)
    return params


def _terms(convention: Convention, state: State) -> tuple[np.ndarray, np.ndarray]:
    """The rule, and the kernels along a first axis."""
    first = state[convention.kernels[0]]
    if convention.rule:
        return state[convention.rule], first
    if convention is VECTORMAP_WEIGHT:
        return families.vectormap(len(first)).rule, first
    algebra = REAL if convention is REAL_WEIGHT else QUATERNION
    return algebra.rule, np.stack([state[key] for key in convention.kernels])


def _in_own_rule(layer: Linear, convention: Convention, theirs: kronecker.Terms) -> State:
    """The same sum, with the rule that ``layer`` has or can learn."""
    learned = layer.family.learns
    if learned == "rule" and len(theirs.rule) == layer.n:
        return {"rule": theirs.rule, "kernel": theirs.kernel}
    rule, params = kronecker.initial_rule(layer), {}
    if rule.shape == theirs.rule.shape:
        if learned == "mixing":
            params["mixing"] = theirs.rule.sum(0)
            rule = (rule != 0) * params["mixing"]
        wanted = np.moveaxis(theirs.rule, 0, -1)
        change = kronecker.with_rule(rule, wanted)
        if np.allclose(change.blocks(), wanted, rtol=0, atol=1e-7 * np.abs(wanted).max()):
            return params | {"kernel": np.tensordot(change.kernel.round(12), theirs.kernel, 1)}
    raise UserError(
        f"from_torch: {layer.owner} cannot multiply as these {convention.name} weights "
        f"do. A PHM layer with n={len(theirs.rule)} can."
    )


def _bias(layer: Linear, convention: Convention, state: State) -> np.ndarray:
    if not _ignores_bias(layer, convention):
        return state[_bias_key(state)]
    if np.any(state.get("bias", 0)):
        warnings.warn(
            "from_torch: HyperNets' convolutions store a bias and never add it, so ours is zero. "
            'If your layer adds it, set params["bias"] yourself; if not, pass use_bias=False.',
            stacklevel=1,
        )
    return np.zeros(layer.features)


def _require_counterpart(layer: Linear, state: State) -> None:
    if layer.family.kind == "rotation" or state.keys() & _OF_ROTATIONS:
        raise UserError(
            "from_torch takes no rotation layers: PyTorch's normalise their weights and lay out "
            "the rotation differently, so the same weights are another function."
        )
    if layer.groups > 1 and layer.n > 1:
        raise UserError(
            f"from_torch: {layer.owner} has groups. PyTorch's layers cut their block kernel into "
            "groups, which parts the components of an element, so they are no hypercomplex "
            "product. Build that real weight in PyTorch, and load it into flax.linen.Conv with the "
            "same groups."
        )
    fields = {"rank": layer.rank, "shared_rule": layer.family.shared, "mask": layer.mask}
    for field in (name for name, value in fields.items() if value is not None):
        raise UserError(f"from_torch: PyTorch's layers have no {field}; leave out {layer.owner}'s.")


def _usual_convention(layer: Linear) -> Convention:
    n = layer.n
    if n == 1:
        return REAL_WEIGHT
    if layer.family.kind == "vectormap":
        return VECTORMAP_WEIGHT
    return QUATERNION_WEIGHTS if n == 4 and layer.family.kind != "phm" else PHM_WEIGHTS[0]


def _has_inputs_first(layer: Linear, convention: Convention) -> bool:
    return convention is QUATERNION_WEIGHTS and not layer.window


def _ignores_bias(layer: Linear, convention: Convention) -> bool:
    return convention.kernels == ("F",) and bool(layer.window)  # HyperNets' convolutions.


def _bias_key(state: State) -> str:
    return "b" if "b" in state else "bias"  # SpeechBrain's dense layer has the short name.
