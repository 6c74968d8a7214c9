"""One layer's parameters, to and from those of the real layer. It knows no framework.

A fit is the Kronecker sum that is nearest to the real kernel, found in NumPy. There the kernel is
cut into ``blocks (n, n, rows, columns)``, indexed ``[o][i]``. What is learned gets its initial
size, to train on well.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.functional.rules import expanded
from hyperjax.layers.spec import Linear, Shape
from hyperjax.ops.sharding import whole_after

_MOST_SWEEPS = 200
_LEAST_GAIN = 1e-5  # A sweep that lowers the error by a smaller share is the last.


def expand(layer: Linear, params: Mapping[str, Any]) -> dict[str, jax.Array]:
    """The real layer's parameters. ``params`` holds any shared rule as the layer's own."""

    def read(name: str, draw: Callable[[jax.Array], Any]) -> jax.Array:
        wanted = jax.eval_shape(draw, jax.random.key(0)).shape
        if name not in params or jnp.shape(params[name]) != wanted:
            found = jnp.shape(params[name]) if name in params else list(params)
            raise layer.error(f"params needs a {name!r} of shape {wanted}; got {found}.")
        return jnp.asarray(params[name])

    shape = stored_shape(params)
    leading = layer.window if layer.is_real else (layer.n, *layer.window)
    if shape[:-2] != leading:
        raise layer.error(f"the kernel must have shape {leading} + (in, out); got {shape}.")
    inputs, outputs = layer.n * layer.groups * shape[-2], layer.n * shape[-1]
    if layer.transpose_kernel:
        inputs, outputs = outputs, inputs
    features = layer.features if layer.pads else outputs
    family = layer.family._replace(shared=None)
    alone = dataclasses.replace(layer, in_features=inputs, features=features, family=family)
    rule, kernel, bias = alone.weights(read)
    real = expanded(rule, _ungrouped(whole_after(kernel, 0), layer.groups))
    return {"kernel": real} if bias is None else {"kernel": real, "bias": bias}


def stored_shape(params: Mapping[str, Any]) -> Shape:
    """That of the kernel, or of the product of its factors."""
    if "kernel" in params:
        return jnp.shape(params["kernel"])
    return (*jnp.shape(params["kernel_left"])[:-1], jnp.shape(params["kernel_right"])[-1])


def _ungrouped(kernel: jax.Array, groups: int) -> jax.Array:
    """``(..., in / groups, out) → (..., in, out)``, with zeros between the groups."""
    *leading, inputs, outputs = kernel.shape
    in_group = np.arange(outputs) // (outputs // groups) == np.arange(groups)[:, None, None]
    spread = jnp.where(in_group, kernel[..., None, :, :], 0)
    return spread.reshape(*leading, groups * inputs, outputs)


class Fitted(NamedTuple):
    """Parameters, and the squared norms of what they miss and of the real kernel."""

    params: dict[str, np.ndarray]
    missed: float
    whole: float


def relative_error(*fits: Fitted) -> float:
    return (sum(fit.missed for fit in fits) / (sum(fit.whole for fit in fits) or 1)) ** 0.5


def fit(
    layer: Linear,
    params: Mapping[str, Any],
    known: np.ndarray | None = None,
    shared_rule: np.ndarray | None = None,
) -> Fitted:
    """Only the ``known (in, out)`` entries count. The others meet padding, and must be zeros."""
    real = real_kernel_of(layer, params)
    blocks = as_blocks(layer, real)
    counts = as_blocks(layer, np.broadcast_to(True if known is None else known, real.shape))
    rule = initial_rule(layer) if shared_rule is None else shared_rule
    learned = layer.family.learns if shared_rule is None else None
    terms = where_known(functools.partial(_terms, layer, rule, learned), blocks, counts)

    fitted = _named(layer, terms, learned)
    if layer.use_bias:
        fitted["bias"] = np.asarray(params.get("bias", np.zeros(layer.features)))
        if fitted["bias"].shape != (layer.features,):
            raise layer.error(f"the bias must be ({layer.features},); got {fitted['bias'].shape}.")
    elif np.any(params.get("bias", 0)):
        raise layer.error("use_bias=False leaves no place for the real layer's bias.")
    rounded = terms._replace(kernel=terms.kernel.astype(layer.param_dtype).astype(np.float64))
    whole = np.sum(real**2)
    between_groups = whole - np.sum(blocks**2) if layer.groups > 1 else 0
    missed = np.sum((rounded.blocks() - blocks) ** 2, where=counts) + max(between_groups, 0)
    result = {name: value.astype(layer.param_dtype) for name, value in fitted.items()}
    return Fitted(result, float(missed), float(whole))


def initial_rule(layer: Linear) -> np.ndarray:
    """The rule that the layer has, or starts from. Zeros stand for a random start."""
    start = layer.family.start
    return np.asarray(start.tensor, np.float64) if start else np.zeros((layer.n,) * 3)


def real_kernel_of(layer: Linear, params: Mapping[str, Any]) -> np.ndarray:
    """The kernel in float64, if ``layer`` can be fitted to it."""
    if layer.family.kind == "rotation":
        raise layer.error("the nearest rotations have no closed form; train the layer instead.")
    if layer.mask is not None:
        raise layer.error("from_real finds the nearest layer only where mask is None.")
    if np.iscomplexobj(params["kernel"]):
        raise layer.error("from_real takes no complex kernel.")
    real = np.asarray(params["kernel"]).astype(np.float64)
    if not np.isfinite(real).all():
        raise layer.error("the real kernel holds NaN or infinity.")
    return real


def as_blocks(layer: Linear, real: np.ndarray) -> np.ndarray:
    """``(n, n, window · in / (n · groups), out / n)``, without what lies between the groups."""
    n, groups = layer.n, layer.groups
    *window, inputs, outputs = real.shape
    split = real.reshape(*window, n, groups, inputs // (n * groups), n, groups, -1)
    return np.einsum("...igaogb->oi...agb", split).reshape(n, n, -1, outputs // n)


def _terms(layer: Linear, rule: np.ndarray, learned: str | None, blocks: np.ndarray) -> "Terms":
    if learned == "rule":
        terms = with_any_rule(blocks)
    elif learned == "mixing":
        terms = with_any_weights(rule != 0, blocks)
    else:
        terms = with_rule(rule, blocks)
    rank, full = layer.rank, min(blocks.shape[2:])
    if rank is None:
        return terms
    if not 1 <= rank <= full:
        raise layer.error(f"rank must be from 1 to {full}, which is full; got {rank}.")
    return of_rank(rank, terms, blocks, learns_rule=learned == "rule")


def _named(layer: Linear, terms: "Terms", learned: str | None) -> dict[str, np.ndarray]:
    """The terms as the layer stores them."""
    components = () if layer.is_real else (len(terms.rule),)

    def with_window(kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(*components, *layer.window, -1, kernel.shape[-1])

    if terms.factors is None:
        named = {"kernel": with_window(terms.kernel)}
    else:
        named = {"kernel_left": with_window(terms.factors[0]), "kernel_right": terms.factors[1]}
    if learned:
        named[learned] = terms.rule if learned == "rule" else terms.rule.sum(0)
    return named


# The nearest Kronecker sums.


class Terms(NamedTuple):
    """``Σ_c rule[c][o][i] · kernel[c]``. ``factors`` are those of a kernel of low rank."""

    rule: np.ndarray
    kernel: np.ndarray
    factors: tuple[np.ndarray, np.ndarray] | None = None

    def blocks(self) -> np.ndarray:
        return np.tensordot(self.rule, self.kernel, (0, 0))


def with_rule(rule: np.ndarray, blocks: np.ndarray) -> Terms:
    """Least squares."""
    n = len(rule)
    inverse = np.linalg.pinv(rule.reshape(n, -1).T)
    return Terms(rule, np.tensordot(inverse.reshape(n, n, n), blocks, 2))


def with_any_rule(blocks: np.ndarray) -> Terms:
    """The truncated SVD of the matrix that has a block in each row (Van Loan and Pitsianis)."""
    n = len(blocks)
    rule, kernel = _truncated(blocks.reshape(n * n, -1), n)
    return Terms(rule.reshape(n, n, n) * n**0.5, kernel.reshape(n, *blocks.shape[2:]) / n**0.5)


def with_any_weights(supports: np.ndarray, blocks: np.ndarray) -> Terms:
    """Where no two kernels share a block, each is a fit of rank one to its own ``n`` blocks."""
    n = len(blocks)
    rule, kernel = np.zeros((n, n, n)), np.zeros((n, *blocks.shape[2:]))
    for c, support in enumerate(supports):
        weights, shared = _truncated(blocks[support].reshape(n, -1), 1)
        rule[c][support], kernel[c] = weights[0] * n**0.5, shared.reshape(kernel[c].shape) / n**0.5
    return Terms(rule, kernel)


def of_rank(rank: int, start: Terms, blocks: np.ndarray, learns_rule: bool) -> Terms:
    """Alternating least squares, from the truncated kernels of ``start``: a local optimum."""
    n, rule = len(blocks), start.rule
    right = np.stack([_truncated(kernel.T, rank)[0] for kernel in start.kernel])
    error = np.inf
    for _ in range(_MOST_SWEEPS):
        overlaps = np.tensordot(rule, rule, ((1, 2), (1, 2)))
        projected = np.tensordot(rule, blocks, 2)
        left = _other_factor(right, overlaps, projected)
        right = _other_factor(left, overlaps, projected.swapaxes(1, 2))
        kernel = left.swapaxes(1, 2) @ right
        if learns_rule:
            flat = kernel.reshape(n, -1)
            products = np.tensordot(kernel, blocks, ((1, 2), (2, 3)))
            rule = np.tensordot(np.linalg.pinv(flat @ flat.T), products, 1)
        before, error = error, float(np.linalg.norm(Terms(rule, kernel).blocks() - blocks))
        if error >= before * (1 - _LEAST_GAIN):
            break
    if learns_rule:
        sizes = np.linalg.norm(rule, axis=(1, 2), keepdims=True) / n**0.5
        rule = np.divide(rule, sizes, out=start.rule.copy(), where=sizes > 0)
        kernel = kernel * sizes
    basis = np.stack([_truncated(part.T, rank)[0] for part in kernel])
    size = (kernel.shape[2] / rank) ** 0.5
    return Terms(rule, kernel, (kernel @ basis.swapaxes(1, 2) / size, basis * size))


def where_known(fit: Callable[[np.ndarray], Terms], blocks: np.ndarray, known: np.ndarray) -> Terms:
    """``fit``, where only the ``known`` entries count: the others take its values, in turn."""
    terms, error = fit(blocks), np.inf
    if known.all():
        return terms
    for _ in range(_MOST_SWEEPS):
        fitted = terms.blocks()
        before, error = error, float(np.linalg.norm((fitted - blocks)[known]))
        if error >= before * (1 - _LEAST_GAIN):
            break
        terms = fit(np.where(known, blocks, fitted))
    return terms


def _other_factor(factor: np.ndarray, overlaps: np.ndarray, projected: np.ndarray) -> np.ndarray:
    """The best ``(n, rank, rows)`` to go with ``factor (n, rank, columns)``."""
    n, rank, columns = factor.shape
    flat = factor.reshape(n * rank, columns)
    gram = np.kron(overlaps, np.ones((rank, rank))) * (flat @ flat.T)
    products = (factor @ projected.swapaxes(1, 2)).reshape(n * rank, -1)
    return (np.linalg.pinv(gram, hermitian=True) @ products).reshape(n, rank, -1)


def _truncated(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows ``u``, and ``v``, for which ``u.T @ v`` is nearest to ``matrix``."""
    wide = np.pad(matrix, [(0, 0), (0, max(rank - matrix.shape[1], 0))])
    u = np.linalg.svd(wide, full_matrices=False)[0][:, :rank].T
    return u, u @ matrix
