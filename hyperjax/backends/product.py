"""The hypercomplex product: the table of its backends, the choice of one, and its call."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from hyperjax.backends import autotuning
from hyperjax.backends.base import Backend, Problem, Weights, default_device
from hyperjax.backends.compiled import Depthwise, Native, Panels
from hyperjax.backends.learned import FactoredRule
from hyperjax.backends.tiled import Patches, Winograd
from hyperjax.backends.xla import Block, Unexpanded
from hyperjax.errors import UserError
from hyperjax.native import library
from hyperjax.native.convolution import in_panels
from hyperjax.ops.block import Epilogue
from hyperjax.ops.factors import PRODUCTS
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.ops.sharding import automatic, on_each_share


class _Method(NamedTuple):
    backends: list[type[Backend]]
    is_factored: bool | None  # With None, the backend's cost decides.


# The methods that force a backend. "tuned" times them all.
_FORCED = {
    "block": _Method([Block], False),
    "matmul": _Method([Patches], False),
    "winograd": _Method([Winograd], False),
    "factored": _Method([Patches], True),
    "factored_winograd": _Method([Winograd], True),
    "factored_conv": _Method([Block], True),
    "native": _Method([Native, Depthwise], None),
}
# "auto" finds the cheapest variant in each tier. It takes the first that `wins`, or else `Block`.
_TIERS: list[list[type[Backend]]] = [[Unexpanded], [Native, Depthwise], [Patches, Winograd]]

METHODS = ("auto", "tuned", *_FORCED)
# These leave the definition only on a CPU, where that was measured.
AUTOMATIC = ("auto", "tuned", "native")
_USUAL_BATCH = 32  # Stands for a symbolic one, under `jax.export`.


def require_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    if method == "native" and not library.in_use():
        raise UserError(f"method='native' cannot be used, because {library.why_absent()}.")


def is_native(method: str, dtype: DTypeLike) -> bool:
    """Whether ``method`` takes the compiled kernels for the shapes that they cover."""
    require_method(method)
    return method in AUTOMATIC and library.serves(dtype)


def choose(method: str, problem: Problem) -> Backend:
    """The backend for any method but "tuned". One that cannot serve gives way to "auto"."""
    backend = None if method == "auto" else _forced(method, problem)
    if backend is None:
        best = (_cheapest(tier, problem) for tier in _TIERS)
        backend = next((each for each in best if each and each.wins(problem)), Block())
    return dataclasses.replace(backend, precision=problem.precision)


def _forced(method: str, problem: Problem) -> Backend | None:
    if _FORCED[method].is_factored and problem.has_factorable_rule:
        return FactoredRule()
    return _cheapest(_FORCED[method].backends, problem, _FORCED[method].is_factored)


def _cheapest(
    kinds: Iterable[type[Backend]], problem: Problem, is_factored: bool | None = None
) -> Backend | None:
    algebra = problem.factorable(is_forced=bool(is_factored))
    algebras = [None, algebra] if is_factored is None else [algebra if is_factored else None]
    variants = (v for kind in kinds for each in algebras for v in kind.variants(problem, each))
    return min(variants, key=lambda backend: backend.cost(problem), default=None)


def candidates(problem: Problem) -> list[str]:
    """A method for each distinct backend that is worth timing on the default device."""
    found: dict[Backend | None, str] = {}
    for method, row in _FORCED.items():
        is_safe = problem.factorable() or problem.has_factorable_rule or not row.is_factored
        if is_safe and (method not in AUTOMATIC or default_device().platform == "cpu"):
            found.setdefault(_forced(method, problem), method)
    return [method for backend, method in found.items() if backend]


class Product(NamedTuple):
    """A layer's product with one input, and the backend for it.

    Attributes:
        fallback: The one for other platforms, if ``backend`` is for a CPU alone.
    """

    backend: Backend
    geometry: Geometry
    fallback: Backend | None = None

    @classmethod
    def of(cls, method: str, problem: Problem, *operands: jax.Array) -> "Product":
        """``operands`` are the input, the rule and the kernel, which "tuned" times the like of."""
        require_method(method)
        is_factored = method in _FORCED and _FORCED[method].is_factored
        has_factors = problem.algebra.factorisation if problem.algebra else problem.n in PRODUCTS
        if is_factored and not has_factors:
            raise ValueError(
                f"method={method!r} needs an algebra that has a factorisation, or a learned rule "
                f"of {min(PRODUCTS)} to {max(PRODUCTS)} components."
            )
        block = Block(precision=problem.precision)
        if problem.needs_block or problem.geometry.is_symbolic:  # Tiles need to know the size.
            return cls(block, problem.geometry)
        if not isinstance(problem.batch, int):
            problem = problem._replace(batch=_USUAL_BATCH)
        is_timed_on_cpu = method == "tuned" and default_device().platform == "cpu"
        if method == "tuned":
            method = autotuning.choose(_benchmark(problem, *operands))
        backend = choose(method, problem)
        is_for_cpu = (method in AUTOMATIC or is_timed_on_cpu) and not backend.suits_any_platform
        return cls(backend, problem.geometry, block if is_for_cpu and backend != block else None)

    def prepare(self, rule: jax.Array, kernel: jax.Array) -> Weights:
        """Weights for `apply`. They are made now, and so cannot wait for a program's platform."""
        backend = self.backend
        if self.fallback and default_device().platform != "cpu":
            backend = self.fallback
        return _prepare(rule, kernel, backend, self.geometry)

    @functools.partial(jax.jit, static_argnums=0)
    def multiply(
        self, x: jax.Array, rule: jax.Array, kernel: jax.Array, epilogue: Epilogue
    ) -> jax.Array:
        """`prepare` and `apply` in one."""

        def by(backend: Backend) -> Any:
            return functools.partial(automatic(backend.multiply, -1), geometry=self.geometry)

        def run(examples: Any, weights: Any) -> jax.Array:
            (x, residual), (shift, rule, kernel, scale) = examples, weights
            operands = x, rule, kernel, Epilogue(scale, shift, residual, epilogue.relu)
            if self.fallback is None:
                return by(self.backend)(*operands)
            return lax.platform_dependent(
                *operands, cpu=by(self.backend), default=by(self.fallback)
            )

        weights = epilogue.shift, rule, kernel, epilogue.scale
        return on_each_share(run, (x, epilogue.residual), weights)


@functools.partial(jax.jit, static_argnames=("backend", "geometry"))
def _prepare(rule: jax.Array, kernel: jax.Array, backend: Backend, geometry: Geometry) -> Weights:
    return automatic(backend.prepare, 0)(rule, kernel, geometry=geometry)


@functools.partial(jax.jit, static_argnames="geometry")
def apply(x: jax.Array, weights: Weights, epilogue: Epilogue, geometry: Geometry) -> jax.Array:
    """Multiplies ``x (batch, *size, channels)`` by prepared weights."""
    return automatic(weights.backend.apply, -1)(x, weights, epilogue, geometry=geometry)


def for_loop(method: str, weights: Weights) -> Weights:
    """A dense layer's prepared weights, for a loop that multiplies a few rows by them each turn."""
    old, arrays = weights.backend, weights.arrays
    has_kernels = is_native(method, arrays[0].dtype) and default_device().platform == "cpu"
    if not (has_kernels and type(old) is Patches and old.algebra):
        return weights
    panels = in_panels(jnp.stack(arrays)[:, 0, 0])
    return Weights(panels, weights.n, Panels(old.algebra, precision=old.precision))


def _benchmark(
    problem: Problem, x: jax.Array, rule: jax.Array, kernel: jax.Array
) -> autotuning.Benchmark:
    algebra, geometry = problem.algebra, problem.geometry

    def compute(method: str, precision: Any, x: jax.Array, kernel: jax.Array, *learned: Any) -> Any:
        tensor = jnp.asarray(algebra.rule, rule.dtype) if algebra else learned[0]
        backend = choose(method, problem._replace(dtype=x.dtype, precision=precision))
        return Product(backend, geometry).multiply(x, tensor, kernel, Epilogue())

    parts = [
        algebra.name if algebra else f"learned rule of {problem.n}",
        f"{problem.inputs} to {problem.outputs} channels",
        *([f"{geometry.groups} groups"] if geometry.groups > 1 else []),
        *([" × ".join(map(_describe, geometry.axes))] if geometry.axes else []),
        *([f"mask {problem.mask_shape}"] if problem.mask_shape else []),
    ]
    operands = [x, kernel] if algebra else [x, kernel, rule]
    layer, methods = ", ".join(parts), candidates(problem)
    return autotuning.Benchmark(layer, methods, compute, operands, problem.precision)


def _describe(axis: Axis) -> str:
    unusual = [f"{k} {v}" for k, v in axis._asdict().items() if v != Axis._field_defaults.get(k, v)]
    return "[" + ", ".join([f"{axis.window} of {axis.size}", *unusual]) + "]"
