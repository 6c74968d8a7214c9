"""Recurrent cells whose gates are hypercomplex dense layers, and a fast loop over them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences

from hyperjax.checks import require_feature_axis, require_integer, require_multiple
from hyperjax.functional.recurrent import Activation, Carry, Cell, Gates, GRUGates, LSTMGates
from hyperjax.layers.linear import Dense, QuaternionDense, require_dense
from hyperjax.layers.rules import require_reachable
from hyperjax.layers.spec import package_of
from hyperjax.ops.sharding import whole_after


class _Cell(nn.RNNCellBase):
    """All gates share two dense layers: ``dense_i`` of the input, and ``dense_h`` of the state."""

    _gates: ClassVar[type[Gates]]
    features: int
    dense: Callable[..., Dense] = QuaternionDense
    _: dataclasses.KW_ONLY
    gate_fn: Activation = nn.sigmoid
    activation_fn: Activation = nn.tanh

    def __call__(self, carry: Carry, inputs: jax.Array) -> tuple[Carry, jax.Array]:
        """The next carry, and the output."""
        require_feature_axis(type(self).__name__, inputs)
        return self._cell(inputs.shape[-1]).step(carry, inputs)

    @nn.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> Carry:
        """Zeros, for inputs ``(*batch, in)``."""
        layer = self._example_layer()
        rule = layer.as_linear().family.shared
        if rule is not None and self.scope is not None and self.is_initializing():
            require_reachable(rule, self)  # Inside an RNN's loop, the rule sees only that loop.
        zeros = jnp.zeros((*input_shape[:-1], self.features), layer.param_dtype)
        return self._gates.carry_of(zeros)

    @property
    def num_feature_axes(self) -> int:
        return 1

    @nn.nowrap
    def _example_layer(self) -> Dense:
        owner = type(self).__name__
        require_dense(owner, self.dense)
        require_integer(owner, features=self.features)
        layer = self.dense(self.features, parent=None)
        require_multiple(owner, "features", self.features, layer.as_linear().n)
        return layer

    @nn.compact
    def _cell(self, in_features: int) -> Cell:
        gates = self._gates(self._example_layer().as_linear().n, self.gate_fn, self.activation_fn)
        width = gates.count * self.features
        dense_i = self.dense(width, name="dense_i")
        dense_h = self.dense(width, name="dense_h", use_bias=False)
        cell = Cell(gates, dense_i.operands(in_features), dense_h.operands(self.features))
        if not (isinstance(gates, GRUGates) and dense_i.use_bias):
            return cell
        zeros, dtype = nn.initializers.zeros, dense_i.param_dtype
        return cell.with_last_bias(self.param("candidate_bias", zeros, (self.features,), dtype))


class HyperLSTMCell(_Cell):
    """`flax.linen.LSTMCell` with hypercomplex weights (Parcollet and others, 2019).

    ``i, f, g, o = hj.split(dense_i(x) + dense_h(h), 4, n)``. Then ``c' = σ(f) c + σ(i) tanh(g)``
    and ``h' = σ(o) tanh(c')``, for each real number. The carry is ``(c, h)``.

    Attributes:
        features: Real channels of the hidden state, a multiple of the component count.
        dense: One of our dense layers, or a `functools.partial` of one, which sets its rule,
            types, initialisers and ``method``.
        gate_fn: The gates' activation, of each real number.
        activation_fn: That of the candidate and the output.

    >>> import flax.linen as nn
    >>> model, x = nn.RNN(hj.HyperLSTMCell(8)), jnp.ones((2, 5, 12))
    >>> y, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
    >>> y.shape, variables["params"]["cell"]["dense_h"]["kernel"].shape
    ((2, 5, 8), (4, 2, 8))
    """

    _gates = LSTMGates


class HyperGRUCell(_Cell):
    """`flax.linen.GRUCell` with hypercomplex weights.

    `hyperjax.split` cuts ``dense_i(x)`` and ``dense_h(h)`` into ``r, z, g``. Then
    ``h' = σ(z) h + (1 − σ(z)) tanh(g_x + σ(r) (g_h + candidate_bias))``, where ``r`` and ``z``
    are the sums of their two parts. The carry is ``h``.

    As in `hyperjax.HyperLSTMCell`: ``features``, ``dense``, ``gate_fn`` and ``activation_fn``.

    >>> import flax.linen as nn
    >>> model, x = nn.RNN(hj.HyperGRUCell(8, hj.PHMDense)), jnp.ones((2, 5, 12))
    >>> y, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
    >>> y.shape, variables["params"]["cell"]["dense_h"]["kernel"].shape
    ((2, 5, 8), (4, 2, 6))
    """

    _gates = GRUGates


class HyperRNN(nn.RNN):
    """`flax.linen.RNN` for our cells, with the same fields, parameters and values, but faster.

    It multiplies the inputs of all steps at once, and prepares the recurrent kernel once, on the
    layer's fastest backend. That kernel's gradient is one product too.

    Attributes:
        cell: A `HyperLSTMCell` or a `HyperGRUCell`.
        time_major: Whether inputs are ``(time, *batch, in)``, and not ``(*batch, time, in)``.
        return_carry: Whether to give the last carry before the outputs.
        reverse: Whether to read each sequence from its end.
        keep_order: Whether a reversed sequence's outputs are put back in the inputs' order.
        unroll: So many steps are written out in each turn of the loop.

    The loop has no variables of its own to lift, and so no use for Flax's ``variable_axes``,
    ``variable_broadcast``, ``variable_carry`` and ``split_rngs``.

    >>> import flax.linen as nn
    >>> model = nn.Bidirectional(*(hj.HyperRNN(hj.HyperLSTMCell(8)) for _ in range(2)))
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.ones((2, 5, 12)))[0].shape
    (2, 5, 16)
    """

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Carry | None = None,
        init_key: jax.Array | None = None,
        seq_lengths: jax.Array | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """The outputs or, with ``return_carry``, the last carry and the outputs."""
        require_cell(self.cell, _Cell)
        options = return_carry, time_major, reverse, keep_order
        return over_sequences(self, inputs, initial_carry, seq_lengths, *options)


def require_cell(cell: Any, base: type) -> None:
    """``base`` is the cell of the loop's framework."""
    if not isinstance(cell, base):
        raise ValueError(
            f"HyperRNN: cell must be an {package_of(base)}.HyperLSTMCell or HyperGRUCell; got "
            f"{type(cell).__module__}.{type(cell).__name__}. Flax's RNN takes any other."
        )


def over_sequences(
    rnn: Any,
    inputs: jax.Array,
    carry: Carry | None,
    lengths: jax.Array | None,
    return_carry: bool | None,
    time_major: bool | None,
    reverse: bool | None,
    keep_order: bool | None,
) -> Any:
    """The call of either framework's `HyperRNN`. An option that is None is the module's own."""
    return_carry = rnn.return_carry if return_carry is None else return_carry
    time_major = rnn.time_major if time_major is None else time_major
    reverse = rnn.reverse if reverse is None else reverse
    keep_order = rnn.keep_order if keep_order is None else keep_order
    if jnp.ndim(inputs) < 2:
        raise ValueError(f"HyperRNN: the input needs time and features; got {jnp.shape(inputs)}.")
    time_axis = 0 if time_major else -2
    xs = jnp.moveaxis(whole_after(jnp.moveaxis(inputs, time_axis, -2), -2), -2, 0)
    batch = xs.shape[1:-1]
    lengths = None if lengths is None else jnp.asarray(lengths)
    if lengths is not None and lengths.shape != batch:
        raise ValueError(f"HyperRNN: seq_lengths must have shape {batch}; got {lengths.shape}.")

    cell = rnn.cell._cell(xs.shape[-1])
    if reverse:
        xs = flip_sequences(xs, lengths, len(batch), time_major=True)
    carry, ys = cell.sequence(carry, xs, lengths, rnn.unroll)
    if reverse and keep_order:
        ys = flip_sequences(ys, lengths, len(batch), time_major=True)
    outputs = jnp.moveaxis(ys, 0, time_axis)
    return (carry, outputs) if return_carry else outputs
