"""The NNX layers behave as NNX's own do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import treescope
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import hyperjax as hj
from hyperjax.testing import assert_close, random_like
from tests.layers.oracles import definition

X = random_like(np.zeros((6, 4), np.float32))
PHM = definition(hj.PHMDense(4, n=2))


class Net(nnx.Module):
    def __init__(self, rngs):
        rule = hj.nnx.PHMRule(2, rngs=rngs)
        self.first = hj.nnx.PHMDense(4, 4, n=2, shared_rule=rule, rngs=rngs)
        self.norm = hj.nnx.HyperBatchNorm(4, 2, momentum=0.0, rngs=rngs)
        self.dropout = hj.nnx.HyperDropout(0.5, 2, rngs=rngs)
        self.second = hj.nnx.PHMDense(4, 4, n=2, shared_rule=rule, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


run = nnx.jit(lambda model: model(X))


@nnx.jit
def fresh(seed):
    return Net(nnx.Rngs(params=jax.random.key(seed), dropout=7))


def arrays(model, kind=nnx.Param):
    return jax.device_get(nnx.to_pure_dict(nnx.state(model, kind)))


def test_the_params_stream_alone_decides_the_weights_and_each_layer_gets_its_own():
    one, again, other = (arrays(fresh(seed)) for seed in (0, 0, 1))
    assert_close(one, again, 0)
    assert (one["first"]["kernel"] != other["first"]["kernel"]).all()
    assert (one["first"]["kernel"] != one["second"]["kernel"]).all()


def test_train_and_eval_reach_dropout_and_batch_norm():
    model = fresh(0)
    params = arrays(model)
    rule = params["first"]["shared_rule"]
    hidden = PHM(params["first"] | rule, X)
    assert (run(model) != run(model)).any()
    assert_close(model.norm.mean[...], hidden.mean(0))

    model.eval()
    model.norm.mean[...], model.norm.var[...] = jnp.ones(4), jnp.full(2, 4.0)
    assert_close(run(model), PHM(params["second"] | rule, (hidden - 1) / 2))
    assert_close(model.norm.mean[...], np.ones(4), 0)
    model.train()
    assert (run(model) != run(model)).any()
    assert_close(model.norm.mean[...], hidden.mean(0))

    view = nnx.view(model, deterministic=True, use_running_average=True)
    assert view.dropout.deterministic and view.norm.use_running_average
    assert not model.dropout.deterministic


def test_eval_reaches_the_batch_norm_of_a_decoder():
    decoder = nnx.eval_shape(
        lambda: hj.nnx.ClassIndependentDecoder(2, (23, 23, 1), rngs=nnx.Rngs(0))
    )
    assert not decoder.norm.use_running_average
    decoder.eval()
    assert decoder.norm.use_running_average


def test_a_shared_rule_stays_one_through_training_and_both_layers_train_it():
    @nnx.jit
    def step(model):
        optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        optimiser.update(model, nnx.grad(lambda model: model.second(model.first(X)).sum())(model))

    def loss(rule):
        return PHM(
            before["second"] | {"rule": rule}, PHM(before["first"] | {"rule": rule}, X)
        ).sum()

    model = fresh(0)
    before = arrays(model)
    step(model)
    for kept in (model, nnx.clone(model), nnx.merge(*nnx.split(model))):
        assert kept.first.shared_rule is kept.second.shared_rule
    rule, units = before["first"]["shared_rule"]["rule"], np.eye(8).reshape(8, 2, 2, 2)
    gradient = np.array([loss(rule + unit) - loss(rule - unit) for unit in units]) / 2  # Quadratic.
    assert_close(model.second.shared_rule(), rule - 0.1 * gradient.reshape(2, 2, 2))


def test_a_scan_over_a_stack_can_share_one_rule():
    axes = nnx.StateAxes({nnx.PathContains("shared_rule"): None, ...: 0})

    @nnx.jit
    def create():
        def one(rule, rngs):
            return hj.nnx.PHMDense(4, 4, n=2, shared_rule=rule, rngs=rngs)

        rngs = nnx.Rngs(0)
        return nnx.vmap(one, in_axes=(None, 0), out_axes=axes)(
            hj.nnx.PHMRule(2, rngs=rngs), rngs.split(3)
        )

    stack, expected = create(), X
    y = nnx.scan(lambda layer, x: layer(x), in_axes=(axes, nnx.Carry), out_axes=nnx.Carry)(stack, X)
    params = arrays(stack)
    for kernel, bias in zip(params["kernel"], params["bias"], strict=True):
        expected = PHM({"kernel": kernel, "bias": bias} | params["shared_rule"], expected)
    assert params["kernel"].shape == (3, 2, 2, 2)
    assert_close(y, expected)


def test_orbax_restores_into_an_abstract_model(tmp_path):
    model = fresh(0)
    run(model)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: fresh(1)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    assert restored.first.shared_rule is restored.second.shared_rule
    assert_close(arrays(restored, nnx.BatchStat), arrays(model, nnx.BatchStat), 0)
    assert_close(run(restored), run(model), 0)


def test_display_shows_fields_and_shapes(capsys):
    model = nnx.eval_shape(lambda: hj.nnx.QuaternionConv(4, 8, [3, 3], rngs=nnx.Rngs(0)))
    nnx.display(model)
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("QuaternionConv", "in_features", "(4, 3, 3, 1, 2)"))
    assert "QuaternionConv" in treescope.render_to_html(model, compressed=False)


SPLIT = (None, "in", "out")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_metadata": {"out_sharding": SPLIT}},
        {"kernel_init": nnx.with_partitioning(hj.initializers.he(), SPLIT)},
    ],
    ids=["metadata", "with_partitioning"],
)
def test_sharding_names_the_axes_of_the_real_kernel(options, axis_type):
    def specs(**fields):
        def create():
            bias = {"out_sharding": ("out",)}
            return hj.nnx.PHMConv(
                8, 8, 3, **options, **fields, bias_metadata=bias, rngs=nnx.Rngs(0)
            )

        with jax.set_mesh(jax.make_mesh((1, 1), ("in", "out"), (axis_type,) * 2)):
            state = nnx.state(nnx.eval_shape(create))
            return nnx.to_pure_dict(nnx.get_partition_spec(state))

    whole, factors = specs(), specs(rank=1)
    assert whole["kernel"] == PartitionSpec(None, None, "in", "out")
    assert (whole["bias"], whole["rule"]) == (PartitionSpec("out"), PartitionSpec())
    assert factors["kernel_left"] == PartitionSpec(None, None, "in", None)
    assert factors["kernel_right"] == PartitionSpec(None, None, "out")


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_prepared_layer_keeps_the_norm_around_it(wrapper):
    rngs = nnx.Rngs(0)
    model = wrapper(hj.nnx.QuaternionDense(4, 8, rngs=rngs), rngs=rngs)
    model.eval()
    assert_close(hj.prepare(model, X)(X), nnx.clone(model)(X))


def test_a_convolution_with_a_mask_is_made_from_shapes_alone():
    def make():
        return hj.nnx.QuaternionConv(4, 4, (3,), mask=jnp.ones((3, 1, 1)), rngs=nnx.Rngs(0))

    graph, _ = nnx.split(nnx.eval_shape(make))
    assert_close(nnx.merge(graph, nnx.state(make()))(X[None]), make()(X[None]))
