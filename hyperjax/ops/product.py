"""The one hypercomplex product: `prepare` works on the weights, and `apply` on the input."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from hyperjax.algebra import Algebra
from hyperjax.ops import block, native_few_rows, native_product, outliers, tile_matmul
from hyperjax.ops.finish import Finish
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.native_convolution import Convolution
from hyperjax.ops.plan import Plan, chunk_count, is_native
from hyperjax.ops.sharding import automatic, on_each_share
from hyperjax.ops.winograd import Tiling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """A kernel in the form that its plan multiplies by. It serves any batch and image size.

    ``arrays`` holds one real kernel, or one for each product of a factorisation. Winograd's
    method adds the kernel that they came from, for an input with outliers, or keeps that alone if
    it is used once. The native path keeps the kernel and the rule, and expands them in the cache:
    reading the result is slower. An unexpanded plan keeps them too.
    """

    arrays: list[jax.Array]
    scale: jax.Array | None
    n: int = dataclasses.field(metadata={"static": True})
    plan: Plan = dataclasses.field(metadata={"static": True})

    def serve(self, x: jax.Array, geometry: Geometry) -> bool:
        """Whether `apply` can multiply ``x`` by these, which were made for another input."""
        if 0 in x.shape:  # Only the block kernel takes an input with nothing in it.
            return False
        if self.plan.tiles is None:
            return x.dtype == self.arrays[0].dtype
        return not (geometry.is_symbolic or jnp.iscomplexobj(x))

    def for_loop(self) -> "Weights":
        """A dense layer's weights, for many products with a few rows. XLA packs them for each."""
        is_factored = self.plan.cpu_only and self.plan.factored and self.plan.tiles == ()
        if not (is_factored and is_native("auto", self.arrays[0].dtype)):
            return self
        arrays = native_few_rows.in_panels(jnp.stack(self.arrays)[:, 0, 0])
        return dataclasses.replace(self, arrays=arrays, plan=self.plan._replace(in_panels=True))


@functools.partial(jax.jit, static_argnames=("geometry", "plan", "precision"))
def multiply(
    x: jax.Array,
    rule: ArrayLike,
    kernel: jax.Array,
    scale: jax.Array | None,
    finish: Finish,
    geometry: Geometry,
    plan: Plan,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`prepare`, then `apply`."""

    def following(plan: Plan) -> Callable[..., jax.Array]:
        def both(x: jax.Array, finish: Finish, *operands: Any) -> jax.Array:
            weights = functools.partial(_prepare, geometry=geometry, plan=plan, once=True)(
                *operands
            )
            return _apply(x, weights, finish, geometry, precision)

        if plan.tiles is None:
            return automatic(both, -1)
        # Tiles and transformed weights are several times the size of x and the kernel, and making
        # them again in the backward pass is cheaper than keeping them.
        return jax.checkpoint(automatic(both, -1), prevent_cse=False)

    def run(examples: Any, weights: Any) -> jax.Array:
        (x, residual), (shift, *factors) = examples, weights
        operands = x, Finish(shift, residual, finish.relu), *factors
        if plan.cpu_only and not plan.native:  # A native operation has the block kernel within it.
            return lax.platform_dependent(*operands, cpu=following(plan), default=following(Plan()))
        return following(plan)(*operands)

    return on_each_share(run, (x, finish.residual), (finish.shift, rule, kernel, scale))


@functools.partial(jax.jit, static_argnames=("geometry", "plan"))
def prepare(rule: ArrayLike, kernel: jax.Array, geometry: Geometry, plan: Plan) -> Weights:
    """Expands or transforms ``kernel (n, *window, in/n, out/n)``."""
    expand = functools.partial(_prepare, geometry=geometry, plan=plan)
    return automatic(expand, 0)(rule, kernel, None)


def _prepare(
    rule: ArrayLike,
    kernel: jax.Array,
    scale: jax.Array | None,
    geometry: Geometry,
    plan: Plan,
    once: bool = False,
) -> Weights:
    n, groups = len(kernel), geometry.groups
    if plan.native or plan.unexpanded:
        return Weights([kernel] if plan.factored else [kernel, jnp.asarray(rule)], scale, n, plan)
    if plan.tiles is not None:
        # The transforms amplify rounding too much for half precision.
        kernel = kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32))
    # The components of a factorisation share their weights, so its scale waits for the output.
    if not plan.factored:
        real = block.block_kernel(rule, kernel, groups)
        if scale is not None:
            real = (real * block.swap_channel_blocks(scale, n, groups)).astype(kernel.dtype)
        kernel, scale = real[None], None
    if plan.tiles is None:
        return Weights(_real_kernels(kernel, plan.factored), scale, n, plan)
    if plan.is_winograd and once:  # Made just before their use, the matrices stay in the cache.
        return Weights([kernel], scale, n, plan)
    matrices = _Tiled.of(geometry, plan).matrices(kernel)
    return Weights([*matrices, kernel] if plan.is_winograd else matrices, scale, n, plan)


def _real_kernels(kernel: jax.Array, factored: Algebra | None) -> list[jax.Array]:
    if factored and factored.factorisation:
        return _combine(factored.factorisation.weights, jnp.unstack(kernel))
    return [kernel[0]]


@functools.partial(jax.jit, static_argnames=("geometry", "precision"))
def apply(
    x: jax.Array,
    weights: Weights,
    finish: Finish,
    geometry: Geometry,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """Multiplies ``x (batch, *size, channels)`` by prepared weights."""
    run = functools.partial(_apply, geometry=geometry, precision=precision)
    return automatic(run, -1)(x, weights, finish)


def _apply(
    x: jax.Array, weights: Weights, finish: Finish, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    plan, shape = weights.plan, weights.arrays[0].shape
    if not plan.native:
        return finish(_unfinished(x, weights, geometry, precision))
    convolution = Convolution(geometry, plan.factored, shape, precision, plan.largest_tile)
    return native_product.convolve(x, weights.arrays, weights.scale, finish, convolution)


def _unfinished(
    x: jax.Array, weights: Weights, geometry: Geometry, precision: lax.PrecisionLike
) -> jax.Array:
    plan, groups = weights.plan, geometry.groups
    # A block kernel wants each group's channels together. A factorisation wants components apart.
    mixed = 1 if plan.factored else weights.n
    x = block.swap_channel_blocks(x, mixed, groups)
    if plan.unexpanded:
        y = _unexpanded(x, weights, precision)
    elif plan.in_panels and plan.factored:
        y = native_few_rows.multiply(x, weights.arrays, plan.factored, precision)
    elif plan.tiles is None and plan.factored:
        by_kernel = functools.partial(
            block.real_convolution, geometry=geometry, precision=precision
        )
        y = _by_factorisation(by_kernel, x, weights.arrays, plan.factored, -1)
    elif plan.tiles is None:
        y = block.real_convolution(x, weights.arrays[0], geometry, precision)
    else:
        tiled, wide = _Tiled.of(geometry, plan, precision), x.astype(weights.arrays[0].dtype)
        if plan.is_winograd:
            y = outliers.guarded(tiled, wide, weights.arrays[:-1], weights.arrays[-1])
        else:
            y = tiled(wide, weights.arrays)
    y = block.swap_channel_blocks(y, groups, mixed)
    return (y if weights.scale is None else y * weights.scale).astype(x.dtype)


def _unexpanded(x: jax.Array, weights: Weights, precision: lax.PrecisionLike) -> jax.Array:
    """``y[o] = Σ_c (Σ_i rule[c][o][i] · x[i]) @ kernel[c]``, for ``x (batch, channels)``.

    It has the block kernel's arithmetic, but reads ``1 / n`` as many weights, and writes none.
    """
    kernel, rule = weights.arrays
    n, inputs, outputs = kernel.shape
    parts = x.reshape(x.shape[0], n, inputs)
    terms = (rule[:, :, i].T[:, :, None] * parts[:, i, None, None] for i in range(n))
    mixed = functools.reduce(jnp.add, terms).astype(x.dtype).reshape(x.shape[0] * n, n * inputs)
    y = jnp.matmul(mixed, kernel.reshape(n * inputs, outputs), precision=precision)
    return y.reshape(x.shape[0], n * outputs)


@dataclasses.dataclass(frozen=True)
class _Tiled:
    """A convolution by `tile_matmul`."""

    tilings: tuple[Tiling, ...]
    groups: int
    factored: Algebra | None
    precision: lax.PrecisionLike

    @classmethod
    def of(cls, geometry: Geometry, plan: Plan, precision: lax.PrecisionLike = None) -> "_Tiled":
        assert plan.tiles is not None
        tilings = tuple(map(Tiling, geometry.axes, plan.tiles))
        return cls(tilings, geometry.groups, plan.factored, precision)

    def patches(self) -> "_Tiled":
        return dataclasses.replace(self, tilings=tuple(Tiling(t.axis, 1) for t in self.tilings))

    def matrices(self, kernel: jax.Array) -> list[jax.Array]:
        kernels = _real_kernels(kernel, self.factored)
        return [tile_matmul.tile_matrices(real, self.tilings, self.groups) for real in kernels]

    def __call__(self, x: jax.Array, matrices: Sequence[jax.Array]) -> jax.Array:
        apart = self.factored.n if self.factored else 1
        matmul = functools.partial(jnp.matmul, precision=self.precision)

        def convolve(x: jax.Array) -> jax.Array:
            tiles = tile_matmul.to_tiles(x, self.tilings, apart * self.groups)
            if self.factored:
                products = _by_factorisation(matmul, tiles, matrices, self.factored, 1)
            else:
                products = matmul(tiles, matrices[0])
            return tile_matmul.to_pixels(products, self.tilings)

        shapes = [each.shape for each in matrices]
        return _in_chunks(convolve, x, chunk_count(x.shape[0], shapes, self.tilings))


def _by_factorisation(
    multiply: Callable[..., jax.Array],
    x: jax.Array,
    kernels: Sequence[jax.Array],
    algebra: Algebra,
    axis: int,
) -> jax.Array:
    """One real product for each of the ``kernels``. The components lie along ``axis``."""
    assert algebra.factorisation
    inputs = _combine(algebra.factorisation.inputs, jnp.split(x, algebra.n, axis))
    # Unlike one batched product, these run side by side and keep their weights in cache.
    products = list(map(multiply, inputs, kernels))
    return jnp.concatenate(_combine(algebra.factorisation.outputs, products), axis)


def _combine(matrix: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
    """``matrix @ parts``, without the terms that are zero."""
    zero = jnp.zeros_like(parts[0])
    return [
        sum((c * part for c, part in zip(row, parts, strict=True) if c), zero)
        for row in matrix.tolist()
    ]


def _in_chunks(function: Callable[[jax.Array], jax.Array], x: jax.Array, chunks: int) -> jax.Array:
    if chunks == 1:
        return function(x)
    batch = x.shape[0]
    x = jnp.pad(x, [(0, -batch % chunks)] + [(0, 0)] * (x.ndim - 1))
    y = lax.map(jax.checkpoint(function, prevent_cse=False), x.reshape(chunks, -1, *x.shape[1:]))
    return y.reshape(-1, *y.shape[2:])[:batch]
