"""The JAX primitive behind every native kernel, and the kinds of operation that it binds.

An `Operation` has two implementations. Which of them runs is decided last, when a program is
lowered, so that one traced function serves a CPU, a GPU and `jax.export`. `Bilinear` and `Weighted`
add derivatives that are operations too.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from hyperjax.checks import is_sized
from hyperjax.native.library import varying_alike

Arrays = Sequence[jax.Array]
# None stands for zeros.
Tangents = Sequence[jax.Array | None]
Shape = tuple[int, ...]


class Operation(abc.ABC):
    """A function of arrays. It must be hashable."""

    @abc.abstractmethod
    def portable(self, *operands: jax.Array) -> Arrays:
        """The definition, in JAX."""

    def native(self, *operands: jax.Array) -> Arrays:
        """The same values, from a kernel if there is one."""
        return self.portable(*operands)

    @abc.abstractmethod
    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        """The shapes of the results."""

    def dtypes(self, *operands: jnp.dtype) -> Sequence[jnp.dtype]:
        """The types of the results."""
        return [operands[0]] * len(self.by_example[1])

    @property
    @abc.abstractmethod
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        """Which operands and results have a batch axis first. Other results are sums over it."""

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        """The results and their tangents."""
        return jvp_of(self.portable, operands, tangents)

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        """The cotangents of the operands that are None, in which the results are linear."""
        raise NotImplementedError(f"{self} is not linear.")

    def __call__(self, *operands: jax.Array) -> Arrays:
        results = _primitive.bind(*varying_alike(operands), operation=self)
        # `checkify` looks for NaN only after JAX's own arithmetic. XLA removes this product.
        return [result * 1 for result in results]


@dataclasses.dataclass(frozen=True)
class Bilinear(Operation):
    """A product that is linear in its images and in its weights, or one of its two gradients.

    ``Σ gradient · product(x, weights)`` is one scalar, linear in each of the three, and each value
    of ``wanted`` is its derivative by one of them. So these are each other's transposes, and give
    derivatives of every order:

    - "output" from ``(x, *weights)``
    - "input" from ``(gradient, *weights)``
    - "weights" from ``(x, gradient)``

    The shapes of the input and the output are those of one example.
    """

    wanted: str
    input_shape: Shape
    output_shape: Shape
    weight_shapes: tuple[Shape, ...]

    def derive(
        self,
        product: Callable[[jax.Array, Arrays], jax.Array],
        operands: Arrays,
        transposed: Callable[..., Any] = jax.linear_transpose,
    ) -> Arrays:
        """What is wanted, given the ``product`` in JAX."""
        first, *rest = operands
        if self.wanted == "output":
            return [product(first, rest)]
        zeros = [jnp.zeros_like(first, shape=shape) for shape in self.shapes(first.shape)]
        if self.wanted == "input":
            return list(transposed(lambda x: product(x, rest), *zeros)(first))
        return list(transposed(lambda *weights: product(first, weights), *zeros)(*rest))

    def giving(self, wanted: str) -> Self:
        return dataclasses.replace(self, wanted=wanted)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        if self.wanted == "weights":
            return self.weight_shapes
        image = self.output_shape if self.wanted == "output" else self.input_shape
        return [(operands[0][0], *image)]

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        weights = [False] * len(self.weight_shapes)
        return ([True, True], weights) if self.wanted == "weights" else ([True, *weights], [True])

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        terms = [] if tangents[0] is None else [self(tangents[0], *operands[1:])]
        if any(tangent is not None for tangent in tangents[1:]):
            terms.append(self.tangents_from_weights(operands, tangents))
        sums = [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]
        return self(*operands), sums

    def tangents_from_weights(self, operands: Arrays, tangents: Tangents) -> Arrays:
        """The results' tangents, with the first operand held still."""
        return self(operands[0], *map(_or_zeros, tangents[1:], operands[1:]))

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        first, *rest = operands
        known = [x for x in rest if x is not None]
        if self.wanted == "weights":
            if first is None:
                return [*self.giving("input")(*known, *cotangents), None]
            return [None, *self.giving("output")(first, *cotangents)]
        if first is None:
            other = "input" if self.wanted == "output" else "output"
            return [*self.giving(other)(*cotangents, *known), *[None] * len(rest)]
        images = (first, *cotangents) if self.wanted == "output" else (*cotangents, first)
        return [None, *self.giving("weights")(*images)]


class Weighted(Operation):
    """``(examples, *weights) → result``, whose kernel gives all the weights' gradients at once.

    The weights are the last `weight_count` operands, which may be all of them.
    """

    weight_count: ClassVar[int]

    @abc.abstractmethod
    def native_gradients(self, operands: Arrays, gradient: jax.Array) -> Arrays:
        """The gradients of the weights, given that of the result."""

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        return [True] + self.weight_count * [False], [True]

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        # Training needs no gradient of the examples, so no kernel gives one.
        if any(tangent is not None for tangent in tangents[: -self.weight_count]):
            return super().jvp(operands, tangents)
        return self(*operands), self.tangents_from_weights(operands, tangents)

    def tangents_from_weights(self, operands: Arrays, tangents: Tangents) -> Arrays:
        """The result's tangent, with the examples held still. Its transpose is `Gradients`."""
        weights = slice(-self.weight_count, None)
        return _Tangent(self)(*operands, *map(_or_zeros, tangents[weights], operands[weights]))


@dataclasses.dataclass(frozen=True)
class _Tangent(Operation):
    """``(examples, *weights, *their tangents) → the result's tangent``.

    `jax.grad` never runs this. It transposes it into `Gradients`.
    """

    of: Weighted

    def portable(self, *operands: jax.Array) -> Arrays:
        count = self.of.weight_count
        still = (len(operands) - 2 * count) * [None]
        return jvp_of(self.of.portable, operands[:-count], [*still, *operands[-count:]])[1]

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return self.of.shapes(*operands[: -self.of.weight_count])

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        takes, gives = self.of.by_example
        return [*takes, *takes[-self.of.weight_count :]], gives

    def transpose(self, cotangents: Arrays, operands: Sequence[jax.Array | None]) -> Tangents:
        known = [x for x in operands[: -self.of.weight_count] if x is not None]
        return [None] * len(known) + list(Gradients(self.of)(*known, *cotangents))


@dataclasses.dataclass(frozen=True)
class Gradients(Operation):
    """``(examples, *weights, the result's gradient) → the weights' gradients``."""

    of: Weighted

    def portable(self, *operands: jax.Array) -> Arrays:
        examples, weights = operands[: self._weights.start], operands[self._weights]
        _, backward = jax.vjp(lambda *weights: self.of.portable(*examples, *weights)[0], *weights)
        return backward(operands[-1])

    def native(self, *operands: jax.Array) -> Arrays:
        return self.of.native_gradients(operands[:-1], operands[-1])

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return operands[self._weights]

    def dtypes(self, *operands: jnp.dtype) -> Sequence[jnp.dtype]:
        return operands[self._weights]

    @property
    def by_example(self) -> tuple[Sequence[bool], Sequence[bool]]:
        takes = [*self.of.by_example[0], True]
        return takes, takes[self._weights]

    @property
    def _weights(self) -> slice:
        return slice(-self.of.weight_count - 1, -1)


def jvp_of(
    function: Callable[..., Arrays], operands: Arrays, tangents: Tangents
) -> tuple[Arrays, Arrays]:
    """`jax.jvp`, which spends nothing on the operands whose tangents are None."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    of_moving = _of_some(function, operands)
    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))


def _of_some(function: Callable[..., Arrays], operands: Arrays) -> Callable[..., Arrays]:
    """``function`` of a dictionary that replaces some of the ``operands``, by their positions."""
    return lambda some: list(function(*(some.get(i, x) for i, x in enumerate(operands))))


def _or_zeros(tangent: jax.Array | None, operand: jax.Array) -> jax.Array:
    return jnp.zeros_like(operand) if tangent is None else tangent


def _abstract(*operands: Any, operation: Operation) -> list[Any]:
    first = operands[0]
    whole = first.sharding.update(spec=PartitionSpec())
    shapes = operation.shapes(*(operand.shape for operand in operands))
    dtypes = operation.dtypes(*(operand.dtype for operand in operands))
    return [
        first.update(shape=shape, dtype=dtype, sharding=whole, weak_type=False)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


@functools.partial(jax.jit, static_argnames="operation")
def _eagerly(*operands: jax.Array, operation: Operation) -> Arrays:
    return _primitive.bind(*operands, operation=operation)


def _evaluate(*operands: jax.Array, operation: Operation) -> Arrays:
    with jax.disable_jit(False):
        return _eagerly(*operands, operation=operation)


def _jvp(operands: Arrays, tangents: Any, *, operation: Operation) -> tuple[Arrays, Arrays]:
    return operation.jvp(operands, [None if type(t) is ad.Zero else t for t in tangents])


def _transpose(cotangents: Any, *operands: Any, operation: Operation) -> Tangents:
    known = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    found = operation.transpose([ad.instantiate_zeros(c) for c in cotangents], known)
    return [c if operand is None else None for c, operand in zip(found, known, strict=True)]


def _batch(
    _: Any, operands: Arrays, axes: Sequence[int | None], *, operation: Operation
) -> tuple[Arrays, list[int | None]]:
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    if not mapped:
        results = operation(*operands)
        return results, [None] * len(results)

    by_kernel, by_definition = _of_some(operation, operands), _of_some(operation.portable, operands)
    first = next(iter(mapped.values()))
    takes, gives = operation.by_example
    are_examples = all(gives) and all(takes[i] == (i in mapped) for i in range(len(operands)))
    if not is_sized(first.shape[:1]) or any(jax.typeof(first).sharding.spec):
        results = jax.vmap(by_definition)(mapped)
    elif are_examples:
        merged = by_kernel({i: lax.collapse(x, 0, 2) for i, x in mapped.items()})
        results = [y.reshape(*first.shape[:2], *y.shape[1:]) for y in merged]
    else:
        in_turn = functools.partial(lax.map, by_kernel)
        results = lax.platform_dependent(mapped, cpu=in_turn, default=jax.vmap(by_definition))
    return results, [0] * len(results)


def _lower_portable(context: Any, *operands: Any, operation: Operation) -> Any:
    return mlir.lower_fun(operation.portable)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, operation: Operation) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export:
        return _lower_portable(context, *operands, operation=operation)
    devices = getattr(module.axis_context, "num_devices", 1)
    on_each_device = functools.partial(_on_each_device, operation, devices)
    return mlir.lower_fun(on_each_device)(context, *operands)


def _on_each_device(operation: Operation, devices: int, *operands: jax.Array) -> Arrays:
    """Splits the batch among the devices. XLA would have each of them compute all of it."""

    def native(*operands: jax.Array) -> Arrays:
        dtypes = operation.dtypes(*(operand.dtype for operand in operands))
        return list(map(jnp.astype, operation.native(*operands), dtypes))

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = AbstractMesh((devices,), ("examples",))
    axes = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    shards = math.prod(mesh.shape[axis] for axis in axes)
    takes, gives = operation.by_example
    if shards == 1 or operands[takes.index(True)].shape[0] % shards:
        return native(*operands)

    def on_shard(*operands: jax.Array) -> Arrays:
        results = zip(native(*operands), gives, strict=True)
        return [result if is_split else lax.psum(result, axes) for result, is_split in results]

    specs = {True: PartitionSpec(axes), False: PartitionSpec()}
    return jax.shard_map(
        on_shard,
        mesh=mesh,
        axis_names=set(axes),
        in_specs=tuple(specs[is_split] for is_split in takes[: len(operands)]),
        out_specs=[specs[is_split] for is_split in gives],
        check_vma=False,
    )(*operands)


_primitive = Primitive("hyperjax_native")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_abstract)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower_portable)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
