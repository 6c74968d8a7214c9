"""Compares a backend's values and gradients with the block kernel's."""

import jax
import numpy as np

from hyperjax.testing import assert_close, random_like


def operands(layer, shape):
    x = random_like(np.zeros(shape, np.float32), 1)
    return random_like(jax.eval_shape(layer.init, jax.random.key(0), x)["params"]), x


def value_and_gradients(function, *args):
    value, backward = jax.vjp(function, *args)
    return value, backward(random_like(value, 2))


def assert_equals_block(layer, shape, variant=jax.jit):
    def run(layer):
        def both(params, x):
            return value_and_gradients(lambda p, x: layer.apply({"params": p}, x), params, x)

        return variant(both)(*operands(layer, shape))

    assert_close(run(layer), run(layer.clone(method="block")), 1e-4)
