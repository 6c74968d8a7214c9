"""Capsule layers and decoders."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hyperjax import capsules, models
from hyperjax.testing import assert_close, assert_layer, random_like
from tests.capsules import oracles
from tests.capsules.oracles import normal


def random_variables(layer, *args):
    return random_like(jax.eval_shape(layer.init, jax.random.key(0), *args))


def votes(transform, x):
    """Input ``i`` is of type ``i mod types``."""
    each = [np.einsum("bd,ode->boe", x[:, i], transform[i % len(transform)]) for i in range(6)]
    return np.stack(each, 1)


@pytest.mark.parametrize(
    "options", [{}, {"shared_types": 2, "iterations": 2, "softmax_over": "inputs"}], ids=str
)
def test_routed_capsules(options):
    layer, x = capsules.RoutedCapsules(4, 5, **options), 0.3 * normal(2, 6, 3)

    def route(params, x):
        return oracles.route(votes(params["transform"], x), layer.iterations, layer.softmax_over)

    assert_layer(layer, x, lambda params, x: route(params, x)[0])
    variables = random_variables(layer, x)
    assert variables["params"]["transform"].shape == (layer.shared_types or 6, 4, 3, 5)
    _, state = jax.jit(lambda v: layer.apply(v, x, mutable="intermediates"))(variables)
    assert_close(state["intermediates"]["couplings"][0], route(variables["params"], x)[1])


def test_shared_transforms_do_not_mind_where_a_part_is():
    layer, x = capsules.RoutedCapsules(4, 5, shared_types=2), normal(2, 6, 3)
    apply, variables = jax.jit(layer.apply), random_variables(layer, x)
    assert_close(apply(variables, np.roll(x, 2, axis=1)), apply(variables, x))
    assert apply(variables, normal(1, 10, 3)).shape == (1, 4, 5)


@pytest.mark.parametrize(
    ("count", "dim", "softmax_over"), [(5, 32, "outputs"), (100, 4, "outputs"), (20, 8, "inputs")]
)
def test_gain_is_the_length_of_the_first_sum_of_votes(count, dim, softmax_over):
    layer = capsules.RoutedCapsules(count, dim, iterations=1, softmax_over=softmax_over, gain=0.5)
    x = normal(8, 12, 6)
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    lengths = np.linalg.norm(jax.jit(layer.init_with_output)(jax.random.key(0), x)[0], axis=-1)
    assert np.mean(lengths / (1 - lengths)) ** 0.5 == pytest.approx(0.5, rel=0.05)


def stack(*sizes, **options):
    return nn.Sequential([capsules.RoutedCapsules(*size, **options) for size in sizes])


def test_a_stack_learns_from_its_initialisation():
    model, optimiser = stack((20, 4), (7, 9), (3, 5), iterations=2), optax.adam(0.01)
    x, labels = oracles.squash(normal(12, 5, 8)).astype(np.float32), np.arange(12) % 3

    def loss(variables):
        lengths = capsules.length(model.apply(variables, x))
        return capsules.margin_loss(lengths, labels).mean(), lengths

    def step(state, _):
        gradients, lengths = jax.grad(loss, has_aux=True)(state[0])
        updates, moments = optimiser.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), lengths

    @jax.jit
    def train(key):
        variables = model.init(key, x)
        return jax.lax.scan(step, (variables, optimiser.init(variables)), length=150)[1]

    lengths = np.asarray(train(jax.random.key(0)))
    assert 0.3 < lengths[0].mean() < 0.95
    np.testing.assert_array_equal(lengths[-1].argmax(-1), labels)


def test_a_stack_has_finite_gradients_at_zero_in_bfloat16():
    model, x = stack((4, 6), (3, 5), dtype=jnp.bfloat16), np.zeros((1, 5, 8), np.float32)

    def loss(variables, x):
        return capsules.margin_loss(capsules.length(model.apply(variables, x)), np.array([1])).sum()

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(random_variables(model, x), x)
    assert value == pytest.approx(0.9**2)
    chex.assert_tree_all_finite(gradients)


def test_convolutional_primary_capsules():
    def definition(params, x):
        x = oracles.convolve(
            np.maximum(oracles.convolve(x, params["conv"]), 0), params["capsules"], 2
        )
        return oracles.squash(x.reshape(len(x), -1, 4))

    layer = capsules.ConvPrimaryCapsules(2, 4, features=5, window=3)
    assert_layer(layer, normal(2, 8, 7, 3), definition)


@pytest.mark.parametrize(
    ("method", "window", "channels"),
    [
        ("block", 3, 2),
        ("auto", 3, 2),
        ("auto", 7, 1),
        ("auto", 9, 3),
        ("auto", 14, 2),
        ("auto", 9, 9),
    ],
)
def test_dense_primary_capsules(method, window, channels):
    def definition(params, x):
        x = oracles.dense(np.maximum(oracles.convolve(x, params["conv"]), 0), params["capsules"])
        return oracles.squash(x.reshape(len(x), 3, 4))

    layer = capsules.DensePrimaryCapsules(3, 4, features=5, window=window, method=method)
    shape = window + 2, window + 5, channels
    assert_layer(layer, normal(2, *shape), definition)
    none = normal(0, *shape)
    assert jax.eval_shape(layer.apply, random_variables(layer, none), none).shape == (0, 3, 4)


def test_a_networks_class_lengths_get_no_second_softmax():
    model, images = models.create("qcn", 3, width=2), normal(2, 9, 9, 1)
    out = jax.jit(model.apply)(random_variables(model, images), images)
    assert_close(out.lengths, np.linalg.norm(out.capsules, axis=-1))
    assert (out.lengths < 1).all()


CAPSULES, LABELS = normal(2, 3, 4), np.array([2, 0])


def scaled_variables(decoder):
    def scale(leaf):
        return leaf / np.float32(np.prod(leaf.shape[:-1])) ** 0.5

    return jax.tree.map(scale, random_variables(decoder, CAPSULES, LABELS))


def test_dense_decoder_sees_the_chosen_capsule_in_its_place():
    decoder = capsules.DenseDecoder((3, 2, 2))
    variables = scaled_variables(decoder)
    x = CAPSULES * np.eye(3)[LABELS][..., None]
    for name in ("dense0", "dense1"):
        x = np.maximum(oracles.dense(x, variables["params"][name]), 0)
    expected = 1 / (1 + np.exp(-oracles.dense(x, variables["params"]["dense2"])))
    assert_close(jax.jit(decoder.apply)(variables, CAPSULES, LABELS), expected.reshape(2, 3, 2, 2))


def test_class_independent_decoder_sees_the_chosen_capsule_alone():
    decoder = capsules.ClassIndependentDecoder((23, 24, 3))
    variables = scaled_variables(decoder)
    params, stats = variables["params"], variables["batch_stats"]["norm"]
    stats["var"] = stats["var"] ** 2 + 0.5
    x = oracles.dense(CAPSULES[[0, 1], LABELS], params["dense"])
    x = (x - stats["mean"]) / np.sqrt(stats["var"] + 1e-5) * params["norm"]["scale"]
    x = (x + params["norm"]["bias"]).reshape(2, 1, 2, 8)
    for index, window in enumerate((3, 5, 5, 5, 5, 3, 3)):
        edges = [(0, 0), (window - 1,) * 2, (window - 1,) * 2, (0, 0)]
        x = oracles.convolve(np.pad(x, edges), params[f"deconv{index}"])
    assert_close(jax.jit(decoder.apply)(variables, CAPSULES, LABELS), np.maximum(x, 0))


@pytest.mark.parametrize(
    ("layer", "args", "message"),
    [
        (capsules.RoutedCapsules(0), [CAPSULES], "capsules must.*got 0"),
        (capsules.RoutedCapsules(2, 2.0), [CAPSULES], "dim must.*got 2.0"),
        (capsules.RoutedCapsules(2, iterations=0), [CAPSULES], "iterations must.*got 0"),
        (capsules.RoutedCapsules(2, shared_types=2), [CAPSULES], "shared_types=2 must divide 3"),
        (capsules.RoutedCapsules(2, shared_types=1.5), [CAPSULES], "shared_types must.*got 1.5"),
        (capsules.RoutedCapsules(2, gain=0), [CAPSULES], "gain must.*got 0"),
        (capsules.RoutedCapsules(2), [LABELS], r"shape \(2,\)"),
        (capsules.ConvPrimaryCapsules(), [np.ones((1, 16, 28, 1))], r"17×17.*\(1, 16, 28, 1\)"),
        (capsules.DensePrimaryCapsules(), [np.ones((28, 28, 1))], r"\(28, 28, 1\)"),
        (capsules.DenseDecoder((4, 4, 1)), [CAPSULES, LABELS[:1]], r"got \(1,\)"),
        (capsules.DenseDecoder((4, 4, 1)), [CAPSULES[:, 0], LABELS], r"got shape \(2, 4\)"),
        (capsules.ClassIndependentDecoder((22, 30, 1)), [CAPSULES, LABELS], "got 22×30"),
        (capsules.ClassIndependentDecoder((28, 28)), [CAPSULES, LABELS], r"got \(28, 28\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse(layer, args, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer.init, jax.random.key(0), *args)


def test_a_fresh_dense_front_sees_the_picture_and_not_its_brightness():
    layer = capsules.DensePrimaryCapsules(features=8, method="block")
    images = np.random.default_rng(0).random((2, 12, 12, 3), np.float32) / 2
    apply, variables = jax.jit(layer.apply), jax.jit(layer.init)(jax.random.key(0), images)
    out = apply(variables, images)
    assert_close(apply(variables, images + 0.5), out)
    assert np.abs(out[0] - out[1]).max() > 0.01
