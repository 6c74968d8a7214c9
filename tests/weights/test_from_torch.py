"""Imported weights give what PyTorch computes from them."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.testing import assert_close, random_like
from hyperjax.weights import torch_export
from hyperjax.weights.torch_import import starting_variables
from tests.data.refusals import refused
from tests.pytorch import run_torch_side

pytestmark = pytest.mark.slow

UP = {"kernel_size": (3, 2), "strides": 2, "padding": ((1, 2), (0, 0))}
VALID = {"kernel_size": (3, 2), "padding": "VALID"}
QUATERNION = {f"{part}_weight": np.ones((2, 3)) for part in "rijk"} | {"bias": np.ones(12)}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a case of torch_side.py: its state, its input and its output."""
    folder = tmp_path_factory.mktemp("torch")
    run_torch_side("weights", folder)

    def read(name):
        state = dict(np.load(folder / f"{name}.npz"))
        return state, state.pop("x"), state.pop("y")

    return read


LAYERS = [
    ("quaternion_dense", hj.QuaternionDense(12), {}),
    ("quaternion_dense", hj.PHMDense(12), {}),
    ("speechbrain_dense", hj.HyperDense(8), {}),
    ("quaternion_1d", hj.QuaternionConv(12, 3, strides=2, padding=1), {}),
    (
        "speechbrain_2d",
        hj.QuaternionConv(12, (1, 3), padding="VALID", use_bias=False),
        {"swap_window": True},
    ),
    ("quaternion_up", hj.QuaternionConvTranspose(12, **UP), {}),
    ("quaternion_up", hj.QuaternionConvTranspose(12, **UP, transpose_kernel=True), {}),
    ("vectormap", hj.VectormapConv(9, **VALID, learn_mixing=False), {}),
    ("vectormap_up", hj.VectormapConvTranspose(9, **UP), {}),
    ("phm_dense", hj.PHMDense(6, n=2), {}),
    ("hypernets_dense", hj.PHMDense(8, n=2), {}),
    ("phc", hj.PHMConv(6, **VALID, n=2, use_bias=False), {}),
    ("phm_conv", hj.PHMConv(6, **VALID, n=2), {}),
    ("phc_up", hj.PHMConvTranspose(6, **UP, n=2, use_bias=False), {}),
    ("real_grouped", nn.Conv(6, **VALID, feature_group_count=2), {}),
    ("real_up", nn.ConvTranspose(6, (3, 2), (2, 2), UP["padding"]), {}),
]


@pytest.mark.parametrize(("name", "layer", "options"), LAYERS, ids=[row[0] for row in LAYERS])
def test_layers(case, name, layer, options):
    state, x, y = case(name)
    assert_close(
        jax.jit(layer.apply)({"params": hj.from_torch(layer, state, **options)}, x), y, 1e-5
    )


def test_an_nnx_layer_and_a_batch_norm(case):
    state, x, y = case("quaternion_dense")
    layer = hj.nnx.QuaternionDense(8, 12, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.zeros)
    nnx.update(layer, hj.from_torch(layer, state))
    assert_close(layer(x), y, 1e-5)
    state, x, y = case("norm")
    norm = nn.BatchNorm(use_running_average=True)
    assert_close(jax.jit(norm.apply)(hj.from_torch(norm, state), x), y, 1e-5)


def test_the_bias_that_hypernets_never_adds_is_not_added(case):
    state, _, _ = case("phc")
    with pytest.warns(UserWarning, match="never add"):
        assert not hj.from_torch(hj.PHMConv(6, **VALID, n=2), state)["bias"].any()


def test_a_dense_layer_after_a_flatten(case):
    state, x, y = case("flattened")
    params = hj.from_torch(nn.Dense(3), state, prefix="1", flattened=(8, 4, 5))
    assert_close(x.reshape(2, -1) @ np.asarray(params["kernel"]) + params["bias"], y, 1e-5)

    (state, x, y), layer = case("flattened_quaternion"), hj.QuaternionDense(4)
    with refused("interleaves", "jnp.moveaxis(x, -1, 1).reshape(len(x), -1)"):
        hj.from_torch(layer, state, prefix="1", flattened=(8, 4, 5))
    variables = {"params": hj.from_torch(layer, state, prefix="1")}
    assert_close(jax.jit(layer.apply)(variables, np.moveaxis(x, -1, 1).reshape(2, -1)), y, 1e-5)


RESNETS = {
    "qphm18": ("qphm18", {"width": 20}),
    "vphm": ("vphm18", {"width": 15, "blocks": (1, 1)}),
    "phresnet": ("resnet18", {"width": 4, "blocks": (1, 1), "conv": "phm"}),
    "torchvision": ("resnet50", {"width": 4, "blocks": (1, 1), "stem": "imagenet"}),
}


def resnet(name):
    return hj.models.create(RESNETS[name][0], **RESNETS[name][1])


@pytest.mark.parametrize("name", RESNETS)
def test_resnets(case, name):
    (state, x, y), model = case(name), resnet(name)
    variables = hj.from_torch(model, {f"module.{key}": value for key, value in state.items()})
    assert np.ptp(y, 0).max() > 1e-3
    assert_close(jax.jit(model.apply)(variables, x), y, 1e-5)


def test_a_resnet_goes_back_to_torchvisions_names_and_layout(case):
    (state, _, _), model = case("torchvision"), resnet("torchvision")
    again = torch_export.state_dict(model, hj.from_torch(model, state), (16, 16, 3))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), again, state)


def test_a_resnet_of_another_shape_is_told_which_it_should_have(case):
    state = case("vphm")[0] | {"se.weight": np.ones(1)}
    del state["bn1.bias"]
    model = hj.models.create("vphm18", width=3, blocks=(1, 1))
    hint = "width=15, blocks=(1, 1), bottleneck=False, stem='small', head_n=5, num_classes=10"
    shapes = "conv1.v_weight is (3, 5, 1, 3, 3) and should be (3, 1, 1, 3, 3)"
    with refused("Missing keys: bn1.bias.", "Unexpected keys: se.weight.", shapes, hint):
        hj.from_torch(model, state)


def advised(load):
    """The options that a refusal names."""
    with pytest.raises(ValueError, match="look like") as refusal:
        load()
    return eval(f"dict({re.search(r'a ResNet with (.*)[.]', str(refusal.value))[1]})")


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("phresnet_n2", "phresnet34"),
        ("phresnet_n1", "resnet18"),
        ("vphm", "qphm18"),
        ("torchvision", "vphm18"),
    ],
)
def test_the_advised_options_give_pytorchs_values(case, name, wrong):
    state, x, y = case(name)
    options = advised(lambda: hj.from_torch(hj.models.create(wrong, blocks=(1,)), state))
    model = hj.models.create(wrong, **options)
    assert np.ptp(y, 0).max() > 1e-3
    assert_close(jax.jit(model.apply)(hj.from_torch(model, state), x), y, 1e-5)


def test_weights_that_expect_the_zero_channel_first_get_it_or_are_refused(case):
    state, x, y = case("phresnet_n2")
    model = hj.models.create("phresnet18", n=2, widths=(6, 10), blocks=(1, 1))
    for load in (hj.from_torch, starting_variables):
        with refused("a zero channel and then RGB", "zero_first=True"):
            load(model, state)
    model = model.clone(zero_first=True)
    real = hj.models.create("resnet18", widths=(6, 10), blocks=(1, 1))
    assert_close(jax.jit(real.apply)(hj.to_real(model, hj.from_torch(model, state), x), x), y, 1e-5)


@pytest.mark.parametrize("name", ["phresnet_n2", "torchvision"])
def test_init_from_is_advised_only_what_a_config_can_say(case, name):
    state = case(name)[0]
    options = advised(lambda: starting_variables(hj.models.create("qphm18", blocks=(1,)), state))
    types = hj.models.catalogue.override_types()
    assert all(type(value) is types[key] for key, value in options.items())
    assert starting_variables(hj.models.create("qphm18", **options), state)


@pytest.mark.parametrize(
    ("stored", "prefix"),
    [
        ("net._orig_mod.", "net"),
        ("net._orig_mod.", "net._orig_mod"),
        ("_orig_mod.net.module._orig_mod.fc.", "net.fc"),
        ("my_module.", "module.my_module."),
        ("module.", "module"),
    ],
)
def test_wrappers_are_passed_over_at_any_depth(stored, prefix):
    state = {f"{stored}weight": np.eye(2), "weight": np.ones((2, 2)), "network.weight": np.ones(1)}
    params = hj.from_torch(nn.Dense(2, use_bias=False), state, prefix=prefix)
    np.testing.assert_array_equal(params["kernel"], np.eye(2))


def test_a_resnet_whose_blocks_were_compiled_one_by_one(case):
    (state, _, _), model = case("vphm"), resnet("vphm")
    compiled = {"net." + key.replace(".0.", ".0._orig_mod.", 1): x for key, x in state.items()}
    assert_close(hj.from_torch(model, compiled, prefix="net"), hj.from_torch(model, state))


def test_sixteen_bit_weights_are_taken_exactly():
    state = random_like(QUATERNION)
    short = {key: np.asarray(array).astype(jnp.bfloat16) for key, array in state.items()}
    params = hj.from_torch(hj.QuaternionDense(12), short)
    np.testing.assert_array_equal(params["kernel"][2], short["j_weight"].astype("f"), strict=True)


@pytest.mark.parametrize(
    ("layer", "state", "phrases"),
    [
        (
            hj.QuaternionDense(12),
            {},
            ["Missing keys: r_weight, i_weight, j_weight, k_weight, bias"],
        ),
        (hj.QuaternionDense(12, use_bias=False), QUATERNION, ["Unexpected keys: bias"]),
        (hj.QuaternionDense(8), QUATERNION, ["r_weight is (2, 3) and should be (in, 2)"]),
        (hj.QuaternionDense(12), QUATERNION | {"k_weight": np.ones((1, 3))}, ["differ in shape"]),
        (hj.QuaternionDense(12), QUATERNION | {"bias": 1j * np.ones(12)}, ["bias", "real numbers"]),
        (hj.QuaternionDense(12), QUATERNION | {"zero_kernel": np.ones(1)}, ["rotation"]),
        (
            hj.QuaternionDense(12),
            {"fc.r_weight": np.ones(1)},
            ["Unexpected keys: fc.r_weight", "prefix="],
        ),
        (hj.QuaternionDense(12), {"net": QUATERNION, "epoch": 3}, ["checkpoint", "'net'"]),
        (hj.QuaternionDense(12), QUATERNION | {"module.bias": 0}, ["bias and module.bias both"]),
        (hj.QuaternionDense(12), "weights.pt", ["unpickles nothing"]),
        (hj.QuaternionDense(12), {"weight": np.ones((12, 8))}, ["hj.from_real"]),
        (hj.HyperDense(12, algebra="tessarine"), QUATERNION, ["cannot multiply", "n=4"]),
        (hj.QuaternionConv(8, 3, feature_group_count=2), QUATERNION, ["groups", "flax.linen.Conv"]),
        (hj.PHMDense(12, rank=1), QUATERNION, ["no rank"]),
        (hj.models.create("qcn"), QUATERNION, ["CapsuleNet", "layer by layer"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_does_not_fit_is_named(layer, state, phrases):
    with refused(*phrases):
        hj.from_torch(layer, state)


def test_flaxs_nnx_layers_take_real_weights():
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    nnx.update(layer, hj.from_torch(layer, {"weight": np.tri(2, 3), "bias": np.array([10, 20])}))
    assert_close(layer(np.float32([1, 2, 4])), np.array([11, 23]))
    with refused("weight is (2, 4) and should be (2, 3)"):
        hj.from_torch(layer, {"weight": np.ones((2, 4)), "bias": np.ones(2)})
