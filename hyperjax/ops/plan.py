"""Chooses how a product is computed, from its shapes and the platform."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from hyperjax.algebra import REAL, Algebra
from hyperjax.algebra.core import has_independent_parts, mixes_independent_parts
from hyperjax.errors import UserError
from hyperjax.native import library
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.ops.native_layout import LOCAL_TILE, folded_runs
from hyperjax.ops.winograd import MOST_POINTS, Tiling

METHODS = (
    "auto",
    "tuned",
    "block",
    "native",
    "matmul",
    "winograd",
    "factored",
    "factored_winograd",
    "factored_conv",
)
# These choose for themselves, and leave the definition only on a CPU, where that was measured.
AUTOMATIC = ("auto", "tuned", "native")

# The cost model counts in multiply-adds of a large matrix product. These were fitted on a CPU.
_MOVE_COST = 25  # of writing an element and reading it again
_SMALL_MATMUL = 2**23  # multiply-adds up to which XLA leaves a batched product on one core
_SMALL_MATMUL_COST = 1.7
_USUAL_BATCH = 32
# In the native kernels: the floats in a vector, and what it costs, in multiply-adds of vectors, to
# make one of a factorisation's operands.
_LANES, _SPREAD_COST = 16, 4
# XLA is faster for a rule of more components, and for a large matrix that meets only a few rows.
_MOST_NATIVE_COMPONENTS = 8
_LARGE_KERNEL, _LEAST_NATIVE_ROWS = 128 * 128, 256
# The transforms grow with the square of a window, and a thin layer's input is copied for each run
# of its taps. Beyond these, XLA's convolution is about as fast, and starts much sooner.
_LONGEST_WINDOW, _MOST_TAPS, _MOST_FOLDED_RUNS = 128, 512, 8
# How many times smaller than the block kernel the expanded input must be, to take its place.
_UNEXPANDED_MARGIN = 4
# The batch goes through in chunks whose tiles are about this large, so that they stay in cache.
_CHUNK_ELEMENTS = 2**22
# A chunk is at least one example. XLA's convolution takes one with more tiles than this.
_MOST_TILE_ELEMENTS = 2**25


class Plan(NamedTuple):
    """How to compute a product.

    Attributes:
        tiles: Outputs in a tile along each axis, or None for XLA's own convolution.
        factored: The algebra whose factorisation replaces the block kernel, if any.
        native: Whether the compiled kernels serve. They choose their own tiles.
        cpu_only: Whether other platforms take the block kernel instead.
        unexpanded: Whether a dense layer applies its rule to the input, and not to the kernel.
        in_panels: Whether a dense layer's factorised weights are laid out for a loop's kernel.
        largest_tile: The most outputs along an axis that the compiled kernels may choose.
    """

    tiles: tuple[int, ...] | None = None
    factored: Algebra | None = None
    native: bool = False
    cpu_only: bool = False
    unexpanded: bool = False
    in_panels: bool = False
    largest_tile: int = MOST_POINTS

    @property
    def is_winograd(self) -> bool:
        """Whether this is a JAX path whose tiles have several outputs."""
        return any(tile > 1 for tile in self.tiles or ())

    def for_default_device(self) -> "Plan":
        """The plan for weights that are made now, and so cannot wait for a program's platform."""
        return self if default_device().platform == "cpu" or not self.cpu_only else Plan()


def default_device() -> Any:
    """The device on which this process puts new arrays."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


class Problem(NamedTuple):
    """All that the choice depends on. ``inputs`` and ``outputs`` are real channels in a group.

    ``mask_shape`` is that of the mask by which the kernel was multiplied, with a component axis.
    """

    batch: int
    inputs: int
    outputs: int
    geometry: Geometry
    algebra: Algebra | None
    n: int
    dtype: DTypeLike
    mask_shape: tuple[int, ...] | None = None


def require_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    if method == "native" and not library.in_use():
        raise UserError(f"method='native' cannot be used, because {library.why_absent()}.")


def is_native(method: str, dtype: DTypeLike) -> bool:
    """Whether ``method`` takes the compiled kernels for the shapes that they cover."""
    require_method(method)
    fits_float32 = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize <= 4
    return method in AUTOMATIC and fits_float32 and library.in_use() is not None


def choose(method: str, problem: Problem) -> Plan:
    """The cheapest plan that ``method`` allows. "tuned" has been replaced by its choice."""
    native = is_native(method, problem.dtype)
    if method == "block" or problem.geometry.is_symbolic:  # Tiles need to know the size.
        return Plan()
    if "factored" in method and not (problem.algebra and problem.algebra.factorisation):
        raise ValueError(f"method={method!r} needs a fixed algebra that has a factorisation.")
    if not isinstance(problem.batch, int):  # A symbolic size, under jax.export.
        problem = problem._replace(batch=_USUAL_BATCH)
    largest_tile = _largest_tile(problem)
    if not _may_factorise(method, problem):
        problem = problem._replace(algebra=None)
    axes = problem.geometry.axes
    algebra = problem.algebra if problem.algebra and problem.algebra.factorisation else None
    is_long = problem.geometry.taps > _MOST_TAPS or any(a.window > _LONGEST_WINDOW for a in axes)
    if method in AUTOMATIC and is_long:
        return Plan()
    if method == "auto" and algebra is None and _unexpanded_wins(problem):
        return Plan(unexpanded=True, cpu_only=True)
    is_undilated = all(axis.dilation == axis.input_dilation == 1 for axis in axes)
    if native and len(axes) <= 2 and problem.geometry.groups == 1 and is_undilated:
        if any(len(folded_runs(a, problem.inputs // problem.n)) > _MOST_FOLDED_RUNS for a in axes):
            return Plan()
        factored = _native_algebra(problem)
        plan = Plan(factored=factored, native=True, cpu_only=True, largest_tile=largest_tile)
        if method == "native" or _native_wins(plan, problem):
            return plan
    if method == "factored_conv":
        return Plan(factored=algebra)

    if method in AUTOMATIC:
        if problem.geometry.groups > 1 or any(axis.input_dilation > 1 for axis in axes):
            return Plan()  # Patches would be too thin, or mostly zeros.
        sizes, algebras = [1, 2, 3, 4], [None, algebra]
    else:
        sizes = [2, 3, 4] if "winograd" in method else [1]
        algebras = [algebra if "factored" in method else None]
    if largest_tile <= LOCAL_TILE:
        sizes = [1]  # XLA multiplies by a transform's zeros too, so a NaN would pass any other.
    plans = [
        Plan(tuple(_tile(axis, size) for axis in axes), factored, cpu_only=method in AUTOMATIC)
        for size in sizes
        for factored in algebras
    ]
    if method in AUTOMATIC:
        plans = [plan for plan in plans if _tile_elements(plan, problem) <= _MOST_TILE_ELEMENTS]
    return min(plans, key=lambda plan: _cost(plan, problem), default=Plan())


def candidates(problem: Problem) -> list[str]:
    """A method for each distinct plan that is worth timing on the default device."""
    methods = ["block", "matmul", "winograd"]
    if problem.algebra and problem.algebra.factorisation and _may_factorise("auto", problem):
        methods += ["factored", "factored_winograd", "factored_conv"]
    if has_native_device(problem.dtype) and choose("native", problem).native:
        methods.append("native")
    plans = [choose(method, problem) for method in methods]
    return [method for i, method in enumerate(methods) if plans[i] not in plans[:i]]


def has_native_device(dtype: DTypeLike) -> bool:
    return is_native("auto", dtype) and default_device().platform == "cpu"


def _may_factorise(method: str, problem: Problem) -> bool:
    """A factorisation adds components up, so it cannot keep them apart as a mask or a rule may."""
    if problem.mask_shape and problem.mask_shape[0] > 1:
        return False
    return "factored" in method or not (
        problem.algebra and mixes_independent_parts(problem.algebra)
    )


def _largest_tile(problem: Problem) -> int:
    """Winograd's method adds pixels up, and a masked one never quite cancels again.

    Tiles beyond `LOCAL_TILE` are given up when the largest of a pixel's channels is an outlier.
    That would let the future decide how the past is rounded, and one part of a dual number hide
    an outlier in the other.
    """
    if problem.mask_shape:
        return 1
    has_parts = problem.algebra and has_independent_parts(problem.algebra)
    return LOCAL_TILE if has_parts or problem.geometry.may_be_causal else MOST_POINTS


def _unexpanded_wins(problem: Problem) -> bool:
    """For a large matrix and a few rows, it is cheaper to expand the rows ``n`` times."""
    if problem.geometry.axes or not 1 < problem.n <= _MOST_NATIVE_COMPONENTS:
        return False
    is_large = problem.inputs * problem.outputs >= _LARGE_KERNEL
    return is_large and _UNEXPANDED_MARGIN * problem.n * problem.batch <= problem.outputs


def _native_wins(plan: Plan, problem: Problem) -> bool:
    if plan.factored is None:
        return problem.n <= _MOST_NATIVE_COMPONENTS
    if problem.geometry.taps > 1 or problem.inputs * problem.outputs < _LARGE_KERNEL:
        return True
    return problem.batch * math.prod(problem.geometry.outputs) >= _LEAST_NATIVE_ROWS


def _native_algebra(problem: Problem) -> Algebra | None:
    """The algebra to multiply by, or None where its block kernel is cheaper: in a thin layer."""
    algebra = problem.algebra
    if algebra is None or algebra.factorisation is None:
        return algebra if algebra == REAL else None
    n, products = algebra.factorisation.outputs.shape

    def vectors(channels: int) -> int:
        return math.ceil(channels / _LANES)

    inputs, outputs = problem.inputs // n, problem.outputs // n
    each = inputs * vectors(outputs) + _SPREAD_COST * (vectors(inputs) + vectors(outputs))
    return algebra if products * each < problem.inputs * vectors(problem.outputs) else None


def _tile(axis: Axis, size: int) -> int:
    """The largest tile up to ``size`` that is exact enough, or 1 where Winograd does not apply."""
    taps = math.ceil(axis.window / axis.stride)
    if taps == 1 or axis.dilation > 1:
        return 1
    return max(1, min(size, MOST_POINTS - taps + 1))


def _tile_elements(plan: Plan, problem: Problem) -> int:
    """For one example."""
    tilings = map(Tiling, problem.geometry.axes, plan.tiles or ())
    return problem.inputs * math.prod(each.points * each.tiles * each.folded for each in tilings)


def _cost(plan: Plan, problem: Problem) -> float:
    assert plan.tiles is not None
    tilings = list(map(Tiling, problem.geometry.axes, plan.tiles))
    points = math.prod(tiling.points for tiling in tilings)
    rows = problem.batch * math.prod(tiling.tiles for tiling in tilings)
    n = products = 1
    if plan.factored and plan.factored.factorisation:
        n, products = plan.factored.factorisation.outputs.shape
    depth = math.prod(tiling.folded for tiling in tilings) * problem.inputs // n
    width = problem.outputs // n

    matmul = rows * depth * width
    each = matmul * _slowness(matmul, points, products)
    each += _MOVE_COST * (rows * depth + rows * width + 2 * depth * width)
    if points > 1:
        each += rows * depth * (points + _MOVE_COST)
        each += rows * width * (math.prod(plan.tiles) + _MOVE_COST)
    cost = points * products * each
    if plan.factored:
        pixels = math.prod(axis.size for axis in problem.geometry.axes)
        moved = pixels * problem.inputs + math.prod(problem.geometry.outputs) * problem.outputs
        cost += _MOVE_COST * problem.batch * moved * (1 + products / n)
    return cost


def _slowness(multiply_adds: int, points: int, products: int) -> float:
    """The time that a multiply-add takes, in ``products`` batches of ``points`` matrix products."""
    is_on_one_core = multiply_adds <= _SMALL_MATMUL and points > 1 and products == 1
    return _SMALL_MATMUL_COST if is_on_one_core else 1


def chunk_count(batch: int, matrices: Sequence[tuple[int, ...]], tilings: Sequence[Tiling]) -> int:
    """Into how many parts to cut the batch, given the shapes of the tile matrices."""
    points, groups, depth, width = matrices[0]
    is_one_matmul = len(matrices) == 1 and all(tiling.axis.window == 1 for tiling in tilings)
    if is_one_matmul or not isinstance(batch, int):
        return 1
    tiles = math.prod(tiling.tiles for tiling in tilings)
    size = len(matrices) * points * groups * batch * tiles * max(depth, width)
    # Every chunk reads all the weights, so it should be well larger than they are.
    target = max(_CHUNK_ELEMENTS, 2 * sum(map(math.prod, matrices)))
    usual = max(1, min(batch, math.ceil(size / target)))

    def cost(chunks: int) -> tuple[float, bool, int]:
        images = math.ceil(batch / chunks)  # The last chunk is padded.
        slowness = _slowness(images * tiles * depth * width, points, len(matrices))
        return chunks * images * slowness, chunks < usual, abs(chunks - usual)

    return min(range(math.ceil(usual / 2), 2 * usual), key=cost)
