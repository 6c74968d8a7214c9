"""The NNX module and the function that should equal a linen layer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import hyperjax as hj


def fields_of(layer):
    """Those that are not at their defaults."""
    changed = {
        field.name: getattr(layer, field.name)
        for field in dataclasses.fields(layer)
        if getattr(layer, field.name) is not field.default
    }
    return {name: value for name, value in changed.items() if name not in ("parent", "name")}


def nnx_twin(layer, in_features, rngs):
    fields = fields_of(layer)
    if isinstance(rule := fields.get("shared_rule"), hj.PHMRule):
        fields["shared_rule"] = hj.nnx.PHMRule(rule.n, algebra=rule.algebra, rngs=rngs)
    sizes = [fields.pop("features")] if "features" in fields else []
    if not isinstance(layer, hj.HyperDropout):
        sizes.insert(0, in_features)
    return getattr(hj.nnx, type(layer).__name__)(*sizes, **fields, rngs=rngs)


def holding(create, arrays):
    """``create(rngs)`` with ``arrays`` for its variables, whose names and shapes must be theirs."""
    graph, state, rest = nnx.split(nnx.eval_shape(lambda: create(nnx.Rngs(0))), nnx.Variable, ...)
    assert jax.tree.map(np.shape, nnx.to_pure_dict(state)) == jax.tree.map(np.shape, arrays)
    nnx.replace_by_pure_dict(state, jax.tree.map(jnp.asarray, arrays))
    return nnx.merge(graph, state, rest)


def merged(variables):
    """Linen's collections as the one tree that NNX keeps."""
    return unflatten_dict({path[1:]: x for path, x in flatten_dict(variables).items()})


def nnx_layer(layer, params, in_features):
    twin = holding(functools.partial(nnx_twin, layer, in_features), params)
    if getattr(layer, "mask", None) is not None:
        twin.mask = layer.mask
    return twin


def as_nnx(layer, params, x):
    return nnx_layer(layer, params, x.shape[-1])(x)


def as_function(layer, params, x):
    fields, name = fields_of(layer), type(layer).__name__
    rule = _rule(layer, params)
    if "kernel" in params:
        kernel = params["kernel"]
    else:
        factors = params["kernel_left"], params["kernel_right"]
        kernel = jnp.einsum("c...r,cro->c...o", *factors, precision="highest")
    own = "features kernel_size use_bias n algebra learn_rule learn_mixing shared_rule rank"
    options = {key: value for key, value in fields.items() if key not in own.split()}
    function = "dense" if "Dense" in name else "conv_transpose" if "Transpose" in name else "conv"
    return getattr(hj.functional, function)(x, kernel, rule, bias=params.get("bias"), **options)


def _rule(layer, params):
    name = type(layer).__name__
    if "mixing" in params:
        return hj.functional.vectormap_rule(params["mixing"])
    if name.startswith("Vectormap"):
        return hj.algebra.vectormap(layer.n)
    if name.startswith("Quaternion"):
        return "rotation" if "Rotation" in name else "quaternion"
    return params.get("shared_rule", params).get("rule", layer.algebra)
