"""Where an NNX layer's multiplication rule comes from: fixed, partly learned, or learned."""

import dataclasses
from collections.abc import Callable
from dataclasses import InitVar
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

from hyperjax.algebra import QUATERNION, Algebra
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.docstrings import with_all_fields
from hyperjax.functional.rules import ROTATION, Rule
from hyperjax.layers import parameters, rules
from hyperjax.nnx.base import Layer, with_fields


@with_fields
class Fixed(Layer):
    """The rule of an algebra."""

    _: dataclasses.KW_ONLY
    algebra: Algebra | str = QUATERNION

    def _rule(self, param: parameters.Param) -> Rule:
        return Rule.of(as_algebra(self.algebra))


class Quaternion(Layer):
    """Hamilton's rule."""

    def _rule(self, param: parameters.Param) -> Rule:
        return Rule.of(QUATERNION)


class Rotation(Layer):
    """``w x w* / |w|`` on imaginary parts."""

    def _rule(self, param: parameters.Param) -> Rule:
        return ROTATION


@with_fields
class Vectormap(Layer):
    """Cyclic shifts, each block weighted by ``mixing (n, n)``."""

    _: dataclasses.KW_ONLY
    n: int = 3
    learn_mixing: bool = True

    def _rule(self, param: parameters.Param) -> Rule:
        return parameters.vectormap_rule(
            self._label(), param, self.n, self.learn_mixing, self.param_dtype
        )


@with_all_fields(rules.PHMRule, Layer)
@with_fields
class PHMRule(nnx.Module):
    """One learned ``rule (n, n, n)``, for several PHM layers to take as their ``shared_rule``.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> rule = hj.nnx.PHMRule(2, rngs=rngs)
    >>> layers = [hj.nnx.PHMDense(6, 6, n=2, shared_rule=rule, rngs=rngs) for _ in range(3)]
    >>> [leaf.shape for leaf in jax.tree.leaves(nnx.state(nnx.List(layers)))].count((2, 2, 2))
    1
    """

    n: int = 4
    _: dataclasses.KW_ONLY
    algebra: Algebra | str | None = None
    param_dtype: Dtype = jnp.float32
    rngs: InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        def draw_now(_: str, draw: Callable[[jax.Array], Any]) -> jax.Array:
            return draw(rngs.params())

        rule = parameters.learned_rule("PHMRule", draw_now, self.n, self.algebra, self.param_dtype)
        self.rule = nnx.Param(rule)

    def __call__(self) -> jax.Array:
        return self.rule[...]


@with_fields
class PHM(Layer):
    """A learned ``rule (n, n, n)``."""

    _: dataclasses.KW_ONLY
    n: int = 4
    algebra: Algebra | str | None = None
    learn_rule: bool = True
    shared_rule: PHMRule | None = nnx.data(default=None)
    rank: int | None = None

    def _rule(self, param: parameters.Param) -> Rule:
        return parameters.phm_rule(self._label(), param, self, PHMRule)

    def _rank(self) -> int | None:
        return self.rank
