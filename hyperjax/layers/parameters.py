"""Which parameters a linear layer has, and how they start, for linen and NNX alike.

Each function gets them through ``param(name, draw)``, which gives the parameter of that name, and
first makes it with ``draw(key)`` if the layer is new. Seeded values depend on the order of calls.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import meta
from flax.typing import Dtype

from hyperjax import initializers
from hyperjax.algebra import Algebra, families
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.checks import require_integer, require_multiple
from hyperjax.functional import rules
from hyperjax.functional.rules import Rule
from hyperjax.functional.windows import Window
from hyperjax.ops.sharding import automatic

Param = Callable[[str, Callable[[jax.Array], Any]], jax.Array]
Shape = tuple[int, ...]


class PHMFields(Protocol):
    n: int
    algebra: Algebra | str | None
    learn_rule: bool
    shared_rule: Any
    param_dtype: Dtype


def vectormap_rule(owner: str, param: Param, n: int, learn_mixing: bool, dtype: Dtype) -> Rule:
    require_integer(owner, n=n)
    if not learn_mixing:
        return Rule.of(families.vectormap(n))
    mixing = param("mixing", lambda _: jnp.asarray(families.vectormap_mixing(n), dtype))
    return Rule(rules.vectormap_rule(mixing))


def learned_rule(
    owner: str, param: Param, n: int, algebra: Algebra | str | None, dtype: Dtype
) -> jax.Array:
    """``rule (n, n, n)``, which starts at that of ``algebra``, or else at random."""
    start = _start(owner, n, algebra)
    if start is None:
        return param("rule", lambda key: rules.init_rule(key, n, dtype))
    return param("rule", lambda _: jnp.asarray(start.rule, dtype))


def phm_rule(owner: str, param: Param, layer: PHMFields, shared_class: type) -> Rule:
    """``shared_class`` is the `PHMRule` of the layer's framework."""
    start, shared = _start(owner, layer.n, layer.algebra), layer.shared_rule
    if shared is not None:
        _require_shareable(owner, layer, shared_class)
        start, tensor = _start("PHMRule", shared.n, shared.algebra), shared()
    elif layer.learn_rule:
        tensor = learned_rule(owner, param, layer.n, start, layer.param_dtype)
    elif start is None:
        raise ValueError(f"{owner}: learn_rule=False needs an algebra whose rule to keep.")
    else:
        return Rule.of(start)._replace(form=initializers.uniform)
    return Rule(tensor, None, initializers.uniform, Rule.of(start).gain if start else 1.0)


def kernel_shape(owner: str, n: int, inputs: int, outputs: int, window: Window | None) -> Shape:
    """That of the stored kernel, for so many real channels. A dense layer has no window."""
    step = n * (window.groups if window else 1)
    require_multiple(owner, "input features", inputs, step)
    require_multiple(owner, "output features", outputs, step)
    if window is None:
        return n, inputs // n, outputs // n
    return n, *window.size, *window.stored_channels(inputs // n, outputs // n)


def kernel(
    owner: str,
    param: Param,
    rule: Rule,
    shape: Shape,
    init: initializers.Initializer,
    dtype: Dtype,
    rank: int | None = None,
) -> jax.Array:
    """``kernel`` or, with a rank, the product of ``kernel_left`` and ``kernel_right``."""

    def draw(key: jax.Array) -> Any:
        return initializers.component_kernels(key, init, rule.form, shape, dtype, rule.gain)

    if rank is None:
        return param("kernel", draw)
    require_integer(owner, rank=rank)
    n, outputs = shape[0], shape[-1]
    if rank > (full := min(math.prod(shape[1:-1]), outputs)):
        raise ValueError(
            f"{owner}: rank={rank} exceeds {full}, the full rank of a kernel {shape[1:]}."
        )

    def draw_left(key: jax.Array) -> Any:
        drawn = draw(key)
        left = drawn.value if isinstance(drawn, nn.Partitioned) else meta.unbox(drawn)
        return _partitioned_as(drawn, left[..., :rank], "kernel_left")

    def draw_right(key: jax.Array) -> Any:
        mixture = initializers.random_mixture(key, (rank, n, outputs), dtype)
        return _partitioned_as(jax.eval_shape(draw, key), mixture.swapaxes(0, 1), "kernel_right")

    left, right = param("kernel_left", draw_left), param("kernel_right", draw_right)
    multiply = functools.partial(jnp.einsum, "c...r,cro->c...o", precision="highest")
    return automatic(multiply, -1)(left, right)


def axis_names(name: str, of_kernel: Sequence[Any]) -> tuple[Any, ...]:
    """How the kernel, or its factor ``name``, is split among devices, given the kernel's names."""
    if name == "kernel_left":
        return *of_kernel[:-1], None
    return (of_kernel[0], None, of_kernel[-1]) if name == "kernel_right" else tuple(of_kernel)


def _partitioned_as(kernel: Any, factor: jax.Array, name: str) -> Any:
    """``factor``, with the names that `flax.linen.with_partitioning` gave the kernel's axes."""
    if not isinstance(kernel, nn.Partitioned):
        return factor
    names = (*kernel.names, *[None] * (kernel.value.ndim - len(kernel.names)))
    return kernel.replace(value=factor, names=axis_names(name, names))


def _start(owner: str, n: int, algebra: Algebra | str | None) -> Algebra | None:
    """The algebra at which a rule of ``n`` components starts, if any."""
    require_integer(owner, n=n)
    if algebra is None:
        return None
    start = as_algebra(algebra)
    if start.n != n:
        raise ValueError(f"{owner}: n={n} does not fit {start!r}; pass n={start.n}.")
    return start


def _require_shareable(owner: str, layer: PHMFields, shared_class: type) -> None:
    shared = layer.shared_rule
    if not isinstance(shared, shared_class):
        package = "hj.nnx" if ".nnx." in shared_class.__module__ else "hj"
        raise ValueError(f"{owner}: shared_rule must be an {package}.PHMRule; got {shared!r}.")
    if (n := layer.shared_rule.n) != layer.n:
        raise ValueError(f"{owner}: n={layer.n}, but the shared rule has n={n}.")
    if layer.algebra is not None or not layer.learn_rule:
        raise ValueError(
            f"{owner}: a shared rule leaves no use for algebra={layer.algebra!r} and "
            f"learn_rule={layer.learn_rule}; give the algebra to the PHMRule."
        )
