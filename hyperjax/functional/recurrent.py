"""The LSTM and the GRU, for one step and for a whole sequence."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from hyperjax.backends import Weights, product
from hyperjax.backends.xla import Unexpanded
from hyperjax.functional.components import concatenate, split
from hyperjax.functional.linear import Operands, PreparedDense, apply_dense
from hyperjax.ops.geometry import Geometry
from hyperjax.ops.sharding import sharded_like

Carry = Any
Activation = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Gates:
    """What a cell does with its two products. Each holds the gates as `concatenate` joins them."""

    count: ClassVar[int]
    needs_only_sum: ClassVar[bool] = False
    n: int
    gate_fn: Activation
    activation_fn: Activation

    @staticmethod
    def carry_of(zeros: jax.Array) -> Carry:
        return zeros

    def __call__(self, carry: Carry, from_input: jax.Array, from_hidden: jax.Array) -> Carry:
        raise NotImplementedError


class LSTMGates(Gates):
    """Input, forget, candidate and output. The carry is ``(memory, hidden)``."""

    count = 4
    needs_only_sum = True

    @staticmethod
    def carry_of(zeros: jax.Array) -> Carry:
        return zeros, zeros

    def __call__(self, carry: Carry, from_input: jax.Array, from_hidden: jax.Array) -> Carry:
        write, keep, candidate, read = split(from_input + from_hidden, self.count, self.n)
        memory = self.gate_fn(keep) * carry[0] + self.gate_fn(write) * self.activation_fn(candidate)
        return memory, self.gate_fn(read) * self.activation_fn(memory)


class GRUGates(Gates):
    """Reset, update and candidate. The carry is the hidden state."""

    count = 3

    def __call__(self, carry: Carry, from_input: jax.Array, from_hidden: jax.Array) -> Carry:
        reset_x, keep_x, candidate_x = split(from_input, self.count, self.n)
        reset_h, keep_h, candidate_h = split(from_hidden, self.count, self.n)
        reset, keep = self.gate_fn(reset_x + reset_h), self.gate_fn(keep_x + keep_h)
        candidate = self.activation_fn(candidate_x + reset * candidate_h)
        return (1 - keep) * candidate + keep * carry


def _hidden(carry: Carry) -> jax.Array:
    """The hidden state, which is also the output. It is the last part of any carry."""
    return jax.tree.leaves(carry)[-1]


@dataclasses.dataclass(frozen=True)
class Cell:
    """A cell's gates, and the dense layers of its input and of its hidden state."""

    gates: Gates
    dense_i: Operands
    dense_h: Operands

    def with_last_bias(self, bias: jax.Array) -> "Cell":
        """Gives ``dense_h`` a bias in its last gate, which a GRU's reset multiplies."""
        biases = [jnp.zeros_like(bias)] * (self.gates.count - 1) + [bias]
        dense_h = dataclasses.replace(self.dense_h, bias=concatenate(biases, self.gates.n))
        return dataclasses.replace(self, dense_h=dense_h)

    def step(self, carry: Carry, x: jax.Array) -> tuple[Carry, jax.Array]:
        """For a loop that is not ours, before which no weights can be prepared."""
        from_input = apply_dense(x, _never_expanded(self.dense_i))
        from_hidden = apply_dense(_hidden(carry), _never_expanded(self.dense_h))
        carry = self.gates(carry, from_input, from_hidden)
        return carry, _hidden(carry)

    def sequence(
        self, carry: Carry | None, xs: jax.Array, lengths: jax.Array | None, unroll: int
    ) -> tuple[Carry, jax.Array]:
        """The carry after ``lengths`` steps, and all outputs, for ``xs (time, *batch, in)``."""
        from_inputs = apply_dense(xs, self.dense_i)
        if carry is None:
            shape = (*xs.shape[1:-1], self.dense_h.features // self.gates.count)
            dtype = jnp.promote_types(from_inputs.dtype, self.dense_h.kernel.dtype)
            carry = self.gates.carry_of(jnp.zeros_like(from_inputs[0], dtype, shape))
        carry = jax.tree.map(lambda part: sharded_like(part, from_inputs[0], -1), carry)
        hidden = _hidden(carry)
        all_hidden = jax.ShapeDtypeStruct((xs.shape[0], *hidden.shape), hidden.dtype)
        for_step = self.dense_h.prepared_dense(hidden)
        weights = product.for_loop(self.dense_h.method, for_step.weights)
        for_step = dataclasses.replace(for_step, weights=weights)
        for_all = self.dense_h.prepared_dense(all_hidden)
        carries = _carries(self.gates, unroll, for_step, for_all, carry, from_inputs)

        def last(first: jax.Array, later: jax.Array) -> jax.Array:
            states = jnp.concatenate([first[None], later])
            if lengths is None:
                return states[-1]
            return jnp.take_along_axis(states, lengths[None, ..., None], 0, mode="clip")[0]

        return jax.tree.map(last, carry, carries), _hidden(carries)


def _never_expanded(operands: Operands) -> Operands:
    """Where the backend is ours to choose, takes the one that does no work on the weights."""
    if operands.method != "auto":
        return operands

    def store(own: Operands, x: jax.Array, geometry: Geometry) -> Weights:
        stored = operands.store(own, x, geometry) if operands.store else None
        return stored or Unexpanded(precision=own.precision).prepare(*own.typed(x.dtype), geometry)

    return dataclasses.replace(operands, store=store)


def _scan(
    gates: Gates,
    unroll: int,
    dense: PreparedDense,
    carry: Carry,
    from_inputs: jax.Array,
    offsets: jax.Array | None = None,
) -> Carry:
    """The carry after each step. ``offsets`` are added to the hidden state's products."""

    def step(carry: Carry, given: Any) -> tuple[Carry, Carry]:
        from_input, offset = given
        from_hidden = dense(_hidden(carry))
        carry = gates(carry, from_input, from_hidden if offset is None else from_hidden + offset)
        return carry, carry

    return lax.scan(step, carry, (from_inputs, offsets), unroll=unroll)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _carries(
    gates: Gates,
    unroll: int,
    for_step: PreparedDense,
    for_all: PreparedDense,
    carry: Carry,
    from_inputs: jax.Array,
) -> Carry:
    """``for_step`` and ``for_all`` are one layer, prepared for one step and for all together.

    The layer's tangent enters through ``for_all``, outside the loop. So its gradient is one large
    product, and not a sum that every step reads and writes again.
    """
    return _scan(gates, unroll, for_step, carry, from_inputs)


@_carries.defjvp
def _carries_jvp(gates: Gates, unroll: int, primals: Any, tangents: Any) -> tuple[Carry, Carry]:
    for_step, for_all, carry, from_inputs = primals
    _, of_layer, of_carry, of_inputs = tangents
    scan = functools.partial(_scan, gates, unroll, for_step)
    no_offsets = None if gates.needs_only_sum else jnp.zeros_like(from_inputs, for_all.dtype)
    carries, linear = jax.linearize(scan, carry, from_inputs, no_offsets)
    hidden = jnp.concatenate([_hidden(carry)[None], _hidden(carries)])[:-1]
    _, of_offsets = jax.jvp(lambda dense: dense(hidden), (for_all,), (of_layer,))
    if gates.needs_only_sum:
        of_inputs, of_offsets = of_inputs + of_offsets.astype(of_inputs.dtype), None
    return carries, linear(of_carry, of_inputs, of_offsets)
