"""One walk serves linen and NNX: the same model gives the same summary, freezing and export."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.layers.spec import LayerSpec
from hyperjax.models import classifier, custom
from hyperjax.models.copies import linen_copy
from hyperjax.models.replacements import Conversion
from hyperjax.native import library
from hyperjax.results import summary
from hyperjax.testing import assert_close, random_like
from hyperjax.weights import export, freezing

KEY, SHAPE = jax.random.key(0), (6, 6, 4)


class Gain(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.ones, x.shape[-1:])

    def layer_spec(self, inputs, outputs):
        return LayerSpec("gain", outputs, math.prod(inputs))


class NNXGain(nnx.Module):
    def __init__(self, features):
        self.gain = nnx.Param(np.ones(features, "f"))

    def __call__(self, x):
        return x * self.gain[...]

    def layer_spec(self, inputs, outputs):
        return LayerSpec("gain", outputs, math.prod(inputs))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), padding="VALID", name="conv")(x)
        x = hj.QuaternionConvTranspose(8, (2, 2), strides=2, feature_group_count=2, name="up")(x)
        x = Gain(name="gain")(x).mean((1, 2))
        return nn.Dense(3, name="head")(nn.Dense(12, name="hidden")(x))


class NNXNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(4, 8, (3, 3), padding="VALID", rngs=rngs)
        self.up = hj.nnx.QuaternionConvTranspose(8, 8, (2, 2), 2, feature_group_count=2, rngs=rngs)
        self.gain = NNXGain(8)
        self.hidden, self.head = nnx.Linear(8, 12, rngs=rngs), nnx.Linear(12, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.hidden(self.gain(self.up(self.conv(x))).mean((1, 2))))


@pytest.mark.parametrize("kind", [Net, NNXNet])
def test_a_phm_copy_has_fewer_parameters_and_as_many_multiply_adds(kind):
    model = custom.create(kind, 3, {})
    conv, hidden = 4 * 4 * (9 * 4 * 8), 8 * 12
    up = ("up", "quaternion transposed conv 2×2", (8, 8, 8), 4 * 4 * 2 + 8, 4 * 4 * (4 * 4 * 8))
    gain, head = ("gain", "gain", (8, 8, 8), 8, 512), ("head", "dense", (3,), 39, 36)
    assert summary.layers(model, SHAPE) == [
        ("conv", "conv 3×3", (4, 4, 8), 288 + 8, conv),
        up,
        gain,
        ("hidden", "dense", (12,), 96 + 12, hidden),
        head,
    ]
    assert summary.layers(linen_copy(model, Conversion(4, num_classes=3)), SHAPE) == [
        ("conv", "PHM(4) conv 3×3", (4, 4, 8), 288 // 4 + 64 + 8, conv),
        up,
        gain,
        ("hidden", "PHM(4) dense", (12,), 96 // 4 + 64 + 12, hidden),
        head,
    ]


def test_layers_under_jit_are_found_in_every_walk_and_copied():
    jitted = nn.jit(Net)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted(name="net")(x)

    copy = linen_copy(Outer(), Conversion(4))
    for model, kind in [(Outer(), "dense")] * 2 + [(copy, "PHM(4) dense")] * 2:
        row = summary.layers(model, SHAPE)[3]
        assert (row.name, row.kind, row.multiply_adds) == ("net/hidden", kind, 96)


class Normed(nn.Module):
    """Its norm is told to train by a field, which no call can override."""

    def setup(self):
        self.norm = nn.BatchNorm(use_running_average=False, epsilon=0)

    def __call__(self, x):
        return self.norm(self.norm(x.mean((1, 2))))


class NNXNormed(nnx.Module, pytree=False):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, epsilon=0, rngs=rngs)
        self.steps = [self.norm]

    def __call__(self, x):
        return self.steps[0](self.norm(x.mean((1, 2))), use_running_average=False)


@pytest.mark.parametrize("kind", [Normed, NNXNormed])
def test_a_frozen_norm_uses_its_statistics_in_every_call(kind):
    model, x = custom.create(kind, 4, {}), random_like(np.zeros((3, *SHAPE), "f"))
    norm = {"params": {"scale": 6, "bias": 1}, "batch_stats": {"mean": 1, "var": 4}}
    variables = {
        collection: {"norm": {name: np.full(4, value, "f") for name, value in values.items()}}
        for collection, values in norm.items()
    }
    options = {"train": True} if kind is NNXNormed else {}
    with freezing.using_statistics(freezing.frozen_statistics(variables, ["norm"])):
        y, after = model.apply(variables, x, **options, rngs=classifier.streams(), mutable=True)
    assert_close(y, 9 * x.mean((1, 2)) - 8)  # Twice 3 (x − 1) + 1.
    assert_close(after["batch_stats"], variables["batch_stats"], 0)


class Native(nn.Module):
    @nn.compact
    def __call__(self, x):
        return JITTED_CONV(4, (3, 3), method="native", name="conv")(x).mean((1, 2))


class NNXNative(nnx.Module):
    def __init__(self, rngs):
        self.conv = hj.nnx.QuaternionConv(4, 4, (3, 3), method="native", rngs=rngs)

    @nnx.jit
    def __call__(self, x):
        return self.conv(x).mean((1, 2))


JITTED_CONV = nn.jit(hj.QuaternionConv)


@pytest.mark.skipif(not library.in_use(), reason="The kernels are not built.")
@pytest.mark.parametrize("kind", [Native, NNXNative])
def test_an_exported_function_needs_no_native_kernel_even_after_a_call_that_did(kind):
    model, x = custom.create(kind, 4, {}), np.ones((1, *SHAPE), "f")
    shapes = jax.eval_shape(lambda: classifier.initial_variables(model, KEY, SHAPE))
    variables = random_like(shapes)
    assert "custom_call" in jax.jit(model.apply).lower(variables, x).as_text()
    exported = export.scores_function(
        model, variables, hj.tasks.Classification().fitted("abcd").apply_scores
    )
    assert "custom_call" not in jax.jit(exported).lower(x).as_text()
