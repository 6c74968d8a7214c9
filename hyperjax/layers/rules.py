"""A learned rule that several linen layers share, and that Flax's transforms must not copy."""

import dataclasses
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from flax.typing import Dtype

from hyperjax.algebra import Algebra
from hyperjax.layers import spec

_STACKED = (
    "PHMRule: a scan or a vmap over 'params' would give each of its layers a copy of this shared "
    "rule, since it gets the rule as a field or an argument. Pass "
    "functools.partial(hj.PHMDense, shared_rule=rule) instead, which Flax leaves alone. For a rule "
    "in each layer, make the PHMRule inside the mapped module."
)
_ORPHANED = (
    "PHMRule: this rule belongs to no module outside its lifted transform, so each transformed "
    "layer would get a copy of this shared rule. Make it in the model's compact method, or as an "
    "attribute in its setup."
)


class CopiedRuleError(ValueError):
    """A transform would make several rules of a shared one."""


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
            self._is_from_outside = self.parent is None
            self._made_in = _outermost(self.parent).path if self.parent else ()
            return
        if not self.is_initializing() or self.has_variable("params", "rule"):
            return
        may_be_stacked = False
        if not isinstance(_outermost(self), nn.RNNCellBase):  # Its loop shares all parameters.
            require_reachable(self, self)
            # Only a scan or a vmap closes unknown collections, unless the caller of `init` does.
            is_closed = not self.is_mutable_collection("any_other")
            may_be_stacked = is_closed and vars(self).get("_is_from_outside", False)
        # Drawn at once, since its first use may be inside a transform, from which it would leak.
        rule = self._rule(lambda _, draw: draw(self.make_rng("params")))
        self.put_variable("params", "rule", (_Adopted if may_be_stacked else _Unread)(rule))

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
    def _rule(self, param: spec.Param) -> Any:
        family = spec.learned_family("PHMRule", self.n, self.algebra)
        return family.rule(param, self.param_dtype).tensor


def require_reachable(rule: PHMRule, user: nn.Module) -> None:
    """A lifted transform must not lie between where a rule was made and the module to adopt it."""
    made_in = vars(rule).get("_made_in")
    if made_in is not None and _outermost(user).path != made_in:
        raise CopiedRuleError(_ORPHANED)


def unboxed(variables: Any) -> Any:
    """What ``init`` gave, as plain arrays, and without the rules that no layer has used."""
    flat = flatten_dict(variables, keep_empty_nodes=True)
    return nn.unbox(unflatten_dict({k: x for k, x in flat.items() if not isinstance(x, _Unread)}))


def _outermost(module: Any) -> nn.Module:
    """The model or, inside a lifted transform, the module that it transforms."""
    while isinstance(module.parent, nn.Module):
        module = module.parent
    return module


class _Box(struct.PyTreeNode, nn.meta.AxisMetadata[jax.Array]):
    """Flax tells a box when a scan or a vmap slices its parameter, or stacks it."""

    value: jax.Array

    def unbox(self) -> jax.Array:
        return self.value

    def replace_boxed(self, val: Any) -> Any:
        return self.replace(value=val)


class _Unread(_Box):
    """A new rule until its first use."""

    def add_axis(self, index: int, params: Any) -> Any:
        return self.value

    def remove_axis(self, index: int, params: Any) -> Any:
        raise CopiedRuleError(_STACKED)


class _Adopted(_Box):
    """A rule from outside, in a model that may as a whole be under a scan or a vmap."""

    def add_axis(self, index: int, params: Any) -> Any:
        raise CopiedRuleError(_ORPHANED)

    def remove_axis(self, index: int, params: Any) -> Any:
        return self
