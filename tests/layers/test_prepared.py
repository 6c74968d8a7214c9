"""Weights that are prepared once."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.testing import assert_close, random_like
from tests.layers.cases import case
from tests.layers.oracles import definition
from tests.layers.twins import holding, nnx_layer


def spoiled(predict):
    """``predict``, with NaN for all the parameters that kernels are built from."""

    def spoil(path, leaf):
        is_weight = re.search(r"\b(kernel|rule)\w*'\](\.value)?$", jax.tree_util.keystr(path))
        return leaf * np.nan if is_weight else leaf

    predict = jax.tree.map_with_path(spoil, predict)
    assert any(np.isnan(leaf).any() for leaf in jax.tree.leaves(predict))
    return predict


@pytest.mark.parametrize(
    ("family", "option"),
    [("phm", "2d"), ("phm_low_rank", "dense"), ("rotation", "adjoint_grouped")],
)
def test_inference_does_not_rebuild_the_kronecker_sum(family, option):
    layer, x = chosen = case(family, option)
    params = chosen.params()
    twin = nnx_layer(layer, params, x.shape[-1])
    for predict in (hj.prepare(layer, {"params": params}, x), hj.prepare(twin, x)):
        assert_close(spoiled(predict)(x), definition(layer)(params, x))


def test_a_prepared_nnx_model_is_a_copy_in_evaluation_mode_that_takes_options():
    class Net(nnx.Module):
        def __init__(self):
            self.conv, self.dropout = nnx_layer(layer, params, 8), hj.nnx.HyperDropout(0.5)

        def scaled(self, x, scale):
            return self.dropout(self.conv(x, scale=scale))

    layer, x = chosen = case("quaternion", "2d")
    params, scale = chosen.params(), np.arange(12, dtype=np.float32)
    model = Net()
    predict = hj.prepare(model, x, method="scaled", scale=scale)
    assert not model.dropout.deterministic
    assert nnx.to_pure_dict(nnx.state(model))["conv"].keys() == params.keys()
    model.conv.bias[...] += 1
    assert_close(spoiled(predict)(x[:1], scale=-scale), -scale * definition(layer)(params, x[:1]))


@pytest.mark.parametrize("axis", [0, 1])
def test_weights_are_prepared_for_each_layer_of_an_nnx_scan(axis):
    def create(rngs):
        return nnx.vmap(lambda rngs: hj.nnx.PHMDense(4, 4, n=2, rngs=rngs), out_axes=axis)(
            rngs.split(3)
        )

    @nnx.scan(in_axes=(axis, nnx.Carry), out_axes=nnx.Carry)
    def run(layer, x):
        return layer(x)

    layer, x = chosen = case("phm", "dense", 2, 2)
    steps = [random_like(chosen.params(), seed) for seed in range(3)]
    stack, expected = holding(create, jax.tree.map(lambda *x: np.stack(x, axis), *steps)), x
    for params in steps:
        expected = definition(layer)(params, expected)
    if axis == 0:
        predict = spoiled(hj.prepare(stack, x, method=run))
    else:
        with pytest.warns(UserWarning, match="will build kernels in every call"):
            predict = hj.prepare(stack, x, method=run)
    assert_close(predict(x), expected)


class Step(nn.Module):
    wrap: type | None = None

    @nn.compact
    def __call__(self, x, _):
        layer = hj.PHMDense(4, n=2, name="dense")
        return (self.wrap(layer)(x, update_stats=False) if self.wrap else layer(x)), None


def lifted(transform, wrap=None, **axes):
    """A model, and an input and variables for it, whose layer runs three times or side by side."""
    size = {"length": 3} if transform is nn.scan else {"in_axes": (0, None)}
    model = transform(Step, split_rngs={"params": False}, **size, **axes)(wrap)
    x = random_like(np.zeros((3, 4), np.float32), 1)
    return model, random_like(jax.eval_shape(model.init, jax.random.key(0), x, None)), x


@pytest.mark.parametrize(
    ("transform", "axes"),
    [
        (nn.scan, {"variable_axes": {"params": 0}}),
        (nn.scan, {"variable_axes": {"params": 0, "prepared": 0}}),
        (nn.scan, {"variable_broadcast": "params"}),
        (nn.vmap, {"variable_axes": {"params": 0}}),
        (nn.vmap, {"variable_axes": {"params": None}}),
    ],
)
def test_weights_are_prepared_under_lifted_transforms(transform, axes):
    model, variables, x = lifted(transform, **axes)
    predict = hj.prepare(model, variables, x, None)
    assert_close(spoiled(predict)(x, None), jax.jit(model.apply)(variables, x, None))


@pytest.mark.parametrize("axes", [{"params": 0, "batch_stats": 0}, {True: 0}], ids=str)
def test_a_layer_that_cannot_be_prepared_is_named_and_still_right(axes):
    model, variables, x = lifted(nn.scan, nn.SpectralNorm, variable_axes=axes)
    with pytest.warns(UserWarning, match="dense will build kernels in every call"):
        predict = hj.prepare(model, variables, x, None)
    assert_close(predict(x, None), jax.jit(model.apply)(variables, x, None))


def test_several_inputs_and_options():
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x, gates, *, negate, shift):
            y = hj.QuaternionDense(12, name="dense")(x) * gates["open"] + shift
            return -y if negate else y

    layer, x = chosen = case("quaternion", "dense")
    variables, gates = {"params": {"dense": chosen.params()}}, {"open": np.arange(12.0)}
    predict = spoiled(hj.prepare(Gated(), variables, x, gates, negate=True, shift=1.0))
    gated = definition(layer)(chosen.params(), x) * gates["open"]
    assert_close((predict(x, gates), predict(x, gates, shift=2.0)), (-gated - 1, -gated - 2))


@pytest.mark.parametrize("method", ["block", "factored"])
def test_weights_for_real_input_do_not_drop_an_imaginary_part(method):
    layer, x = chosen = case("quaternion", "dense")
    predict = hj.prepare(layer.clone(method=method), {"params": chosen.params()}, x)
    assert_close(predict(1j * x), definition(layer)(chosen.params(), 1j * x))


def test_making_everything_mutable_does_not_freeze_the_weights():
    layer, x = chosen = case("phm", "dense")
    _, state = jax.eval_shape(lambda: layer.apply({"params": chosen.params()}, x, mutable=True))
    assert state.keys() == {"params"}


@pytest.mark.parametrize(
    ("layer", "products"),
    [
        (hj.HyperDense(2048, algebra="complex"), 3 / 4),
        (hj.QuaternionDense(2048), 8 / 16),
        (hj.PHMDense(2048, n=8, algebra="octonion", learn_rule=False), 30 / 64),
    ],
    ids=["complex", "quaternion", "octonion"],
)
def test_the_fast_path_multiplies_by_the_factorised_weights(layer, products):
    layer, x = layer.clone(method="factored"), np.zeros((1, 64), np.float32)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    predict = jax.eval_shape(lambda v: hj.prepare(layer, v, x), variables)
    assert (
        sum(leaf.size for leaf in jax.tree.leaves(predict.args[0]["prepared"]))
        == products * 64 * 2048
    )


@pytest.mark.parametrize("method", ["auto", "block", "winograd"])
def test_each_call_of_a_prepared_convolution_has_its_own_scale(method):
    layer, x = chosen = case("quaternion", "2d")

    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x):
            conv = layer.clone(method=method, parent=self, name="conv")
            return conv(x, scale=jnp.full(layer.features, x.max())), conv(x)

    predict = hj.prepare(Gated(), {"params": {"conv": chosen.params()}}, x)
    y = definition(layer)(chosen.params(), 3 * x)
    assert_close(predict(3 * x), (3 * x.max() * y, y))


def test_a_wrapper_that_rewrites_all_variables_spoils_only_its_own_layer():
    class Doubling(nn.Module):
        @nn.compact
        def __call__(self, x):
            double = functools.partial(jax.tree.map, lambda leaf: 2 * leaf)
            kind = nn.map_variables(hj.QuaternionDense, trans_in_fn=double, mutable=True)
            return kind(12, name="wrapped")(x) + hj.QuaternionDense(12, name="plain")(x)

    layer, x = chosen = case("quaternion", "dense")
    variables = {"params": dict.fromkeys(["wrapped", "plain"], chosen.params())}
    with pytest.warns(UserWarning, match="prepare: wrapped will build kernels"):
        predict = hj.prepare(Doubling(), variables, x)
    assert predict.args[0]["prepared"].keys() == {"plain"}
    assert_close(predict(x), 3 * definition(layer)(chosen.params(), x))
