"""The backends that cut a convolution into tiles, and multiply those as matrices, in JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.algebra import Algebra
from hyperjax.backends.base import Backend, Problem, Weights
from hyperjax.backends.xla import Block
from hyperjax.native.primitive import Arrays, Bilinear
from hyperjax.ops import winograd
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.ops.winograd import LOCAL_TILE, MOST_POINTS, Tiling

# The cost model counts in multiply-adds of a large matrix product. These were fitted on a CPU.
_MOVE_COST = 25  # of writing an element and reading it again
_SMALL_MATMUL = 2**23  # multiply-adds up to which XLA leaves a batched product on one core
_SMALL_MATMUL_COST = 1.7
# The batch goes through in chunks whose tiles are about this large, so that they stay in cache.
_CHUNK_ELEMENTS = 2**22
# A chunk is at least one example. XLA's convolution takes one with more tiles than this.
_MOST_TILE_ELEMENTS = 2**25


class Patches(Block):
    """One matrix product, whose rows are the windows. A dense layer is its simplest case."""

    def tilings(self, geometry: Geometry) -> tuple[Tiling, ...]:
        return tuple(Tiling(axis, 1) for axis in geometry.axes)

    def cost(self, problem: Problem) -> float:
        """In multiply-adds, with the traffic to memory. It is infinite if the tiles do not fit."""
        tilings = self.tilings(problem.geometry)
        points = math.prod(tiling.points for tiling in tilings)
        tiles = math.prod(tiling.tiles for tiling in tilings)
        channels = math.prod(tiling.folded for tiling in tilings) * problem.inputs
        if points * tiles * channels > _MOST_TILE_ELEMENTS:
            return math.inf
        n, products = self.factorisation.outputs.shape if self.factorisation else (1, 1)
        rows, depth, width = problem.batch * tiles, channels // n, problem.outputs // n

        matmul = rows * depth * width
        each = matmul * _slowness(matmul, points, products)
        each += _MOVE_COST * (rows * depth + rows * width + 2 * depth * width)
        if points > 1:
            each += rows * depth * (points + _MOVE_COST)
            each += rows * width * (math.prod(tiling.tile for tiling in tilings) + _MOVE_COST)
        cost = points * products * each
        if self.factorisation:
            pixels = math.prod(axis.size for axis in problem.geometry.axes)
            moved = pixels * problem.inputs + math.prod(problem.geometry.outputs) * problem.outputs
            cost += _MOVE_COST * problem.batch * moved * (1 + products / n)
        return cost

    def wins(self, problem: Problem) -> bool:
        geometry = problem.geometry
        if geometry.groups > 1 or any(axis.input_dilation > 1 for axis in geometry.axes):
            return False  # Patches would be too thin, or mostly zeros.
        return not problem.has_long_window and self.cost(problem) < math.inf

    def accepts(self, x: jax.Array, weights: Weights, geometry: Geometry) -> bool:
        return not (geometry.is_symbolic or jnp.iscomplexobj(x))

    def multiply(self, *operands: Any, **static: Any) -> jax.Array:
        # Tiles and transformed weights are several times the size of x and the kernel, and making
        # them again in the backward pass is cheaper than keeping them.
        multiply = functools.partial(super().multiply, **static)
        return jax.checkpoint(multiply, prevent_cse=False)(*operands)

    def expand(self, rule: jax.Array, kernel: jax.Array, groups: int) -> jax.Array:
        # The transforms amplify rounding too much for half precision.
        wide = jnp.promote_types(kernel.dtype, jnp.float32)
        return super().expand(rule, kernel.astype(wide), groups)

    def arrange(
        self, kernel: jax.Array, geometry: Geometry, is_used_once: bool = False
    ) -> list[jax.Array]:
        tilings, kernels = self.tilings(geometry), super().arrange(kernel, geometry)
        return [winograd.tile_matrices(real, tilings, geometry.groups) for real in kernels]

    def convolve(self, x: jax.Array, arrays: Arrays, geometry: Geometry) -> jax.Array:
        tilings, apart = self.tilings(geometry), self.algebra.n if self.algebra else 1
        matmul = functools.partial(jnp.matmul, precision=self.precision)

        def of_chunk(x: jax.Array) -> jax.Array:
            tiles = winograd.to_tiles(x, tilings, apart * geometry.groups)
            return winograd.to_pixels(self.sum_of_products(matmul, tiles, arrays, 1), tilings)

        chunks = _chunk_count(x.shape[0], [each.shape for each in arrays], tilings)
        return _in_chunks(of_chunk, x.astype(arrays[0].dtype), chunks)


@dataclasses.dataclass(frozen=True)
class Winograd(Patches):
    """Tiles of several outputs, which share their multiplications.

    Each output is a sum over all its tile's pixels, in which those outside its window cancel, but
    for their rounding errors. So an input with an outlier takes `Patches`, as does a kernel with a
    masked tap, and the weights end with the kernel that they came from. ``kernels/outliers.cc``
    does the same for the native backend.

    Attributes:
        tiles: The outputs in a tile, along each axis.
    """

    tiles: tuple[int, ...] = ()

    @classmethod
    def variants(cls, problem: Problem, algebra: Algebra | None) -> Sequence[Backend]:
        # XLA multiplies by a transform's zeros too, so a NaN would pass even a local tile.
        sizes = [1] if problem.largest_tile <= LOCAL_TILE else [4, 3, 2]
        options = [tuple(_tile(axis, size) for axis in problem.geometry.axes) for size in sizes]
        return [cls(algebra, t) if math.prod(t) > 1 else Patches(algebra) for t in options]

    def tilings(self, geometry: Geometry) -> tuple[Tiling, ...]:
        return tuple(map(Tiling, geometry.axes, self.tiles))

    def arrange(
        self, kernel: jax.Array, geometry: Geometry, is_used_once: bool = False
    ) -> list[jax.Array]:
        # Made just before their use, the matrices stay in the cache.
        return [kernel] if is_used_once else [*super().arrange(kernel, geometry), kernel]

    def convolve(self, x: jax.Array, arrays: Arrays, geometry: Geometry) -> jax.Array:
        kernel, shapes = arrays[-1], tuple(array.shape for array in arrays)
        output = (*geometry.outputs, len(kernel) * kernel.shape[-1])
        guarded = _Guarded("output", x.shape[1:], output, shapes, self, geometry)
        return guarded(x.astype(kernel.dtype), *arrays)[0]


@dataclasses.dataclass(frozen=True)
class _Guarded(Bilinear):
    """By tiles or by patches. A gradient has outliers of its own, so each decides for itself."""

    backend: Winograd
    geometry: Geometry

    def portable(self, *operands: jax.Array) -> Arrays:
        def by(backend: Patches, is_prepared: bool, *operands: jax.Array) -> Arrays:
            def product(x: jax.Array, arrays: Arrays) -> jax.Array:
                *matrices, kernel = arrays
                if not is_prepared:
                    matrices = Patches.arrange(backend, kernel, self.geometry)
                return Patches.convolve(backend, x, matrices, self.geometry)

            # `jax.linear_transpose` cannot tell that the loop over chunks is linear.
            return self.derive(product, operands, lambda f, *zeros: jax.vjp(f, *zeros)[1])

        by_tiles = functools.partial(by, self.backend, len(self.weight_shapes) > 1)
        patches = Patches(self.backend.algebra, precision=self.backend.precision)
        by_patches = functools.partial(by, patches, False)
        tilings = self.backend.tilings(self.geometry)
        takes_tiles = winograd.is_even(operands[0], tilings, self.wanted == "input")
        if self.wanted != "weights":
            takes_tiles &= ~winograd.has_masked_tap(operands[-1])
        return lax.cond(takes_tiles, by_tiles, by_patches, *operands)


def _tile(axis: Axis, size: int) -> int:
    """The largest tile up to ``size`` that is exact enough, or 1 where Winograd does not apply."""
    taps = math.ceil(axis.window / axis.stride)
    if taps == 1 or axis.dilation > 1:
        return 1
    return max(1, min(size, MOST_POINTS - taps + 1))


def _slowness(multiply_adds: int, points: int, products: int) -> float:
    """The time that a multiply-add takes, in ``products`` batches of ``points`` matrix products."""
    is_on_one_core = multiply_adds <= _SMALL_MATMUL and points > 1 and products == 1
    return _SMALL_MATMUL_COST if is_on_one_core else 1


def _chunk_count(batch: int, matrices: Sequence[tuple[int, ...]], tilings: Sequence[Tiling]) -> int:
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


def _in_chunks(function: Callable[[jax.Array], jax.Array], x: jax.Array, chunks: int) -> jax.Array:
    if chunks == 1:
        return function(x)
    batch = x.shape[0]
    x = jnp.pad(x, [(0, -batch % chunks)] + [(0, 0)] * (x.ndim - 1))
    y = lax.map(jax.checkpoint(function, prevent_cse=False), x.reshape(chunks, -1, *x.shape[1:]))
    return y.reshape(-1, *y.shape[2:])[:batch]
