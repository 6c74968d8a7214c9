"""The ResNets' batch norm and max pool, against Flax's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hyperjax.layers.norms import BatchNorm
from hyperjax.native import library
from hyperjax.ops.pooling import halving_max_pool
from hyperjax.testing import assert_close


def derivatives(function, operands, directions, weights):
    """The value, its tangent, the gradient, and the Hessian times a vector."""
    gradient = jax.grad(lambda *operands: jnp.sum(weights * function(*operands) ** 2), range(4))
    return jax.jvp(function, operands, directions), jax.jvp(gradient, operands, directions)


@pytest.mark.skipif(not library.usable(), reason="the kernels were not built")
@pytest.mark.parametrize(("shape", "relu"), [((3, 19, 15, 11), True), ((3, 7, 2), False)])
def test_batch_norm_in_training_equals_flax_to_the_second_order(shape, relu):
    channels, mask = shape[-1], np.array([True, False, True])
    statistics = {"mean": np.zeros(channels, np.float32), "var": np.ones(channels, np.float32)}

    def variables(scale, bias):
        return {"params": {"scale": scale, "bias": bias}, "batch_stats": statistics}

    def ours(x, residual, *weights):
        norm = BatchNorm(channels, method="native")
        return norm.apply(variables(*weights), x, True, mask, residual, relu, mutable=True)[0]

    def theirs(x, residual, *weights):
        kept = np.broadcast_to(np.expand_dims(mask, tuple(range(1, x.ndim))), x.shape)
        y = nn.BatchNorm(False).apply(variables(*weights), x, mask=kept, mutable=True)[0] + residual
        return nn.relu(y) if relu else y

    random = np.random.default_rng(0)
    shapes = shape, shape, channels, channels
    given = [tuple(random.standard_normal(s, np.float32) for s in shapes) for _ in range(2)]
    given.append(random.standard_normal(shape, np.float32))
    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run(ours, *given), run(theirs, *given), 1e-4)
    gradient = jax.jit(jax.grad(lambda *operands: ours(*operands).sum(), range(4)))
    assert gradient.lower(*given[0]).as_text().count("_channel_sums(") == 2


@pytest.mark.parametrize("size", [(1,), (6,), (7, 4), (2, 5)])
def test_the_stems_max_pool_equals_flax_where_values_tie(size):
    random, rank = np.random.default_rng(0), len(size)
    x = random.integers(-3, 1, (2, *size, 5)).astype(np.float32)

    def value_and_gradient(pool):
        y, backward = jax.vjp(pool, x)
        return pool(x), y, backward(np.arange(y.size, dtype=np.float32).reshape(y.shape))

    def theirs(x):
        return nn.max_pool(x, rank * (3,), rank * (2,), rank * [(1, 1)])

    run = jax.jit(value_and_gradient, static_argnums=0)
    jax.tree.map(np.testing.assert_array_equal, run(halving_max_pool), run(theirs))
