"""Initialisers whose promise holds for the expanded real kernel, whatever the component count.

>>> hj.QuaternionDense(8, kernel_init=hj.initializers.he()).kernel_init
VarianceScaling(scale=2.0, mode='fan_in')
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax.core import meta
from jax.typing import DTypeLike

__all__ = ["VarianceScaling", "glorot", "he", "lecun"]

Initializer = Callable[..., jax.Array]
# Draws (n, ...) components whose mean square is 1.
Form = Callable[[jax.Array, Sequence[int]], jax.Array]


@dataclasses.dataclass(frozen=True)
class VarianceScaling:
    """Gives the expanded kernel the variance ``scale / fan``, with fans counted in real channels.

    Each layer draws it in its own form: polar for fixed algebras and vectormaps, uniform for PHM.
    Called with a real kernel's shape, it is an ordinary Flax initialiser.

    Attributes:
        scale: The variance times the fan.
        mode: Which fan: "fan_in", "fan_out" or their mean, "fan_avg".

    >>> hj.initializers.VarianceScaling(2.0, "fan_out").variance((3, 3, 8, 16)) == 2 / (9 * 16)
    True
    """

    scale: float
    mode: str = "fan_in"

    def __post_init__(self) -> None:
        if self.mode not in ("fan_in", "fan_out", "fan_avg"):
            raise ValueError(f"mode must be 'fan_in', 'fan_out' or 'fan_avg'; got {self.mode!r}.")
        if not self.scale >= 0:
            raise ValueError(f"scale must not be negative; got {self.scale!r}.")

    def variance(self, shape: Sequence[int]) -> float:
        """The variance of a real kernel ``(*window, in, out)``."""
        *window, inputs, outputs = shape
        channels = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
        return self.scale / (math.prod(window) * channels[self.mode])

    def __call__(
        self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        return _draw(key, normal, tuple(shape), math.sqrt(self.variance(shape)), dtype)


def lecun() -> VarianceScaling:
    """Variance ``1 / fan_in``: the default of every layer.

    >>> hj.initializers.lecun().variance((100, 4))
    0.01
    """
    return VarianceScaling(1.0)


def he() -> VarianceScaling:
    """Variance ``2 / fan_in``.

    >>> hj.initializers.he().variance((100, 4))
    0.02
    """
    return VarianceScaling(2.0)


def glorot() -> VarianceScaling:
    """Variance ``2 / (fan_in + fan_out)``.

    >>> hj.initializers.glorot().variance((96, 4))
    0.02
    """
    return VarianceScaling(1.0, "fan_avg")


# Draws are flat because XLA compiles random bits of a high rank slowly.
def normal(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    return jax.random.normal(key, (math.prod(shape),)).reshape(shape)


def uniform(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    limit = math.sqrt(3)
    return jax.random.uniform(key, (math.prod(shape),), minval=-limit, maxval=limit).reshape(shape)


def polar(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """``modulus · (cos θ + axis · sin θ)``: a chi(n) modulus, a uniform θ, a random unit axis."""
    n = shape[0]
    if n == 1:
        return normal(key, shape)
    # A normal vector's length and direction are independent, so one draw gives all three parts.
    draws = normal(key, (n + 2, *shape[1:]))
    element, phase = draws[:n], draws[n:]

    def norm(x: jax.Array) -> jax.Array:
        return jnp.sqrt(sum(component**2 for component in x))

    cos, sin = phase / norm(phase)
    return norm(element) * jnp.concatenate([cos[None], sin * element[1:] / norm(element[1:])])


# Flax traces an initialiser again in every `apply`, to check shapes. jit caches that trace.
@functools.partial(jax.jit, static_argnames=("form", "shape", "dtype"))
def _draw(
    key: jax.Array, form: Form, shape: tuple[int, ...], deviation: float, dtype: DTypeLike
) -> jax.Array:
    return (form(key, shape) * deviation).astype(dtype)


def component_kernels(
    key: jax.Array,
    init: Initializer,
    form: Form,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    gain: float | jax.Array,
) -> jax.Array:
    """Draws ``(n, *window, in/n, out/n)`` so that the real kernel has the variance of ``init``.

    ``gain`` is the factor by which expanding the components scales their deviation.
    """
    n, *window, inputs, outputs = shape
    real_shape = (*window, n * inputs, n * outputs)
    if isinstance(init, VarianceScaling):
        return _draw(key, form, shape, math.sqrt(init.variance(real_shape)) / gain, dtype)

    def first_block_column(real: jax.Array) -> jax.Array:
        blocks = real[..., :outputs].reshape(*window, n, inputs, outputs)
        return (jnp.moveaxis(blocks, -3, 0) / gain).astype(dtype)

    # Any other initialiser sees the real shape, and so the true fans. It may box its result, as
    # `flax.linen.with_partitioning` does.
    kernel = jax.tree.map(first_block_column, init(key, real_shape, dtype))
    return meta.add_axis(kernel, 0, {meta.PARTITION_NAME: None})


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def random_mixture(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Uniform weights for sums over the first axis, scaled so that the sums keep the variance."""
    weights = uniform(key, shape)
    return (weights * jax.lax.rsqrt(jnp.mean(jnp.sum(weights**2, 0)))).astype(dtype)
