"""Checks of arguments, with messages that name the culprit and the value."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def require_integer(owner: str, least: int = 1, **values: object) -> None:
    """Raises `ValueError` unless each of ``values`` is an integer of at least ``least``."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(
                f"{owner}: {name} must be an integer of at least {least}; got {value!r}."
            )


def require_multiple(owner: str, what: str, count: int, step: int) -> None:
    """Raises `ValueError`, with the nearest valid counts, unless ``step`` divides ``count``."""
    if count < 1 or count % step:
        below = max(count, 0) // step * step
        nearest = f"{below} or {below + step}" if below else f"{step}"
        raise ValueError(
            f"{owner}: {count} {what} are not a positive multiple of {step}; use {nearest}."
        )


def require_real(owner: str, x: Any) -> None:
    """Raises `ValueError` if ``x`` is complex."""
    if np.iscomplexobj(x):
        raise ValueError(
            f"{owner} takes no complex input. Give the real and imaginary parts as channels."
        )


def require_feature_axis(owner: str, x: Any) -> None:
    if jnp.ndim(x) < 1:
        raise ValueError(f"{owner}: the input needs a feature axis; got shape ().")


def require_features(owner: str, x: Any, features: int, n: int = 1) -> None:
    """``x`` must have as many channels as the weights were made for."""
    require_feature_axis(owner, x)
    if x.shape[-1] != features:
        require_multiple(owner, "input features", x.shape[-1], n)
        raise ValueError(f"{owner} takes {features} input features; got shape {x.shape}.")


def result_type(dtype: DTypeLike | None, *arrays: Any) -> jnp.dtype:
    """``dtype`` or, as in Flax, the type of those of ``arrays`` that are not None, made inexact."""
    if dtype is None:
        common = jnp.result_type(*(array for array in arrays if array is not None))
        is_inexact = jnp.issubdtype(common, jnp.inexact)
        return common if is_inexact else jnp.promote_types(common, jnp.float32)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"dtype must be a floating or complex type; got {dtype}.")
    return jnp.result_type(dtype)


def is_below(size: Any, least: int) -> bool:
    """Whether ``size < least``. A symbolic size, under `jax.export`, gets the benefit of doubt."""
    return isinstance(size, numbers.Integral) and int(size) < least


def is_sized(shape: Sequence[Any]) -> bool:
    """Whether no size is zero, or symbolic under `jax.export`."""
    return all(isinstance(size, int) and size > 0 for size in shape)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in sizes)


def is_nnx(kind: Any) -> bool:
    """Whether ``kind`` is a class of NNX modules. It does not load NNX to find out."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(kind, type) and issubclass(kind, nnx.Module)


def checked_one_hot(owner: str, labels: jax.Array, classes: int) -> tuple[jax.Array, jax.Array]:
    """The indicators of ``labels``, and whether each label is a class number.

    One that is not raises `ValueError`. Under `jax.jit` it cannot, so pass on to `nan_unless`.
    """
    present = labels[..., None] == jnp.arange(classes)
    demand = f"{owner}: labels must be class numbers from 0 to {classes - 1}"
    return present, _checked(present.any(-1), labels, demand)


def checked_indicators(owner: str, labels: jax.Array) -> jax.Array:
    """Whether each row of ``labels`` lies in [0, 1]."""
    valid = (labels >= 0) & (labels <= 1)
    return _checked(valid, labels, f"{owner}: indicators must lie in [0, 1]").all(-1)


def nan_unless(valid: jax.Array, results: jax.Array) -> jax.Array:
    """``results``, with NaN for each example that is not ``valid``."""
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, results.ndim)), results, jnp.nan)


def _checked(valid: jax.Array, labels: jax.Array, demand: str) -> jax.Array:
    if not isinstance(valid, jax.core.Tracer) and not valid.all():
        raise ValueError(f"{demand}; got {jax.device_get(labels)[~jax.device_get(valid)][0]}.")
    return valid
