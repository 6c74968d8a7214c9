"""Capsule arithmetic: lengths, squashes, routing, the margin loss, and QCN's primary capsules.

All but the matrix products run in at least float32, because squares overflow and underflow in half
precision.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hyperjax.checks import checked_indicators, checked_one_hot, nan_unless, require_real
from hyperjax.ops.block import real_convolution
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.ops.sharding import whole_after

_SOFTMAX_AXES = {"inputs": -1, "outputs": -2}
# Unrolled, the votes' gradient is written once. A loop reads and writes all of it at each turn.
_UNROLLED = 4


def _widen(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _float_type(x: ArrayLike) -> jnp.dtype:
    return jnp.result_type(x, float)


def length(x: ArrayLike, axis: int = -1) -> jax.Array:
    """``|x|`` along ``axis``, in at least float32. Its gradient at zero is zero, not NaN.

    >>> float(hj.capsules.length(jnp.array([3.0, 4.0])))
    5.0
    """
    wide = _widen(x)
    squares = (wide * wide.conj()).real if jnp.iscomplexobj(wide) else jnp.square(wide)
    squared = jnp.sum(squares, axis)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def squash(x: ArrayLike, axis: int = -1) -> jax.Array:
    """``x · |x| / (1 + |x|²)``: the same direction, with a length in [0, 1).

    >>> hj.capsules.squash(jnp.array([0.0, 1.0])).tolist()
    [0.0, 0.5]
    """
    wide = _widen(x)
    unit = _unit(wide, axis)
    norm = jnp.expand_dims(length(wide / unit, axis), axis)
    return (wide / unit * (norm / (unit**-2 + norm**2))).astype(_float_type(x))


def exp_squash(x: ArrayLike, axis: int = -1) -> jax.Array:
    """Efficient-CapsNet's ``(1 − exp(−|x|)) · x / |x|``, which leaves a short vector as it is.

    >>> round(float(hj.capsules.exp_squash(jnp.array([0.0, 1.0]))[1]), 3)
    0.632
    """
    wide = _widen(x)
    unit = _unit(wide, axis)
    norm = jnp.expand_dims(length(wide / unit, axis), axis)
    is_tiny = norm < jnp.finfo(norm.dtype).eps
    norm = jnp.where(is_tiny, 1, norm)
    ratio = jnp.where(is_tiny, 1, -jnp.expm1(-norm * unit) / norm)
    return (wide / unit * ratio).astype(_float_type(x))


def _unit(x: jax.Array, axis: int) -> jax.Array:
    """The largest entry, or 1. Dividing by it keeps |x|² in range, and no result depends on it."""
    if x.size == 0:
        return jnp.ones((), x.real.dtype)
    # ONNX has no form of `jnp.max(initial=1)`.
    return lax.stop_gradient(jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1))


def cast_votes(x: jax.Array, transform: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
    """``x (..., inputs, d)`` times ``transform (types, outputs, d, e)``. Types vary fastest."""
    *batch, inputs, input_dim = x.shape
    types, outputs, _, dim = transform.shape
    x = whole_after(x, -2).reshape(*batch, inputs // types, types, input_dim)
    by_type = jnp.einsum("...ptd,tode->...ptoe", x, transform, precision=precision)
    return by_type.reshape(*batch, inputs, outputs, dim)


def require_routing(iterations: int, softmax_over: str) -> None:
    if softmax_over not in _SOFTMAX_AXES:
        raise ValueError(f"softmax_over must be 'outputs' or 'inputs'; got {softmax_over!r}.")
    if iterations < 1:
        raise ValueError(f"Routing needs at least one iteration; got {iterations}.")


def route(
    votes: ArrayLike, iterations: int = 3, softmax_over: str = "outputs"
) -> tuple[jax.Array, jax.Array]:
    """`dynamic_routing` that also returns the last couplings, ``(batch, inputs, outputs)``.

    >>> capsules, couplings = hj.capsules.route(jnp.ones((2, 6, 10, 16)))
    >>> capsules.shape, couplings.shape
    ((2, 10, 16), (2, 6, 10))
    """
    require_routing(iterations, softmax_over)
    by_output = _checked_votes(votes).swapaxes(-3, -2)

    axis = _SOFTMAX_AXES[softmax_over]
    einsum = functools.partial(jnp.einsum, precision="highest")

    def iterate(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        logits, _couplings, capsules = state
        logits += einsum("...oid,...od->...oi", by_output, capsules)
        couplings = jax.nn.softmax(logits, axis)
        return logits, couplings, squash(einsum("...oi,...oid->...od", couplings, by_output))

    # The first couplings are all equal. XLA would spend seconds on folding a softmax of zeros.
    logits = jnp.zeros_like(by_output[..., 0])
    rivals = logits.shape[axis]
    first = logits, (logits + 1) / rivals, squash(by_output.sum(-2) / rivals)
    _, couplings, capsules = lax.fori_loop(1, iterations, iterate, first, unroll=_UNROLLED)
    return capsules.astype(_float_type(votes)), couplings.swapaxes(-2, -1)


def dynamic_routing(
    votes: ArrayLike, iterations: int = 3, softmax_over: str = "outputs"
) -> jax.Array:
    """Routes ``votes (batch, inputs, outputs, dim)`` to capsules ``(batch, outputs, dim)``.

    Logits start at zero for each example. An iteration takes their softmax, sums the votes with
    those weights, squashes the sums, and adds vote · output to the logits (Sabour, Frosst and
    Hinton, 2017). ``softmax_over="inputs"`` is the variant in the code of QCN's authors.

    >>> hj.capsules.dynamic_routing(jnp.ones((2, 6, 10, 16))).shape
    (2, 10, 16)
    """
    return route(votes, iterations, softmax_over)[0]


def attention_routing(
    votes: ArrayLike, prior: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array]:
    """Routes ``votes (batch, inputs, outputs, dim)`` in one pass. Gives capsules and couplings.

    A vote's logit is its product with the sum of all votes for its output, over ``√dim``. The
    couplings are the softmax of those over the outputs, plus ``prior (inputs, outputs)``. The sums
    go through `exp_squash` (Mazzia, Salvetti and Chiaberge, 2021).

    >>> [y.shape for y in jax.eval_shape(hj.capsules.attention_routing, jnp.ones((2, 6, 10, 16)))]
    [(2, 10, 16), (2, 6, 10)]
    """
    wide = _checked_votes(votes)
    agreement = jnp.sum(wide * wide.sum(-3, keepdims=True), -1)
    couplings = jax.nn.softmax(agreement / math.sqrt(wide.shape[-1]))
    if prior is not None:
        require_real("Routing", prior)
        if jnp.shape(prior) != couplings.shape[-2:]:
            raise ValueError(
                f"prior must be (inputs, outputs), {couplings.shape[-2:]}; got {jnp.shape(prior)}."
            )
        couplings += whole_after(jnp.asarray(prior, couplings.dtype), 0)
    capsules = exp_squash(jnp.sum(couplings[..., None] * wide, -3))
    return capsules.astype(_float_type(votes)), couplings


def _checked_votes(votes: ArrayLike) -> jax.Array:
    if jnp.ndim(votes) < 3:
        raise ValueError(f"votes must be (batch, inputs, outputs, dim); got {jnp.shape(votes)}.")
    require_real("Routing", votes)
    return whole_after(_widen(votes), -3)


def margin_loss(
    lengths: ArrayLike,
    labels: ArrayLike,
    *,
    upper: float = 0.9,
    lower: float = 0.1,
    absent_weight: float = 0.5,
) -> jax.Array:
    """``Σ_k T_k · max(0, upper − v_k)² + absent_weight · (1 − T_k) · max(0, v_k − lower)²``.

    ``lengths`` is ``(batch, classes)``. ``labels`` holds class numbers, ``(batch,)``, or for
    several labels an example the indicators ``T``, ``(batch, classes)``. Gives one loss an example.
    A label out of range raises `ValueError` or, under `jax.jit`, makes its example's loss NaN.

    >>> hj.capsules.margin_loss(jnp.array([[0.4, 0.1]]), jnp.array([0]))
    Array([0.2499999...], dtype=float32)
    """
    require_real("margin_loss", lengths)
    lengths, labels = _widen(lengths), jnp.asarray(labels)
    if labels.shape == lengths.shape:
        present, valid = labels, checked_indicators("margin_loss", labels)
    elif labels.shape == lengths.shape[:-1]:
        present, valid = checked_one_hot("margin_loss", labels, lengths.shape[-1])
    else:
        raise ValueError(
            f"labels must have shape {lengths.shape[:-1]} or {lengths.shape}; got {labels.shape}."
        )
    present = present.astype(lengths.dtype)
    too_short, too_long = jax.nn.relu(upper - lengths), jax.nn.relu(lengths - lower)
    losses = jnp.sum(present * too_short**2 + absent_weight * (1 - present) * too_long**2, -1)
    return nan_unless(valid, losses)


def primary_axes(images: jax.Array, kernel: jax.Array) -> tuple[Axis, Axis]:
    return Axis(images.shape[1], kernel.shape[0]), Axis(images.shape[2], kernel.shape[1])


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """ReLU whose derivative reads the result. Nothing else needs ``x``, so it is never stored."""
    return jnp.maximum(x, 0)


# XLA would turn ``y > 0`` back into ``x > 0``.
_relu.defjvps(lambda tangent, y, _: jnp.where(y == 0, 0, tangent))


def dense_primary(
    images: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    dense: jax.Array,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """QCN's primary-capsule stage: ``relu(conv(images, kernel) + bias)``, flat, times ``dense``."""
    features = real_convolution(images, kernel, Geometry(primary_axes(images, kernel)), precision)
    return jnp.matmul(lax.collapse(_relu(features + bias), 1), dense, precision=precision)
