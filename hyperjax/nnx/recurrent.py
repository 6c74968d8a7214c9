"""Recurrent cells whose gates are hypercomplex dense layers, and a fast loop, for NNX."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from hyperjax.checks import require_integer
from hyperjax.functional.recurrent import Activation, Carry, Cell, Gates, GRUGates, LSTMGates
from hyperjax.layers import recurrent as linen
from hyperjax.layers.linear import require_dense
from hyperjax.nnx.linear import Dense, QuaternionDense


class _Cell(nnx.RNNCellBase):
    """All gates share two dense layers: ``dense_i`` of the input, and ``dense_h`` of the state."""

    _gates: ClassVar[type[Gates]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        dense: Callable[..., Dense] = QuaternionDense,
        *,
        gate_fn: Activation = jax.nn.sigmoid,
        activation_fn: Activation = jnp.tanh,
        rngs: nnx.Rngs,
    ) -> None:
        owner = type(self).__name__
        require_dense(owner, dense, Dense)
        require_integer(owner, in_features=in_features, hidden_features=hidden_features)
        self.in_features, self.hidden_features = in_features, hidden_features
        self.gate_fn, self.activation_fn = gate_fn, activation_fn
        width = self._gates.count * hidden_features
        self.dense_h = dense(hidden_features, width, use_bias=False, rngs=rngs)
        self.dense_i = dense(in_features, width, rngs=rngs)
        if self._gates is GRUGates and self.dense_i.use_bias:
            self.candidate_bias = nnx.Param(jnp.zeros(hidden_features, self.dense_i.param_dtype))

    def __call__(self, carry: Carry, inputs: jax.Array) -> tuple[Carry, jax.Array]:
        """The next carry, and the output."""
        return self._cell().step(carry, inputs)

    def initialize_carry(
        self, input_shape: tuple[int, ...], rngs: Any = None, carry_init: Any = None
    ) -> Carry:
        """Zeros, or what ``carry_init`` draws from ``rngs``, for inputs ``(*batch, in)``."""
        zeros = jnp.zeros((*input_shape[:-1], self.hidden_features), self.dense_h.param_dtype)
        carry = self._gates.carry_of(zeros)
        if carry_init is None:
            return carry
        stream = rngs.carry if isinstance(rngs, nnx.Rngs) else rngs
        return jax.tree.map(lambda x: carry_init(stream(), x.shape, x.dtype), carry)

    @property
    def num_feature_axes(self) -> int:
        return 1

    def _cell(self, in_features: int | None = None) -> Cell:
        """The parameters as they are now. Only linen needs ``in_features``."""
        dense_i, dense_h = self.dense_i.operands(), self.dense_h.operands()
        cell = Cell(self._gates(dense_h.n, self.gate_fn, self.activation_fn), dense_i, dense_h)
        has_bias = hasattr(self, "candidate_bias")
        return cell.with_last_bias(self.candidate_bias[...]) if has_bias else cell


class HyperLSTMCell(_Cell):
    """`flax.nnx.LSTMCell` with hypercomplex weights, as `hyperjax.HyperLSTMCell` defines it.

    Attributes:
        hidden_features: Real channels of the hidden state, a multiple of the component count.

    As in `hyperjax.HyperLSTMCell`: ``dense``, ``gate_fn`` and ``activation_fn``.
    As in `hyperjax.nnx.QuaternionDense`: ``in_features`` and ``rngs``.

    >>> from flax import nnx
    >>> model = nnx.RNN(hj.nnx.HyperLSTMCell(12, 8, rngs=nnx.Rngs(0)))
    >>> nnx.eval_shape(nnx.RNN.__call__, model, jnp.ones((2, 5, 12))).shape
    (2, 5, 8)
    """

    _gates = LSTMGates


class HyperGRUCell(_Cell):
    """A GRU cell with hypercomplex weights, as `hyperjax.HyperGRUCell` defines it.

    As in `hyperjax.nnx.HyperLSTMCell`: ``hidden_features``.
    As in `hyperjax.HyperLSTMCell`: ``dense``, ``gate_fn`` and ``activation_fn``.
    As in `hyperjax.nnx.QuaternionDense`: ``in_features`` and ``rngs``.

    >>> from flax import nnx
    >>> cell = hj.nnx.HyperGRUCell(12, 8, rngs=nnx.Rngs(0))
    >>> jax.eval_shape(cell, cell.initialize_carry((2, 12)), jnp.ones((2, 12)))[1].shape
    (2, 8)
    """

    _gates = GRUGates


class HyperRNN(nnx.RNN):
    """`flax.nnx.RNN` for our cells, with the same arguments and values: see `hyperjax.HyperRNN`.

    The loop changes no variable and draws nothing, and so has no use for Flax's ``state_axes``,
    ``broadcast_rngs`` and ``rngs``.

    As in `hyperjax.HyperRNN`: ``cell``, ``time_major``, ``return_carry``, ``reverse``,
    ``keep_order`` and ``unroll``.

    >>> from flax import nnx
    >>> model = hj.nnx.HyperRNN(hj.nnx.HyperLSTMCell(12, 8, rngs=nnx.Rngs(0)))
    >>> jax.eval_shape(model, jnp.ones((2, 5, 12))).shape
    (2, 5, 8)
    """

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Carry | None = None,
        seq_lengths: jax.Array | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """The outputs or, with ``return_carry``, the last carry and the outputs."""
        linen.require_cell(self.cell, _Cell)
        options = return_carry, time_major, reverse, keep_order
        return linen.over_sequences(self, inputs, initial_carry, seq_lengths, *options)
