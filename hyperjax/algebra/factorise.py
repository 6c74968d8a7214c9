"""Finds a cheaper product for rules in which unit ``c`` times unit ``i`` lands on ``c XOR i``.

All Cayley–Dickson and Clifford algebras are of that kind. Were every coefficient of an output the
same, the product would be a convolution over XOR, which a Hadamard transform does in ``n``
multiplications. Each coefficient that differs from its output's commonest takes one more.

That transform adds all components up, which is safe only if all coefficients have one size. So a
unit whose square is zero is taken out first: ``(a + bε)(c + dε) = ac + (ad + bc)ε`` is three
products of half the size.
"""

import statistics

import numpy as np

from hyperjax.algebra.core import Factorisation

# The saving stays near one half while the transforms grow as n³, so beyond this it cannot pay.
_MOST_COMPONENTS = 16


def hadamard_factorisation(rule: np.ndarray) -> Factorisation | None:
    """A factorisation of ``rule``, or None where this construction does not apply or saves none."""
    n = len(rule)
    if n > _MOST_COMPONENTS or n & (n - 1):
        return None
    o, i = np.indices((n, n))
    if np.count_nonzero(rule[o ^ i, o, i]) != np.count_nonzero(rule):
        return None
    found = _factorised(rule)
    return found if found and len(found.weights) < n * n else None


def _factorised(rule: np.ndarray) -> Factorisation | None:
    n = len(rule)
    o, i = np.indices((n, n))
    coefficients = rule[o ^ i, o, i]
    if np.ptp(np.abs(coefficients)) == 0:
        return _by_transform(coefficients)
    for bit in 1 << np.arange(n.bit_length() - 1):
        if not coefficients[(o ^ i) & i & bit > 0].any():
            return _in_three_parts(rule, np.arange(n) & bit > 0)
    return None


def _by_transform(coefficients: np.ndarray) -> Factorisation:
    n = len(coefficients)
    o, i = np.indices((n, n))
    commonest = np.array([[statistics.mode(row)] for row in coefficients.tolist()])
    hadamard, unit = (-1.0) ** np.bitwise_count(o & i), np.eye(n)
    excess = coefficients - commonest
    o, i = np.nonzero(excess)
    return Factorisation(
        weights=np.vstack([hadamard, unit[o ^ i]]),
        inputs=np.vstack([hadamard, unit[i]]),
        outputs=np.hstack([commonest * hadamard / n, unit[:, o] * excess[o, i]]),
    )


def _in_three_parts(rule: np.ndarray, is_dual: np.ndarray) -> Factorisation | None:
    """``is_dual`` marks the units that are multiples of ε."""
    unit, real, dual = np.eye(len(rule)), ~is_dual, is_dual
    weights, inputs, outputs = [], [], []
    for c, o, i in ((real, real, real), (real, dual, dual), (dual, dual, real)):
        part = _factorised(rule[np.ix_(c, o, i)])
        if part is None:
            return None
        weights.append(part.weights @ unit[c])
        inputs.append(part.inputs @ unit[i])
        outputs.append(unit[:, o] @ part.outputs)
    return Factorisation(np.vstack(weights), np.vstack(inputs), np.hstack(outputs))
