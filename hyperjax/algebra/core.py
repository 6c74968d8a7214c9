"""An algebra as a value: immutable, hashable, and checked when it is made."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Relative to the rule's largest entry. Tables that were computed in float32 pass.
_TOLERANCE = 1e-6


class Factorisation(NamedTuple):
    """A product in ``r`` real multiplications: ``y = outputs @ ((weights @ w) * (inputs @ x))``.

    The shapes are ``weights (r, n)``, ``inputs (r, n)`` and ``outputs (n, r)``.

    >>> hj.algebra.QUATERNION.factorisation.weights.shape
    (8, 4)
    """

    weights: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Algebra:
    """A product of elements with ``n`` components: ``(w x)[o] = Σ rule[c][o][i] · w[c] · x[i]``.

    Attributes:
        name: What messages call it.
        rule: The tensor ``(n, n, n)``.
        factorisation: A cheaper form of the same product, which the fast backends use.
        conjugation: The sign that conjugating gives each component. It must reverse products:
            ``(w x)* = x* w*``. By default all components but the first change sign; where that does
            not reverse products, the algebra has no conjugation and this stays None.

    >>> hj.algebra.Algebra("pairs", [[[1, 0], [0, 0]], [[0, 0], [0, 1]]])
    Algebra('pairs', n=2)
    """

    name: str
    rule: np.ndarray
    factorisation: Factorisation | None = None
    conjugation: np.ndarray | None = None

    def __post_init__(self) -> None:
        rule = _constant(self.rule, f"The rule of {self.name!r}")
        if rule.ndim != 3 or len(set(rule.shape)) != 1 or not rule.any():
            raise ValueError(
                f"The rule of {self.name!r} must be an (n, n, n) array that is not all zero; "
                f"got shape {rule.shape}."
            )
        object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "factorisation", self._checked_factorisation())
        object.__setattr__(self, "conjugation", self._checked_conjugation())

    @property
    def n(self) -> int:
        """The number of components."""
        return len(self.rule)

    def _checked_factorisation(self) -> Factorisation | None:
        if self.factorisation is None:
            return None
        subject = f"The factorisation of {self.name!r}"
        parts = [_constant(part, subject) for part in self.factorisation]
        shapes = [part.shape for part in parts]
        r = parts[0].size // self.n if parts else 0
        if shapes != [(r, self.n), (r, self.n), (self.n, r)]:
            raise ValueError(
                f"{subject} must have shapes (r, {self.n}), (r, {self.n}) and ({self.n}, r); "
                f"got {', '.join(map(str, shapes))}."
            )
        weights, inputs, outputs = parts
        product = (weights.T[:, None] * outputs) @ inputs
        if not self._is_rule(product):
            c, o, i = np.unravel_index(np.abs(product - self.rule).argmax(), product.shape)
            raise ValueError(
                f"{subject} gives {product[c, o, i]:.7g} where rule[{c}][{o}][{i}] is "
                f"{self.rule[c, o, i]:.7g}."
            )
        return Factorisation(weights, inputs, outputs)

    def _checked_conjugation(self) -> np.ndarray | None:
        subject, given = f"The conjugation of {self.name!r}", self.conjugation is not None
        usual = [1] + [-1] * (self.n - 1)
        signs = _constant(usual if self.conjugation is None else self.conjugation, subject)
        if signs.shape != (self.n,) or (np.abs(signs) != 1).any():
            raise ValueError(f"{subject} must be {self.n} signs, 1 or -1; got {signs.tolist()}.")
        if self._is_rule(self.rule.T * signs * signs[:, None] * signs[:, None, None]):
            return signs
        if given:
            raise ValueError(f"{subject}, {signs.tolist()}, does not give (w x)* = x* w*.")
        return None

    def _is_rule(self, tensor: np.ndarray) -> bool:
        return np.abs(tensor - self.rule).max() <= _TOLERANCE * np.abs(self.rule).max()

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        arrays = (self.rule, self.conjugation, *(self.factorisation or ()))
        return (self.name, *(None if array is None else array.tobytes() for array in arrays))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Algebra) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Algebra({self.name!r}, n={self.n})"


def adjoint(algebra: Algebra) -> Algebra:
    """The product whose matrix for each weight is the transpose of ``algebra``'s."""
    parts = algebra.factorisation
    swapped = parts and Factorisation(parts.weights, parts.outputs.T, parts.inputs.T)
    return Algebra(f"adjoint {algebra.name}", algebra.rule.swapaxes(1, 2), swapped)


def has_independent_parts(algebra: Algebra) -> bool:
    """Whether some component of a product does not depend on some component of its input."""
    return not algebra.rule.any(0).all()


def mixes_independent_parts(algebra: Algebra) -> bool:
    """Whether the factorisation joins two components that the rule does not, and then cancels.

    The rounding errors of the one, which may be far larger, then reach the other.
    """
    if algebra.factorisation is None:
        return False
    weights, inputs, outputs = map(np.abs, algebra.factorisation)
    joined = outputs @ inputs, weights.T @ inputs, weights.T @ outputs.T
    return any(pairs[~algebra.rule.any(axis)].any() for axis, pairs in enumerate(joined))


def _constant(values: ArrayLike, subject: str) -> np.ndarray:
    try:
        # Adding zero copies, and turns -0 into 0, so that equal arrays have equal bytes.
        array = np.asarray(np.asarray(values).astype(np.float64, casting="same_kind") + 0.0)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject} must be a regular array of real numbers: {error}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{subject} holds NaN or infinity.")
    array.flags.writeable = False
    return array
