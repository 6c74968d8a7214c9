"""Where a linen layer's multiplication rule comes from: fixed, partly learned, or learned."""

import dataclasses
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from flax.typing import Dtype

from hyperjax.algebra import QUATERNION, Algebra
from hyperjax.algebra.catalogue import as_algebra
from hyperjax.functional.rules import Rule
from hyperjax.layers import parameters
from hyperjax.layers.base import Layer


class Fixed(Layer):
    """The rule of an algebra.

    Attributes:
        algebra: An `Algebra`, or its name.
    """

    algebra: Algebra | str = QUATERNION

    @nn.nowrap
    def _rule(self) -> Rule:
        return Rule.of(as_algebra(self.algebra))


class Quaternion(Layer):
    """Hamilton's rule."""

    @nn.nowrap
    def _rule(self) -> Rule:
        return Rule.of(QUATERNION)


class Vectormap(Layer):
    """Cyclic shifts, each block weighted by ``mixing (n, n)``.

    Attributes:
        n: The number of components.
        learn_mixing: If False, ``mixing`` keeps its first signs and is no parameter.
    """

    n: int = 3
    learn_mixing: bool = True

    @nn.nowrap
    def _rule(self) -> Rule:
        return parameters.vectormap_rule(
            self._label(), self.param, self.n, self.learn_mixing, self.param_dtype
        )

    @nn.nowrap
    def _components(self) -> int:
        return self.n


_STACKED = (
    "PHMRule: a scan or a vmap over 'params' would give each of its layers a copy of this shared "
    "rule, since it gets the rule as a field or an argument. Pass "
    "functools.partial(hj.PHMDense, shared_rule=rule) instead, which Flax leaves alone. For a rule "
    "in each layer, make the PHMRule inside the mapped module."
)


class CopiedRuleError(ValueError):
    """A transform would make several rules of a shared one."""


class _Unread(struct.PyTreeNode, nn.meta.AxisMetadata[jax.Array]):
    """A new rule until its first use. Flax tells such a box when it maps over the parameters."""

    value: jax.Array

    def unbox(self) -> jax.Array:
        return self.value

    def replace_boxed(self, val: Any) -> Any:
        return self.replace(value=val)

    def add_axis(self, index: int, params: Any) -> Any:
        return self.value

    def remove_axis(self, index: int, params: Any) -> Any:
        raise CopiedRuleError(_STACKED)


def unboxed(variables: Any) -> Any:
    """What ``init`` gave, as plain arrays, and without the rules that no layer has used."""
    flat = flatten_dict(variables, keep_empty_nodes=True)
    return nn.unbox(unflatten_dict({k: x for k, x in flat.items() if not isinstance(x, _Unread)}))


class PHMRule(nn.Module):
    """One learned ``rule (n, n, n)``, for several PHM layers to take as their ``shared_rule``.

    To share it within `flax.linen.scan` or `vmap`, make it in the model around them, and hand it in
    through a `functools.partial` of the layer.

    Attributes:
        n: The number of components.
        algebra: An algebra of ``n`` components, or its name, at whose rule to start. By default the
            rule starts at random.
        param_dtype: The type of the rule.

    >>> import flax.linen as nn
    >>> rule = hj.PHMRule(2)
    >>> model = nn.Sequential([hj.PHMDense(4, n=2, shared_rule=rule) for _ in range(3)])
    >>> shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.ones(4))
    >>> [leaf.shape for leaf in jax.tree.leaves(shapes)].count((2, 2, 2))  # 3 kernels and 1 rule
    4
    """

    n: int = 4
    _: dataclasses.KW_ONLY
    algebra: Algebra | str | None = None
    param_dtype: Dtype = jnp.float32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scope is None:  # This runs again when a module adopts the rule.
            maker = getattr(self.parent, "scope", None)
            object.__setattr__(self, "_made_at", maker.debug_path if maker else ())
            return
        if not self.is_initializing() or self.has_variable("params", "rule"):
            return
        if hasattr(self, "_made_at") and _is_cut_off(self):
            raise CopiedRuleError(
                f"PHMRule: {'/'.join(self.path)!r} belongs to no module outside its lifted "
                "transform, so each transformed layer would get a copy of this shared rule. Make "
                "it in the model's compact method, or as an attribute in its setup."
            )
        # Drawn at once, since its first use may be inside a transform, from which it would leak.
        rule = self._rule(lambda _, draw: draw(self.make_rng("params")))
        self.put_variable("params", "rule", _Unread(rule))

    @nn.compact
    def __call__(self) -> jax.Array:
        stored: Any = self.get_variable("params", "rule")
        if isinstance(stored, _Unread):
            # Unlike put_variable, this is allowed inside a transform. The value is from outside it.
            cast(dict[str, Any], self.variables["params"])["rule"] = stored.value
        elif self.is_initializing() and nn.meta.unbox(stored).ndim < 3:
            raise CopiedRuleError(_STACKED)
        return self._rule(self.param)

    @nn.nowrap
    def _rule(self, param: parameters.Param) -> jax.Array:
        return parameters.learned_rule("PHMRule", param, self.n, self.algebra, self.param_dtype)


def _is_cut_off(rule: Any) -> bool:
    """Whether a transform hides from the rest of the model the layer that has adopted ``rule``."""
    of_whole_model = "jit()", "remat()"
    transforms = set(rule.scope.debug_path) - {*rule.path, *rule._made_at, *of_whole_model}
    is_in_cell = isinstance(rule.parent.parent, nn.RNNCellBase)  # Its loop shares all parameters.
    return len(transforms) > is_in_cell


class PHM(Layer):
    """A learned ``rule (n, n, n)``.

    Attributes:
        n: The number of components.
        algebra: An algebra of ``n`` components, or its name, at whose rule to start. By default the
            rule starts at random.
        learn_rule: If False, the algebra's rule is a constant and no parameter.
        shared_rule: A `PHMRule` to use in place of a rule of the layer's own.
        rank: Stores each ``kernel[c]`` as ``kernel_left[c] @ kernel_right[c]``, of shapes
            ``(*window, in/n, rank)`` and ``(rank, out/n)``.
    """

    n: int = 4
    _: dataclasses.KW_ONLY
    algebra: Algebra | str | None = None
    learn_rule: bool = True
    shared_rule: PHMRule | None = None
    rank: int | None = None

    @nn.nowrap
    def _rule(self) -> Rule:
        return parameters.phm_rule(self._label(), self.param, self, PHMRule)

    @nn.nowrap
    def _components(self) -> int:
        return self.n

    @nn.nowrap
    def _rank(self) -> int | None:
        return self.rank
