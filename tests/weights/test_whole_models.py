"""Conversion of whole models, of NNX modules, and to PHM layers of low rank."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.testing import assert_close, random_like
from tests.data.refusals import refused


def drawn(model, x):
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), x))
    return jax.tree.map_with_path(lambda p, v: abs(v) if p[-1].key == "var" else v, variables)


def outputs(model, variables, x):
    return jax.jit(model.apply)(variables, x)


def test_a_resnet_with_a_padded_stem_and_head_becomes_the_real_one_and_comes_back():
    sizes = {"num_classes": 7, "width": 4, "blocks": (1,), "method": "block"}
    model, twin = hj.models.create("qphm18", **sizes), hj.models.create("resnet18", **sizes)
    x = random_like(np.zeros((2, 4, 4, 3), "f"))
    variables = drawn(model, x)
    real = hj.to_real(model, variables, x)
    assert_close(outputs(twin, real, x), outputs(model, variables, x), 1e-5)
    fit = hj.from_real(model, real, x)
    assert max(fit.errors.values()) < 1e-5 and {"stem/conv", "head"} < fit.errors.keys()
    assert_close(fit.variables["params"]["stem"], variables["params"]["stem"], 1e-5)


class Step(nn.Module):
    dense: object

    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(self.dense(4, name="dense")(x)), None


class Net(nn.Module):
    """It has a shared rule, a stack, and a layer that is real in both."""

    is_real: bool

    @nn.compact
    def __call__(self, x):
        shared = own = nn.Dense
        if not self.is_real:
            own = functools.partial(hj.PHMDense, n=2)
            shared = functools.partial(own, shared_rule=hj.PHMRule(2, name="shared"))
        x = shared(4, name="second")(shared(6, name="first")(x))
        stack = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return nn.Dense(3, name="head")(stack(own, name="stack")(x, None)[0])


X = np.linspace(-0.2, 0.2, 16, dtype="f").reshape(2, 8)


def test_shared_rules_and_stacks_go_both_ways():
    variables = drawn(Net(False), X)
    real, y = hj.to_real(Net(False), variables, X), outputs(Net(False), variables, X)
    assert_close(outputs(Net(True), real, X), y, 1e-5)
    fit = hj.from_real(Net(False), real, X)
    assert jax.tree.map(np.shape, fit.variables) == jax.tree.map(np.shape, variables)
    assert_close(outputs(Net(False), fit.variables, X), y, 1e-4)


def test_the_errors_are_those_of_the_expanded_kernels():
    real = drawn(Net(True), X)
    fit = hj.from_real(Net(False), real, X)
    again = hj.to_real(Net(False), fit.variables, X)

    def kernel(variables, name):
        return np.ravel(functools.reduce(dict.get, name.split("/"), variables["params"])["kernel"])

    def error(*names):
        a, b = (np.concatenate([kernel(tree, name) for name in names]) for tree in (again, real))
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    names = ("first", "second", "stack/dense")
    assert fit.errors == pytest.approx({name: error(name) for name in names}, rel=1e-4)
    assert fit.error == pytest.approx(error(*names), rel=1e-4)


def test_a_model_that_is_no_twin_is_refused_by_name():
    params = drawn(Net(True), X)["params"]
    params["other"], params["head"]["bias"] = params.pop("first"), np.ones(2)
    with refused(
        "Missing keys: first/kernel", "other/kernel", "head/bias is (2) and should be (3)"
    ):
        hj.from_real(Net(False), {"params": params}, X)
    with refused("Missing", "shared/rule"):
        hj.to_real(Net(False), {"params": params}, X)
    with pytest.raises(ValueError, match="must have 'params'"):
        hj.from_real(Net(False), params, X)


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_a_layer_whose_components_a_wrapper_normalises_has_no_real_twin(name):
    options = {"update_stats": False} if name == "SpectralNorm" else {}
    linen = getattr(nn, name)(nn.Sequential([hj.QuaternionDense(4)]))
    variables = jax.eval_shape(lambda: linen.init(jax.random.key(0), X, **options))
    rngs = nnx.Rngs(0)
    wrapped = getattr(nnx, name)(hj.nnx.QuaternionDense(8, 4, rngs=rngs), rngs=rngs)
    for convert in (hj.to_real, hj.from_real):
        with refused("layer_instance/layers_0 has no real counterpart", name):
            convert(linen, variables, X, **options)
        with refused("layer_instance has no real counterpart", name):
            convert(wrapped, wrapped)


@pytest.mark.parametrize("length", [3, 4])
def test_a_stack_along_another_axis_is_refused(length):
    axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
    model, x = nn.Sequential([nn.vmap(hj.QuaternionDense, **axes)(8)]), np.ones((length, 4), "f")
    with refused("another axis than the first"):
        hj.to_real(model, jax.eval_shape(model.init, jax.random.key(0), x), x)


def test_arrays_outside_variables_are_copied_both_ways():
    class Shifted(nnx.Module):
        def __init__(self, dense, shift):
            self.shift, self.dense = jnp.full(8, shift), dense(8, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.dense(x + self.shift)

    model, real = Shifted(hj.nnx.QuaternionDense, 1.0), Shifted(nnx.Linear, 0.0)
    again = Shifted(hj.nnx.QuaternionDense, 2.0)
    nnx.update(real, hj.to_real(model))
    nnx.update(again, hj.from_real(again, real).variables)
    assert_close([real(X), again(X)], 2 * [model(X)], 1e-5)


def test_nnx_layers_and_models():
    def network(dense, rngs):
        layers = dense(8, 4, rngs=rngs), nnx.Dropout(0, rngs=rngs), dense(4, 4, rngs=rngs)
        return nnx.Sequential(*layers)

    def compact(rngs):
        shared = hj.nnx.PHMRule(2, rngs=rngs)
        return network(functools.partial(hj.nnx.PHMDense, n=2, shared_rule=shared), rngs)

    def filled(make, seed):
        graph, params, _ = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))), nnx.Param, ...)
        rest = nnx.state(network(lambda *_, rngs: nnx.Module(), nnx.Rngs(0)))
        return nnx.merge(graph, random_like(params, seed), rest)

    model, other = filled(compact, 0), filled(compact, 1)
    twin = filled(functools.partial(network, nnx.Linear), 2)
    nnx.update(twin, hj.to_real(model))
    nnx.update(other, hj.from_real(other, twin).variables)
    assert_close(twin(X), model(X), 1e-5)
    assert_close(other(X), model(X), 1e-5)

    linear, zeros = twin.layers[0], nnx.initializers.zeros
    layer = hj.nnx.PHMDense(8, 4, n=2, kernel_init=zeros, rngs=nnx.Rngs(0))
    nnx.update(layer, hj.from_real(layer, linear).params)
    assert_close(layer(X), linear(X), 1e-5)
    assert_close(hj.to_real(layer)["kernel"], linear.kernel[...], 1e-5)
    with pytest.raises(ValueError, match=r"\(8, 4\); got \(4, 4\)"):
        hj.from_real(layer, twin.layers[2])
    with pytest.raises(ValueError, match="whole model"):
        hj.from_real(model.layers[0], linear)


def expanded(params):
    parts = np.einsum("car,crb->cab", params["kernel_left"], params["kernel_right"])
    return sum(np.kron(a.T, s) for a, s in zip(params["rule"], parts, strict=True))


@pytest.mark.parametrize(("n", "rank", "seed"), [(2, 1, 0), (3, 2, 1), (4, 1, 2)])
def test_a_sum_of_low_rank_is_recovered(n, rank, seed):
    shapes = {"rule": (n, n, n), "kernel_left": (n, 9, rank), "kernel_right": (n, rank, 8)}
    real = expanded(random_like({name: np.zeros(shape) for name, shape in shapes.items()}, seed))
    params, error = hj.from_real(hj.PHMDense(8 * n, n=n, rank=rank), {"kernel": real})
    assert error < 1e-5
    assert_close(expanded(params), real, 1e-4)


def test_with_an_orthogonal_rule_a_low_rank_truncates_each_component():
    real = random_like(np.zeros((10, 12)))
    (a, b), (c, d) = real.reshape(2, 5, 2, 6).swapaxes(1, 2)
    kept = sum(2 * np.sum(np.linalg.svdvals(part / 2)[:2] ** 2) for part in (a + d, b - c))
    layer = hj.PHMDense(12, n=2, rank=2, algebra="complex", learn_rule=False)
    error = hj.from_real(layer, {"kernel": real}).error
    assert error == pytest.approx((1 - kept / np.sum(real**2)) ** 0.5, rel=1e-5)
