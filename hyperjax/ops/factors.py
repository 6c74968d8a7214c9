"""Finds fewer products for a rule that is known only at run time, as a learned one is.

Any rule is a sum of outer products, ``Σ_k weights[k][c] · outputs[k][o] · inputs[k][i]``, and
nearly all need far fewer than the block kernel's ``n²``. Damped Gauss-Newton steps find them from a
fixed start. ``kernels/factors.cc`` does the same for the native backend.

Products mix the components, so two things keep them as exact as the block kernel. The rule's slices
are first scaled to one size, which makes the error independent of any component's unit. And factors
are refused if a fibre of the rule is much smaller than the terms that sum to it: a component that
the rule keeps from another must not reach it by rounding.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# For each n, the products that serve nine random rules in ten. One more serves nearly all.
PRODUCTS = {2: 3, 3: 5, 4: 7, 5: 11, 6: 16, 7: 21, 8: 27}
# The first steps also slide along the solutions, toward short factors, which cancel least.
_BALANCING_ROUNDS, _SLIDING_STEPS, _STEPS = 8, 12, 32
_SLIDE, _MOST_CANCELLATION = 0.3, 16
_MOST_ROUNDINGS = 8  # In the residual.
_OTHER_AXES = (1, 2), (0, 2), (0, 1)

_einsum = functools.partial(jnp.einsum, precision="highest")


class Factors(NamedTuple):
    """Each matrix is ``(products, n)``. They are zeros unless the factorisation ``is_exact``."""

    weights: jax.Array
    outputs: jax.Array
    inputs: jax.Array
    is_exact: jax.Array


@jax.jit
def factorise(rule: jax.Array) -> Factors:
    """For ``rule (n, n, n)``, with ``n`` in `PRODUCTS`. The result has no derivative."""
    n = len(rule)
    products = min(PRODUCTS[n] + 1, n * n - 1)
    rule, scales = _balanced(lax.stop_gradient(rule))

    def step(number: jax.Array, factors: jax.Array) -> jax.Array:
        slide, composed = jnp.where(number < _SLIDING_STEPS, _SLIDE, 0), _composed(factors)
        jacobian = jax.jacfwd(_composed)(factors).reshape(n**3, -1)
        damping = 0.1 * jnp.linalg.norm(rule - composed) + 1e-6
        gram = _einsum("ak,bk->ab", jacobian, jacobian) + damping * jnp.eye(n**3, dtype=rule.dtype)
        wanted = (rule - (1 - 3 * slide) * composed).ravel()
        change = _einsum("ak,a->k", jacobian, jax.scipy.linalg.solve(gram, wanted, assume_a="pos"))
        return (1 - slide) * factors + change.reshape(factors.shape)

    start = np.random.default_rng(0).normal(0, (products * n**3) ** (-1 / 6), (3, products, n))
    factors = lax.fori_loop(0, _STEPS, step, jnp.asarray(start, rule.dtype))
    margins = (_MOST_CANCELLATION * rule) ** 2 - _composed(factors**2)
    residual = jnp.linalg.norm(rule - _composed(factors))
    is_exact = residual < _MOST_ROUNDINGS * jnp.finfo(rule.dtype).eps
    is_exact &= jnp.stack([margins.sum(axis) > 0 for axis in range(3)]).all()
    weights, outputs, inputs = jnp.where(is_exact, factors * scales[:, None], 0)
    return Factors(weights, outputs, inputs, is_exact)


def _composed(factors: jax.Array) -> jax.Array:
    return _einsum("kc,ko,ki->coi", *factors)


def _balanced(rule: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rule with slices of one size and a norm of 1, and what each axis was divided by."""

    def balance(rule: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        scales: list[jax.Array] = []
        for axes in _OTHER_AXES:
            size = jnp.sqrt(len(rule) * jnp.square(rule).sum(axes, keepdims=True))
            size = jnp.where(size > 0, size, 1)
            rule, scales = rule / size, [*scales, size.ravel()]
        return rule, jnp.stack(scales)

    rule, scales = lax.scan(balance, rule, length=_BALANCING_ROUNDS)
    return rule, scales.prod(0)
