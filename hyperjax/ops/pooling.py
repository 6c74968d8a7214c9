"""The max pool of the ImageNet stem."""

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_jvp
def halving_max_pool(x: jax.Array) -> jax.Array:
    """Windows of 3 with a stride of 2 and a padding of 1, for ``x (batch, *size, channels)``."""
    rank = x.ndim - 2
    window, strides = (1, *rank * [3], 1), (1, *rank * [2], 1)
    return lax.reduce_window(
        x, -jnp.inf, lax.max, window, strides, [(0, 0), *rank * [(1, 1)], (0, 0)]
    )


@halving_max_pool.defjvp
def _jvp(operands: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """By one axis at a time, since XLA's own gradient takes several times as long on a CPU.

    As in that one, the first of equal values wins.
    """
    (x,), (tangent,) = operands, tangents
    for axis in range(x.ndim - 2, 0, -1):
        (x, *later), (tangent, *of_later) = _taps(x, axis, -jnp.inf), _taps(tangent, axis, 0)
        for other, of_other in zip(later, of_later, strict=True):
            x, tangent = jnp.maximum(x, other), jnp.where(other > x, of_other, tangent)
    return x, tangent


def _taps(x: jax.Array, axis: int, fill: float) -> list[jax.Array]:
    """The first, the middle and the last pixel of each window along ``axis``."""

    def padded(x: jax.Array, before: int, after: int) -> jax.Array:
        edges = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return lax.pad(x, jnp.array(fill, x.dtype), edges)

    pairs = padded(x, 0, x.shape[axis] % 2)
    pairs = pairs.reshape(*x.shape[:axis], pairs.shape[axis] // 2, 2, *x.shape[axis + 1 :])
    even, odd = jnp.unstack(pairs, axis=axis + 1)
    return [padded(odd, 1, -1), even, odd]
