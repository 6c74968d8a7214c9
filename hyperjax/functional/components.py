"""Functions that keep hypercomplex elements whole: arithmetic, joining, dropout and pooling.

An array holds its ``n`` components as ``n`` contiguous blocks of channels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from hyperjax.algebra import QUATERNION, Algebra
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.checks import require_feature_axis, require_integer, require_multiple
from hyperjax.ops.capsules import length
from hyperjax.ops.sharding import automatic, sharded_like, whole_after

_Candidate = tuple[jax.Array, jax.Array]  # A magnitude and its pixel.
_NO_PIXEL = np.int32(2**31 - 1)


def split_components(x: ArrayLike, n: int, owner: str) -> jax.Array:
    """``(..., n · c) → (..., n, c)``. ``owner`` is the caller, for messages."""
    x = jnp.asarray(x)
    require_integer(owner, n=n)
    require_feature_axis(owner, x)
    require_multiple(owner, "features", x.shape[-1], n)
    return whole_after(x, -1).reshape(*x.shape[:-1], n, x.shape[-1] // n)


def join_components(x: jax.Array) -> jax.Array:
    """``(..., n, c) → (..., n · c)``."""
    return lax.collapse(x, x.ndim - 2)


def concatenate(arrays: Sequence[ArrayLike], n: int) -> jax.Array:
    """Joins channels component by component, where `jnp.concatenate` would mix the components.

    Arrays ``(..., n · a)`` and ``(..., n · b)`` give ``(..., n · (a + b))``.

    >>> hj.concatenate([jnp.array([1, 2]), jnp.array([10, 11, 20, 21])], n=2).tolist()
    [1, 10, 11, 2, 20, 21]
    """
    parts = [split_components(x, n, "concatenate") for x in arrays]
    return join_components(jnp.concatenate(parts, -1))


def split(x: ArrayLike, sections: int | Sequence[int], n: int) -> list[jax.Array]:
    """Undoes `concatenate`: cuts channels between elements, where `jnp.split` would cut within.

    ``sections`` is a count of equal parts, or the places of the cuts, in real channels.

    >>> [part.tolist() for part in hj.split(jnp.array([1, 10, 11, 2, 20, 21]), [2], n=2)]
    [[1, 2], [10, 11, 20, 21]]
    """
    parts = split_components(x, n, "split")
    channels = n * parts.shape[-1]
    cuts: Any = sections
    if np.ndim(sections) == 0:
        require_integer("split", sections=sections)
        require_multiple("split", "features", channels, n * cuts)
    else:
        places = np.array([0, *cuts, channels])
        if places.dtype.kind not in "iu" or (places % n).any() or (np.diff(places) < 0).any():
            raise ValueError(
                f"split: the cuts must be rising multiples of {n}, up to {channels}; "
                f"got {sections}."
            )
        cuts = (places[1:-1] // n).tolist()
    return [join_components(part) for part in jnp.split(parts, cuts, -1)]


def product(left: ArrayLike, right: ArrayLike, algebra: Algebra | str = QUATERNION) -> jax.Array:
    """Multiplies element by element: ``y[o] = Σ rule[c][o][i] · left[c] · right[i]``.

    Both are ``(..., n · elements)``. The leading axes and the elements broadcast.

    >>> i, j = jnp.eye(4)[1:3]
    >>> hj.product(i, j).tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    algebra = as_algebra(algebra)
    left, right = (split_components(x, algebra.n, "product") for x in (left, right))
    left, right = jnp.broadcast_arrays(left, right)
    rule = algebra.rule.astype(jnp.result_type(left, right, float))
    y = jnp.einsum("coi,...cf,...if->...of", rule, left, right, precision="highest")
    return join_components(y)


def conjugate(x: ArrayLike, algebra: Algebra | str = QUATERNION) -> jax.Array:
    """``x*``: gives each component of ``x (..., n · elements)`` its sign in the conjugation.

    >>> hj.conjugate(jnp.array([1.0, 2.0, 3.0, 4.0])).tolist()
    [1.0, -2.0, -3.0, -4.0]
    """
    algebra = as_algebra(algebra)
    if algebra.conjugation is None:
        raise ValueError(f"conjugate: {algebra!r} has no conjugation.")
    parts = split_components(x, algebra.n, "conjugate")
    signs = algebra.conjugation[:, None].astype(np.int8)
    return sharded_like(join_components(parts * signs), jnp.asarray(x))


def norm(x: ArrayLike, n: int = 4) -> jax.Array:
    """Each element's Euclidean length: ``(..., n · elements) → (..., elements)``.

    The gradient at zero is zero, not NaN.

    >>> hj.norm(jnp.array([3.0, 0.0, 4.0, 2.0]), n=2).tolist()
    [5.0, 2.0]
    """
    parts = split_components(x, n, "norm")
    return length(parts, -2).astype(jnp.result_type(parts.real, float))


def lift_image(images: jax.Array, n: int = 4) -> jax.Array:
    """Gives images ``(..., channels)`` a channel count that ``n`` components can share.

    Grey is repeated into RGB. With four or more components, RGB becomes the imaginary part behind
    a zero real channel. Zeros then fill up to a multiple of ``n``.

    >>> hj.lift_image(jnp.array([0.5])).tolist()
    [0.0, 0.5, 0.5, 0.5]
    """
    require_integer("lift_image", n=n)
    if jnp.ndim(images) < 1:
        raise ValueError("lift_image: the images need a channel axis; got shape ().")
    images = whole_after(images, -1)
    if images.shape[-1] == 1:
        images = jnp.repeat(images, 3, -1)
    before = int(images.shape[-1] == 3 and n >= 4)
    after = -(before + images.shape[-1]) % n
    return jnp.pad(images, [(0, 0)] * (images.ndim - 1) + [(before, after)])


def dropout(
    key: jax.Array, x: ArrayLike, rate: float, n: int = 4, *, broadcast_dims: Sequence[int] = ()
) -> jax.Array:
    """Zeroes all ``n`` components of an element together, and divides the rest by ``1 − rate``.

    Along the axes ``broadcast_dims``, all positions share their fate.

    >>> y = hj.functional.dropout(jax.random.key(0), jnp.ones(4 * 6), 0.5).reshape(4, 6)
    >>> bool((y == y[0]).all())
    True
    """
    x = jnp.asarray(x)
    require_droppable("dropout", x, rate, n, broadcast_dims)
    return dropped(lambda: key, x, rate, n, broadcast_dims)


def require_rate(owner: str, rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"{owner}: rate must be in [0, 1]; got {rate}.")


def require_droppable(
    owner: str, x: jax.Array, rate: float, n: int, broadcast_dims: Sequence[int]
) -> None:
    require_rate(owner, rate)
    split_components(x, n, owner)
    if any(not -x.ndim <= axis < x.ndim for axis in broadcast_dims):
        raise ValueError(
            f"{owner}: broadcast_dims={broadcast_dims} must be axes of an input of shape {x.shape}."
        )


def dropped(
    next_key: Callable[[], jax.Array],
    x: jax.Array,
    rate: float,
    n: int,
    broadcast_dims: Sequence[int],
) -> jax.Array:
    """`dropout`, which asks for a key only if it needs one."""
    if rate == 0:
        return jnp.asarray(x)
    if rate == 1:
        return jnp.zeros_like(x)
    parts = split_components(x, n, "dropout")
    shared = {axis % x.ndim for axis in broadcast_dims}
    sizes = (*x.shape[:-1], parts.shape[-1])
    *positions, elements = (1 if axis in shared else size for axis, size in enumerate(sizes))
    kept = jax.random.bernoulli(next_key(), 1.0 - rate, (*positions, 1, elements))
    return sharded_like(join_components(jnp.where(kept, parts / (1 - rate), 0)), x)


def magnitude_pool(
    inputs: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    *,
    n: int = 4,
) -> jax.Array:
    """Keeps the longest element of each window, where max pooling would mix their components.

    ``(*batch, *size, n · elements) → (*batch, *size', n · elements)``, with the arguments of
    `flax.linen.max_pool`. Of equally long elements the first wins, and padding never does.

    >>> hj.magnitude_pool(jnp.array([[1.0, 1.0], [-3.0, 0.0]]), (2,), n=2).tolist()
    [[-3.0, 0.0]]
    """
    parts = split_components(inputs, n, "magnitude_pool")
    strides = _checked_strides(inputs.shape, window_shape, strides)
    edges = _edges(inputs.shape[-len(strides) - 1 : -1], window_shape, strides, padding)
    pool = functools.partial(_pool, window_shape=window_shape, strides=strides, edges=edges)
    return sharded_like(automatic(pool, -2)(parts), inputs)


def _pool(
    parts: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int],
    edges: Sequence[tuple[int, int]],
) -> jax.Array:
    rank, (n, elements) = len(window_shape), parts.shape[-2:]
    batch, size = parts.shape[: -rank - 2], parts.shape[-rank - 2 : -2]
    examples, pixels = math.prod(batch), math.prod(size)

    magnitudes = length(lax.stop_gradient(parts), -2).reshape(examples, *size, elements)
    magnitudes = jnp.where(jnp.isnan(magnitudes), jnp.inf, magnitudes)  # So that NaN shows.
    places = jnp.arange(pixels, dtype=jnp.int32).reshape(*size, 1)
    _, winners = lax.reduce_window(
        (magnitudes, jnp.broadcast_to(places, magnitudes.shape)),
        (np.array(-1, magnitudes.dtype), _NO_PIXEL),
        _longer,
        (1, *window_shape, 1),
        (1, *strides, 1),
        ((0, 0), *edges, (0, 0)),
    )
    pooled_size = winners.shape[1:-1]
    pooled = jnp.take_along_axis(
        parts.reshape(examples, pixels, n, elements),
        winners.reshape(examples, math.prod(pooled_size), 1, elements),
        axis=1,
        mode="fill",
        fill_value=0,
    )
    return join_components(pooled.reshape(*batch, *pooled_size, n, elements))


def _longer(a: _Candidate, b: _Candidate) -> _Candidate:
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])


def _checked_strides(
    shape: tuple[int, ...], window: Sequence[int], strides: Sequence[int] | None
) -> Sequence[int]:
    if np.ndim(window) != 1 or not 0 < len(window) < len(shape):
        raise ValueError(
            f"magnitude_pool: window_shape={window} must give a size for each spatial axis of "
            f"an input {shape}."
        )
    strides = (1,) * len(window) if strides is None else strides
    if np.shape(strides) != np.shape(window):
        raise ValueError(f"magnitude_pool: strides={strides} must match window_shape={window}.")
    for size, stride in zip(window, strides, strict=True):
        require_integer("magnitude_pool", window_shape=size, strides=stride)
    return strides


def _edges(
    size: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
) -> Sequence[tuple[int, int]]:
    if isinstance(padding, str):
        if padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
            return lax.padtype_to_pads(size, window, strides, padding)
    elif np.shape(padding) == (len(window), 2):
        return padding
    raise ValueError(
        f"magnitude_pool: padding must be SAME, VALID or {len(window)} pairs; got {padding!r}."
    )
