"""The arithmetic of ordinary real batch norm, with whole examples masked."""

import jax
import jax.numpy as jnp
from jax import lax

Moments = tuple[jax.Array, jax.Array]  # A mean and a variance.


def zero_masked(images: jax.Array, mask: jax.Array | None) -> jax.Array:
    """For a model's input. A masked NaN would reach every kernel's gradient, as zero times NaN."""
    if mask is None:
        return images
    _require_fitting(mask, images)
    return jnp.where(jnp.expand_dims(mask, range(1, images.ndim)), images, 0)


def _require_fitting(mask: jax.Array | None, x: jax.Array) -> None:
    if mask is not None and mask.shape != x.shape[:1]:
        raise ValueError(f"mask must have the shape {x.shape[:1]}; got {mask.shape}.")


def measure(
    x: jax.Array, running: Moments, mask: jax.Array | None, momentum: float, axis_name: str | None
) -> tuple[Moments, Moments]:
    """The moments of the examples where ``mask (batch,)`` is true, and the next running ones."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    _require_fitting(mask, x)
    pixels = tuple(range(1, x.ndim - 1))
    kept = jnp.ones(x.shape[0], bool) if mask is None else mask.astype(bool)
    moments = jnp.stack([x.mean(pixels), jnp.square(x).mean(pixels)])
    # A weight of zero would not keep a NaN out.
    sums = jnp.where(kept[:, None], moments, 0).sum(1), kept.sum(dtype=moments.real.dtype)
    if axis_name is not None:
        sums = lax.psum(sums, axis_name)
    mean, square = sums[0] / jnp.maximum(sums[1], 1)
    batch = mean, jnp.maximum(square - mean**2, 0)
    rate = (1 - momentum) * (sums[1] > 0)

    def moved(old: jax.Array, new: jax.Array) -> jax.Array:
        return old + (rate * (new - old)).astype(old.dtype)

    return batch, jax.tree.map(moved, running, batch)


def scale_and_shift(
    moments: Moments, scale: jax.Array, bias: jax.Array, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    mean, var = moments
    scale = scale * lax.rsqrt(var + epsilon)
    return scale, bias - mean * scale
