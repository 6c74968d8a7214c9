"""Compacter's block and the Kronecker updates, against sums of `numpy.kron`."""

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.nnx import AdapterParam, add_adapters, merge_adapters
from hyperjax.testing import assert_close, random_like
from tests.sequences.twins import filled, normal, random_params

call = jax.jit(lambda model, x: model(x))


def kronecker_sum(params):
    parts = np.einsum("c...r,cro->c...o", params["kernel_left"], params["kernel_right"])
    return sum(np.kron(rule.T, part) for rule, part in zip(params["rule"], parts, strict=True))


def at_random(make):
    """``make(rngs)`` with random parameters, and without compiling its initialisers."""
    graph, state = jax.eval_shape(lambda: nnx.split(make(nnx.Rngs(0))))
    return nnx.merge(graph, jax.device_put(random_like(state)), copy=True)


def adapted(model, **options):
    add_adapters(model, rngs=nnx.Rngs(1), **options)
    return model


def test_compacters_block_is_its_definition_in_both_frameworks():
    x, block = normal(3, 12), hj.PHMAdapter(reduction=4, n=2)
    params = random_params(block, x)
    assert params["down"]["bias"].shape == (4,)  # Three, rounded up to whole numbers.
    hidden = nn.gelu(x @ kronecker_sum(params["down"]) + params["down"]["bias"])
    expected = x + hidden @ kronecker_sum(params["up"]) + params["up"]["bias"]
    twin = filled(lambda rngs: hj.nnx.PHMAdapter(12, reduction=4, n=2, rngs=rngs), params)
    assert_close([jax.jit(block.apply)({"params": params}, x), call(twin, x)], 2 * [expected])


def test_a_new_block_changes_nothing_but_can_learn():
    x, block = normal(3, 4), hj.PHMAdapter(reduction=2, n=2)

    @jax.jit
    def results():
        y, variables = block.init_with_output(jax.random.key(0), x)
        slopes = jax.grad(lambda variables: block.apply(variables, x).sum())(variables)
        return y, hj.nnx.PHMAdapter(4, 2, 2, rngs=nnx.Rngs(0))(x), slopes["params"]["up"]

    *outputs, slopes = results()
    np.testing.assert_array_equal(outputs, [x, x])
    assert np.all(slopes["kernel_left"] != 0)


def test_compacter_has_the_papers_size_on_t5_base():
    def make():
        rule = hj.nnx.PHMRule(4, rngs=nnx.Rngs(0))
        return nnx.List(
            hj.nnx.PHMAdapter(768, shared_rule=rule, rngs=nnx.Rngs(0)) for _ in range(2)
        )

    two, rule, layer_norms = (
        sum(x.size for x in jax.tree.leaves(nnx.state(nnx.eval_shape(make), AdapterParam))),
        64,
        62,
    )
    assert 24 * (two - rule) + rule + layer_norms * 768 == 161_728


class Rectified(nnx.Linear):
    def __call__(self, x):
        return nnx.relu(super().__call__(x))


LAYERS = {
    "linear": (lambda r: nnx.Linear(5, 7, rngs=r), (2, 5)),
    "subclass": (lambda r: Rectified(4, 6, rngs=r), (2, 4)),
    "general": (lambda r: nnx.LinearGeneral((2, 3), (2, 2), axis=(-2, -1), rngs=r), (2, 2, 3)),
    "einsum": (lambda r: nnx.Einsum("bhi,hio->bho", (2, 3, 4), rngs=r), (1, 2, 3)),
    "conv": (lambda r: nnx.Conv(6, 4, (2, 3), feature_group_count=2, rngs=r), (1, 4, 4, 6)),
    "transposed": (lambda r: nnx.ConvTranspose(3, 4, 2, transpose_kernel=True, rngs=r), (1, 4, 3)),
    "ours": (lambda r: hj.nnx.QuaternionConv(8, 12, 2, rngs=r), (1, 3, 8)),
}


@pytest.mark.parametrize("is_whole_model", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_an_adapted_layer_and_its_merger_have_the_kronecker_sum_added(name, is_whole_model):
    def layer_of(model):
        return model if is_whole_model else model.layers[0]

    def create(rngs):
        return adapted(make(rngs) if is_whole_model else nnx.Sequential(make(rngs)), n=2, rank=2)

    make, shape = LAYERS[name]
    x, model = normal(*shape), at_random(create)
    layer = layer_of(model)
    params = jax.device_get(nnx.to_pure_dict(nnx.state(layer)))
    *_, inputs, outputs = (6, 4) if name == "general" else params["kernel"].shape
    update = kronecker_sum(params.pop("adapter"))[..., :inputs, :outputs]
    params["kernel"] = params["kernel"] + update.reshape(params["kernel"].shape)
    plain = filled(make, params)

    assert_close(call(layer, x), call(plain, x))
    if not is_whole_model:
        assert isinstance(layer, type(plain))
        assert_close(layer.kernel, params["kernel"])
    merge_adapters(model)
    layer = layer_of(model)
    assert type(layer) is type(plain)
    assert_close(call(layer, x), call(plain, x))
    assert_close(nnx.to_pure_dict(nnx.state(layer)), params)


def test_a_mask_covers_the_update_too():
    def make(rngs):
        return nnx.Conv(2, 2, 1, use_bias=False, mask=np.tri(2, dtype="f")[None], rngs=rngs)

    for wrap in (lambda layer: layer, nnx.Sequential):
        model = adapted(wrap(make(nnx.Rngs(0))), n=2)
        nnx.update(model, jax.device_put(random_like(nnx.state(model, nnx.Param))))
        layer = getattr(model, "layers", [model])[0]
        params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
        kernel = np.tri(2) * (params["kernel"] + kronecker_sum(params["adapter"]))
        assert_close(model(np.eye(2)[None]), kernel)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.tanh) for _ in "ab")
        self.head = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


def test_adapters_start_at_zero_and_are_trained_and_saved_alone(tmp_path):
    x, model = normal(8, 4), at_random(Net)
    frozen, before = jax.device_get(nnx.to_pure_dict(nnx.state(model))), call(model, x)
    fresh = adapted(nnx.clone(model))
    np.testing.assert_array_equal(call(adapted(model), x), before)

    @nnx.jit
    def step(model, optimiser):
        loss = nnx.value_and_grad(
            lambda m: (m(x) ** 2).mean(), argnums=nnx.DiffState(0, AdapterParam)
        )
        value, slopes = loss(model)
        optimiser.update(model, slopes)
        return value

    optimiser = nnx.Optimizer(model, optax.adam(0.05), wrt=AdapterParam)
    losses = [step(model, optimiser) for _ in range(30)]
    assert losses[-1] < losses[0] / 4
    assert_close(nnx.to_pure_dict(nnx.state(model, nnx.Not(AdapterParam))), frozen, 0)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "adapters", nnx.state(model, AdapterParam))
        checkpointer.wait_until_finished()
        nnx.update(
            fresh, checkpointer.restore(tmp_path / "adapters", nnx.state(fresh, AdapterParam))
        )
    np.testing.assert_array_equal(call(fresh, x), call(model, x))


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [("blocks", [1, 1, 0]), ("*/1/layers/0", [0, 1, 0]), (["head", "blocks/0"], [1, 0, 1])],
)
def test_patterns_choose_layers(patterns, expected):
    model = nnx.eval_shape(lambda: adapted(Net(nnx.Rngs(0)), patterns=patterns))
    layers = [*(block.layers[0] for block in model.blocks), model.head]
    assert [hasattr(layer, "adapter") for layer in layers] == expected


def test_each_layer_of_a_scanned_stack_has_its_own_update():
    def make(rngs):
        stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
        return adapted(stack(jax.random.split(rngs(), 3)), n=2)

    x, stack = normal(2, 4), at_random(make)
    expected = x
    for i in range(3):
        params = jax.tree.map(
            lambda leaf, i=i: np.asarray(leaf)[i], nnx.to_pure_dict(nnx.state(stack))
        )
        expected = expected @ (params["kernel"] + kronecker_sum(params["adapter"])) + params["bias"]
    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    assert_close(scan(x, stack), expected)
    merge_adapters(stack)
    assert_close(scan(x, stack), expected)


def test_a_layer_in_two_places_stays_one_also_in_a_plain_list():
    class Twice(nnx.Module, pytree=False):
        def __init__(self, rngs):
            self.first = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
            self.rest = {"steps": [self.first]}

    model = at_random(lambda rngs: adapted(Twice(rngs), n=2))
    params = jax.device_get(nnx.to_pure_dict(nnx.state(model)))["first"]
    kernel = params["kernel"] + kronecker_sum(params["adapter"])
    assert model.rest["steps"][0] is model.first
    assert_close(model.first(np.eye(4)), kernel)
    merge_adapters(model)
    assert model.rest["steps"][0] is model.first
    assert_close(model.first.kernel[...], kernel)


def test_one_layer_of_a_model_is_converted_merged_and_adapted_again_on_its_own():
    x, model = normal(2, 4), at_random(lambda rngs: adapted(Net(rngs), n=2))
    expected, params = call(model, x), nnx.to_pure_dict(nnx.state(model.head))
    kernel = params["kernel"] + kronecker_sum(params["adapter"])
    assert_close(hj.to_real(model.head)["kernel"], kernel)
    merge_adapters(model.head)
    assert_close((call(model, x), model.head.kernel[...]), (expected, kernel), 1e-5)
    add_adapters(model, patterns="head", rngs=nnx.Rngs(3))
    assert_close(call(model, x), expected, 1e-5)
    merge_adapters(model)
    assert type(model.head) is nnx.Linear
    assert_close(call(model, x), expected, 1e-5)


def test_a_layer_keeps_what_it_gained_while_it_was_adapted():
    model = adapted(at_random(Net))
    model.head.seen = nnx.Variable(7)
    merge_adapters(model)
    assert model.head.seen.get_value() == 7


def test_merging_leaves_a_tied_layer_alone():
    def make(rngs):
        model = Net(rngs)
        model.blocks[0].layers[0].kernel = model.head.kernel
        return adapted(model, patterns="head")

    x, model = normal(2, 4), at_random(make)
    expected = call(model, x)
    merge_adapters(model)
    assert_close(call(model, x), expected)


def weight_norm(make, **options):
    return lambda rngs: nnx.WeightNorm(make(rngs), rngs=rngs, **options)


def stacked(make):
    return lambda rngs: nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs(), 3))


LINEAR, CONV = LAYERS["linear"][0], LAYERS["conv"][0]
WRAPPED = {
    "linear": (weight_norm(LINEAR), (2, 5)),
    "whole_kernel": (weight_norm(LINEAR, feature_axes=None), (2, 5)),
    "two_axes": (weight_norm(CONV, feature_axes=(-1, 0)), (1, 4, 4, 6)),
    "ours": (weight_norm(LAYERS["ours"][0]), (1, 3, 8)),
    "block": (weight_norm(Net), (2, 4)),
    "bias_alone": (weight_norm(LINEAR, variable_filter=nnx.PathContains("bias")), (2, 5)),
    "stack": (stacked(weight_norm(LINEAR)), (3, 2, 5)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_merging_inside_a_weight_norm_keeps_the_values(name):
    make, shape = WRAPPED[name]
    x, model = normal(*shape), at_random(lambda rngs: adapted(make(rngs), n=2))
    run = jax.jit(jax.vmap(call)) if name == "stack" else call
    expected = run(model, x)
    merge_adapters(model)
    assert_close(run(model, x), expected, 1e-5)


def test_a_wrapper_that_can_take_no_update_is_refused_and_nothing_changes():
    def before(make):
        return lambda rngs: adapted(make(rngs))

    def spectral_norm(make):
        return lambda rngs: nnx.SpectralNorm(make(rngs), rngs=rngs)

    with pytest.raises(ValueError, match="layer_instance is inside a SpectralNorm"):
        nnx.eval_shape(lambda: before(spectral_norm(LINEAR))(nnx.Rngs(0)))
    for make in (
        before(weight_norm(LINEAR, use_scale=False)),
        before(weight_norm(weight_norm(LINEAR))),
        weight_norm(before(LINEAR), variable_filter=nnx.Param),
        spectral_norm(before(LINEAR)),
    ):
        model = at_random(lambda rngs, make=make: nnx.List([before(LINEAR)(rngs), make(rngs)]))
        with pytest.raises(ValueError, match=r"1/layer_instance.* cannot be merged"):
            merge_adapters(model)
        assert hasattr(model[0], "adapter")


def test_to_real_has_the_updates_and_leaves_the_model_alone():
    def make(dense, rngs):
        normed = weight_norm(lambda rngs: nnx.Linear(8, 4, rngs=rngs))(rngs)
        return nnx.Sequential(dense(4, 8, rngs=rngs), nnx.tanh, normed, nnx.Linear(4, 3, rngs=rngs))

    x, twin = normal(2, 4), at_random(lambda rngs: make(nnx.Linear, rngs))
    model = at_random(lambda rngs: adapted(make(hj.nnx.QuaternionDense, rngs), n=2))
    expected = call(model, x)
    for arguments in [(model,), (nnx.eval_shape(lambda: nnx.clone(model)), nnx.state(model))]:
        nnx.update(twin, hj.to_real(*arguments))
        assert_close(call(twin, x), expected, 1e-5)
    assert hasattr(model.layers[0], "adapter")
    np.testing.assert_array_equal(call(model, x), expected)


def test_variables_with_an_update_that_the_model_lacks_are_refused():
    layer = at_random(lambda rngs: hj.nnx.QuaternionDense(4, 4, rngs=rngs))
    state = nnx.to_pure_dict(nnx.state(adapted(nnx.clone(layer))))
    for model in (layer, hj.QuaternionDense(4)):
        with pytest.raises(ValueError, match="adapter"):
            hj.to_real(model, state)


def test_from_real_fits_the_kernel_with_its_update():
    real = at_random(lambda rngs: adapted(nnx.Linear(4, 4, rngs=rngs), n=2))
    layer, x = at_random(lambda rngs: hj.nnx.PHMDense(4, 4, n=1, rngs=rngs)), normal(2, 4)
    nnx.update(layer, hj.from_real(layer, real).params)
    assert_close(call(layer, x), call(real, x), 1e-5)
    for arguments in [(layer, nnx.state(real)), (adapted(nnx.clone(layer)), real)]:
        with pytest.raises(ValueError, match="merge_adapters first"):
            hj.from_real(*arguments)


def test_mistakes_are_named_and_change_nothing():
    model = adapted(at_random(Net), patterns="head")
    for options, message in [
        ({"patterns": ["blocks", "haed"]}, "'haed' matches no layer. The paths are 'blocks/0/"),
        ({"patterns": []}, "patterns is empty"),
        ({"rank": 0}, "rank must be an integer"),
        ({}, "head already has an adapter"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapted(model, **options)
    assert list(nnx.state(model, AdapterParam)) == ["head"]
    with pytest.raises(ValueError, match=r"must be an nnx\.Module; got Dense"):
        adapted(nn.Dense(4))
    with pytest.raises(ValueError, match="has no linear or convolution layer"):
        adapted(nnx.Dropout(0.1))
    with pytest.raises(ValueError, match="has nothing that add_adapters added"):
        merge_adapters(model.blocks)
    with pytest.raises(ValueError, match=r"PHMAdapter: 6 features .* use 4 or 8"):
        hj.nnx.PHMAdapter(6, rngs=nnx.Rngs(0))
