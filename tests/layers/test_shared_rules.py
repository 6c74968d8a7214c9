"""A shared rule stays one rule under Flax's transforms, or is refused."""

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict

import hyperjax as hj
from hyperjax.models.classifier import initial_variables
from hyperjax.testing import assert_close, random_like

KEY, X = jax.random.key(0), np.linspace(-1, 1, 12, dtype="f").reshape(3, 4)
OVER_PARAMS = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
UNSPLIT = {"split_rngs": {"params": False}}


def with_rule(rule):
    return functools.partial(hj.PHMDense, n=2, shared_rule=rule)


class Step(nn.Module):
    """Takes a rule, or a partial of a layer that has it. With neither, it makes its own."""

    given: Any = None

    @nn.compact
    def __call__(self, x, _=None):
        given = self.given or hj.PHMRule(2, name="given")
        dense = with_rule(given) if isinstance(given, hj.PHMRule) else given
        return dense(4, use_bias=False, name="dense")(x), None


def twice(kind):
    return lambda given, x: kind(given)(kind(given)(x)[0])[0]


def once(kind, *arguments):
    return lambda given, x: kind(given, name="stack")(x, *arguments)[0]


STACKING = {
    "scan": once(nn.scan(Step, length=3, **OVER_PARAMS), None),
    "scan_as_long_as_n": once(nn.scan(nn.remat(Step), length=2, **OVER_PARAMS), None),
    "scan_of_one_key": once(nn.scan(Step, length=3, **OVER_PARAMS | UNSPLIT), None),
    "vmap": once(nn.vmap(Step, **OVER_PARAMS)),
}
OTHERS = {
    "remat": twice(nn.remat(Step)),
    "jit": twice(nn.jit(Step)),
    "weight_norm": twice(lambda given: nn.WeightNorm(Step(given))),
    "scan_over_time": once(nn.scan(Step, length=3, variable_broadcast="params", **UNSPLIT), None),
    "vmap_over_examples": once(nn.vmap(Step, variable_axes={"params": None}, **UNSPLIT)),
}


class Model(nn.Module):
    run: Any
    give: Any

    @nn.compact
    def __call__(self, x):
        return self.run(self.give(), x)


def made_here():
    return hj.PHMRule(2, name="shared")


def rule_shapes(model, x=X):
    shapes = jax.eval_shape(model.init, KEY, x)
    return [leaf.shape for path, leaf in flatten_dict(shapes).items() if path[-1] == "rule"]


def product(x, rule, kernel):
    return x @ sum(jax.numpy.kron(a.T, s) for a, s in zip(rule, kernel, strict=True))


@pytest.mark.parametrize("name", STACKING | OTHERS)
def test_a_rule_in_a_partial_is_one(name):
    model = Model((STACKING | OTHERS)[name], lambda: with_rule(made_here()))
    assert rule_shapes(model) == [(2, 2, 2)]


@pytest.mark.parametrize("name", OTHERS)
def test_a_rule_in_a_field_is_one_where_no_parameter_is_stacked(name):
    assert rule_shapes(Model(OTHERS[name], made_here)) == [(2, 2, 2)]


def test_a_rule_that_is_first_used_under_remat_scan_is_one():
    class Block(Step):
        def __call__(self, x):
            return super().__call__(x)[0]

    stack = nn.remat_scan(Block, lengths=(2, 2))
    model = Model(lambda dense, x: stack(dense)(x), lambda: with_rule(made_here()))
    assert jax.jit(model.init)(KEY, X)["params"]["shared"]["rule"].shape == (2, 2, 2)


def test_a_rule_that_nothing_uses_is_no_part_of_a_run():
    model = Model(lambda _, x: nn.Dense(2, name="head")(x), made_here)
    variables = jax.eval_shape(lambda: initial_variables(model, KEY, (4,)))
    assert list(variables["params"]) == ["head"]


def test_every_layer_of_a_scan_trains_the_one_rule():
    def unrolled(variables):
        x, params = X, variables["params"]
        for kernel in params["stack"]["dense"]["kernel"]:
            x = product(x, params["shared"]["rule"], kernel)
        return x.sum()

    model = Model(STACKING["scan"], lambda: with_rule(made_here()))
    variables = jax.jit(model.init)(KEY, X)
    gradient = jax.jit(jax.grad(lambda variables: model.apply(variables, X).sum()))(variables)
    assert_close(gradient, jax.jit(jax.grad(unrolled))(variables), 1e-5)


@pytest.mark.parametrize("name", STACKING)
def test_a_rule_that_would_be_stacked_is_refused(name):
    outside = hj.PHMRule(2)
    for give in (made_here, lambda: outside):
        with pytest.raises(ValueError, match=r"a copy of this shared rule.*functools\.partial"):
            rule_shapes(Model(STACKING[name], give))


def test_a_rule_that_is_in_use_is_not_sliced_by_a_scan():
    def run(rule, x):
        return STACKING["scan"](rule, with_rule(rule)(4)(x))

    with pytest.raises(ValueError, match="a copy of this shared rule"):
        rule_shapes(Model(run, made_here))


@pytest.mark.parametrize("name", ["scan", "vmap", "remat", "jit", "weight_norm"])
def test_a_rule_that_each_transformed_layer_would_adopt_is_refused(name):
    dense = with_rule(hj.PHMRule(2))
    with pytest.raises(ValueError, match="belongs to no module outside"):
        rule_shapes(Model((STACKING | OTHERS)[name], lambda: dense))


def test_a_rule_from_outside_is_not_stacked_with_a_whole_model_or_with_a_loop():
    dense = with_rule(hj.PHMRule(2))

    class Recurrent(Step):
        @nn.compact
        def __call__(self, x, _):
            return nn.RNN(hj.HyperGRUCell(4, self.given))(x), None

    for model in (
        nn.vmap(Step, **OVER_PARAMS)(dense),
        Model(once(nn.scan(Recurrent, length=3, **OVER_PARAMS), None), lambda: dense),
    ):
        with pytest.raises(ValueError, match="belongs to no module outside"):
            rule_shapes(model)


def test_a_rule_from_outside_serves_an_init_that_opens_only_the_parameters():
    model = Step(with_rule(hj.PHMRule(2)))
    variables = jax.jit(functools.partial(model.init, mutable="params"))(KEY, X)
    params = nn.unbox(variables)["params"]["dense"]
    expected = product(X, params["shared_rule"]["rule"], params["kernel"])
    assert_close(jax.jit(model.apply)(variables, X)[0], expected, 1e-5)


def test_a_rule_made_in_setup_must_be_an_attribute_to_cross_a_transform():
    class Stack(nn.Module):
        is_attribute: bool

        def setup(self):
            rule = hj.PHMRule(2)
            if self.is_attribute:
                self.rule = rule
            self.steps = nn.scan(Step, length=3, **OVER_PARAMS)(with_rule(rule))

        def __call__(self, x):
            return self.steps(x, None)

    assert rule_shapes(Stack(True)) == [(2, 2, 2)]
    with pytest.raises(ValueError, match="an attribute in its setup"):
        rule_shapes(Stack(False))


def test_a_rule_made_in_the_setup_of_a_stacked_module_is_each_layers_own():
    class Own(nn.Module):
        def setup(self):
            self.rule = hj.PHMRule(2)
            self.dense = with_rule(self.rule)(4)

        def __call__(self, x, _):
            return self.dense(x), None

    stack = nn.scan(Own, length=3, **OVER_PARAMS)
    assert rule_shapes(Model(lambda _, x: stack()(x, None), lambda: None)) == [(3, 2, 2, 2)]


def test_a_rule_from_outside_serves_a_whole_transformed_model_and_a_cell():
    dense = with_rule(hj.PHMRule(2))
    for model in (nn.remat(Step)(dense), nn.jit(Step)(dense), nn.RNN(hj.HyperGRUCell(4, dense))):
        assert rule_shapes(model) == [(2, 2, 2)]


def test_a_rule_made_inside_a_scan_is_each_layers_own_and_stored_stacks_still_run():
    own = nn.scan(Step, length=3, **OVER_PARAMS)()
    variables = random_like(jax.eval_shape(own.init, KEY, X, None))
    expected, params = X, variables["params"]
    for rule, kernel in zip(params["given"]["rule"], params["dense"]["kernel"], strict=True):
        expected = product(expected, rule, kernel)
    for model in (own, own.clone(given=hj.PHMRule(2))):
        assert_close(jax.jit(model.apply)(variables, X, None)[0], expected, 1e-5)


@pytest.mark.parametrize("transform", [nnx.vmap, nnx.scan])
def test_nnx_does_not_stack_a_rule_either(transform):
    def create(rule, key):
        return hj.nnx.PHMDense(4, 4, n=2, shared_rule=rule, rngs=nnx.Rngs(key))

    rule, keys = hj.nnx.PHMRule(2, rngs=nnx.Rngs(0)), jax.random.split(KEY, 3)
    with pytest.raises(ValueError, match="shared_rule/rule"):
        transform(create, in_axes=(None, 0), out_axes=0)(rule, keys)
