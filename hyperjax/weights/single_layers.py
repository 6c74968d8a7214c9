"""One linen layer's parameters, to and from those of Flax's real layer."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import meta

from hyperjax.checks import require_multiple
from hyperjax.functional.operands import expanded
from hyperjax.layers import rules
from hyperjax.layers.base import Layer
from hyperjax.layers.real import RealConv
from hyperjax.layers.rotation import Rotation
from hyperjax.ops.sharding import whole_after
from hyperjax.weights import nearest

UNMERGED = "the conversion would leave out an adapter's update. Call merge_adapters first."


class Fitted(NamedTuple):
    """Parameters, and the squared norms of what they miss and of the real kernel."""

    params: dict[str, np.ndarray]
    missed: float
    whole: float


def relative_error(*fits: Fitted) -> float:
    return (sum(fit.missed for fit in fits) / (sum(fit.whole for fit in fits) or 1)) ** 0.5


def expand(layer: Layer, params: dict[str, Any]) -> dict[str, jax.Array]:
    shape = kernel_shape(params)
    if isinstance(layer, RealConv):
        shape = (1, *shape)
    if getattr(layer, "shared_rule", None) is not None:
        # Flax keeps a rule that has no other parent among the parameters of its first layer.
        layer, params = layer.clone(shared_rule=None), {**params.pop("shared_rule", {}), **params}
        if "rule" not in params:
            raise layer._error(f"add the shared 'rule' to params, which holds {list(params)}.")

    def real_kernel(bound: Layer) -> jax.Array:
        rule = bound._stored_rule()
        leading = (len(rule.tensor), *window_of(layer))
        if shape[:-2] != leading:
            raise layer._error(f"the kernel must have shape {leading} + (in, out); got {shape}.")
        kernel = whole_after(bound._stored_kernel(rule, shape), 0)
        return expanded(rule, _ungrouped(kernel, groups_of(layer)))

    kernel: Any = layer.apply({"params": params}, method=real_kernel)
    return {"kernel": kernel} | ({"bias": params["bias"]} if layer.use_bias else {})


def fit(
    layer: Layer,
    params: Mapping[str, Any],
    known: np.ndarray | None = None,
    shared_rule: np.ndarray | None = None,
) -> Fitted:
    """Only the ``known (in, out)`` entries count. The others meet padding, and must be zeros."""
    real = real_kernel_of(layer, params)
    blocks = as_blocks(layer, real)
    counts = as_blocks(layer, np.broadcast_to(True if known is None else known, real.shape))
    rule = first_rule(layer) if shared_rule is None else shared_rule
    learned = learned_name(layer) if shared_rule is None else None
    terms = nearest.where_known(functools.partial(_terms, layer, rule, learned), blocks, counts)

    fitted = _named(layer, terms, learned)
    if layer.use_bias:
        fitted["bias"] = np.asarray(params.get("bias", np.zeros(layer.features)))
        if fitted["bias"].shape != (layer.features,):
            raise layer._error(f"the bias must be ({layer.features},); got {fitted['bias'].shape}.")
    elif np.any(params.get("bias", 0)):
        raise layer._error("use_bias=False leaves no place for the real layer's bias.")
    rounded = terms._replace(kernel=terms.kernel.astype(layer.param_dtype).astype(np.float64))
    whole = np.sum(real**2)
    between_groups = whole - np.sum(blocks**2) if groups_of(layer) > 1 else 0
    missed = np.sum((rounded.blocks() - blocks) ** 2, where=counts) + max(between_groups, 0)
    result = {name: value.astype(layer.param_dtype) for name, value in fitted.items()}
    return Fitted(result, float(missed), float(whole))


def real_kernel_of(layer: Layer, params: Mapping[str, Any]) -> np.ndarray:
    """The kernel in float64, if ``layer`` can be fitted to it."""
    if isinstance(layer, Rotation):
        raise layer._error("the nearest rotations have no closed form; train the layer instead.")
    if getattr(layer, "mask", None) is not None:
        raise layer._error("from_real finds the nearest layer only where mask is None.")
    if np.iscomplexobj(params["kernel"]):
        raise layer._error("from_real takes no complex kernel.")
    real = np.asarray(params["kernel"]).astype(np.float64)
    if not np.isfinite(real).all():
        raise layer._error("the real kernel holds NaN or infinity.")
    return real


def require_real_shape(layer: Layer, found: tuple[int, ...], inputs: int | None) -> None:
    channels = [inputs or "in", layer.features]
    if getattr(layer, "transpose_kernel", False):
        channels.reverse()
    expected = [*window_of(layer), *channels]
    sizes = zip(expected, found, strict=False)
    if len(found) != len(expected) or any(wanted not in ("in", size) for wanted, size in sizes):
        shape = ", ".join(map(str, expected))
        raise layer._error(f"the real kernel must have shape ({shape}); got {found}.")
    step = layer._components() * groups_of(layer)
    for count in found[-2:]:
        require_multiple(layer._label(), "features of the kernel", count, step)


def as_blocks(layer: Layer, real: np.ndarray) -> np.ndarray:
    """``(n, n, window · in / (n · groups), out / n)``, without what lies between the groups."""
    n, groups = layer._components(), groups_of(layer)
    *window, inputs, outputs = real.shape
    split = real.reshape(*window, n, groups, inputs // (n * groups), n, groups, -1)
    return np.einsum("...igaogb->oi...agb", split).reshape(n, n, -1, outputs // n)


def first_rule(layer: Layer) -> np.ndarray:
    """The rule that the layer has, or starts from."""
    start, _ = layer.init_with_output(jax.random.key(0), method=Layer._stored_rule)
    return np.asarray(start.tensor).astype(np.float64)


def learned_name(layer: Layer) -> str | None:
    """The parameter that holds what the layer learns of its rule."""
    if isinstance(layer, rules.PHM) and layer.learn_rule:
        return "rule"
    return "mixing" if isinstance(layer, rules.Vectormap) and layer.learn_mixing else None


def kernel_shape(params: Mapping[str, Any]) -> tuple[int, ...]:
    if "kernel" in params:
        return jnp.shape(params["kernel"])
    return (*jnp.shape(params["kernel_left"])[:-1], jnp.shape(params["kernel_right"])[-1])


def window_of(layer: Any) -> list[int]:
    return np.atleast_1d(getattr(layer, "kernel_size", ())).tolist()


def groups_of(layer: Any) -> int:
    return getattr(layer, "feature_group_count", 1)


def as_params(layer: Layer, params: Any, key: str | None = None) -> dict[str, Any]:
    """A plain dict that has ``key``, by default that of the layer's own kernel."""
    key = key or ("kernel_left" if layer._rank() else "kernel")
    if not isinstance(params, Mapping) or key not in params:
        found = list(params) if isinstance(params, Mapping) else type(params).__name__
        raise layer._error(f"params must be one layer's parameters, with {key!r}; got {found}.")
    if "adapter" in params:
        raise layer._error(UNMERGED)
    return dict(meta.unbox(params))


def _terms(
    layer: Layer, rule: np.ndarray, learned: str | None, blocks: np.ndarray
) -> nearest.Terms:
    if learned == "rule":
        terms = nearest.with_any_rule(blocks)
    elif learned == "mixing":
        terms = nearest.with_any_weights(rule != 0, blocks)
    else:
        terms = nearest.with_rule(rule, blocks)
    rank, full = layer._rank(), min(blocks.shape[2:])
    if rank is None:
        return terms
    if not 1 <= rank <= full:
        raise layer._error(f"rank must be from 1 to {full}, which is full; got {rank}.")
    return nearest.of_rank(rank, terms, blocks, learns_rule=learned == "rule")


def _named(layer: Layer, terms: nearest.Terms, learned: str | None) -> dict[str, np.ndarray]:
    """The terms as the layer stores them."""
    components = () if isinstance(layer, RealConv) else (len(terms.rule),)

    def with_window(kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(*components, *window_of(layer), -1, kernel.shape[-1])

    if terms.factors is None:
        named = {"kernel": with_window(terms.kernel)}
    else:
        named = {"kernel_left": with_window(terms.factors[0]), "kernel_right": terms.factors[1]}
    if learned:
        named[learned] = terms.rule if learned == "rule" else terms.rule.sum(0)
    return named


def _ungrouped(kernel: jax.Array, groups: int) -> jax.Array:
    """``(..., in / groups, out) → (..., in, out)``, with zeros between the groups."""
    *leading, inputs, outputs = kernel.shape
    in_group = np.arange(outputs) // (outputs // groups) == np.arange(groups)[:, None, None]
    spread = jnp.where(in_group, kernel[..., None, :, :], 0)
    return spread.reshape(*leading, groups * inputs, outputs)
