"""A value reaches only what depends on it: not the past, other windows or other parts."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.algebra import Algebra, Factorisation
from hyperjax.testing import assert_close, random_like
from tests.layers.oracles import definition
from tests.ops.comparing import operands

PIXELCNN = np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]])[..., None, None]


@pytest.fixture(params=["native", "jax"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("HYPERJAX_KERNELS", "none" if request.param == "jax" else "")


def function_of(layer, shape):
    params, x = operands(layer, shape)
    return jax.jit(lambda x: layer.apply({"params": params}, x)), params, np.array(x)


def assert_blind(function, x, hidden, blind, values=(3.0, -1e9)):
    """The outputs ``blind`` keep their bits whatever ``x[hidden]`` is, and have no slope by it."""

    @jax.jit
    def both(x):
        y, backward = jax.vjp(lambda x: function(x)[blind], x)
        return y, backward(random_like(y))[0][hidden]

    before, slope = both(x)
    assert np.any(before) and not np.any(slope)
    for value in values:
        changed = x.copy()
        changed[hidden] = value
        np.testing.assert_array_equal(both(changed)[0], before)


@pytest.mark.parametrize(
    "layer",
    [
        hj.QuaternionConv(64, 3, padding="CAUSAL"),
        hj.PHMConv(64, 8, padding="CAUSAL"),
        hj.QuaternionConv(64, 5, padding=[(4, 0)], method="factored_winograd"),
        hj.QuaternionConv(64, (3, 3), padding=[(2, 0), (1, 1)]),
        hj.QuaternionConv(64, 3, padding="CAUSAL", kernel_dilation=4),
        hj.QuaternionConv(64, 4, padding="CAUSAL", feature_group_count=16),
    ],
    ids=["causal", "long", "forced", "rows", "dilated", "depthwise"],
)
def test_causal_padding_does_not_see_the_future(layer, kernels):
    function, _, x = function_of(layer, (8, *(41, 6)[: np.size(layer.kernel_size)], 64))
    assert_blind(function, x, np.s_[:, 17:], np.s_[:, :17], (3.0, -1e9, np.nan, np.inf))


@pytest.mark.parametrize("kind", ["linen", "nnx", "function", "prepared"])
def test_a_mask_hides_its_taps(kind, kernels):
    layer = hj.QuaternionConv(64, (3, 3), mask=PIXELCNN, use_bias=False)
    function, params, x = function_of(layer, (4, 12, 12, 64))
    expected = definition(layer)(jax.tree.map(np.float64, params), np.float64(x[:1]))
    if kind == "nnx":
        options = {"mask": PIXELCNN, "use_bias": False, "rngs": nnx.Rngs(0)}
        function = hj.nnx.QuaternionConv(64, 64, (3, 3), **options)
        function.kernel[...] = params["kernel"]
    elif kind == "function":
        kernel = params["kernel"] * PIXELCNN
        function = jax.jit(lambda x: hj.functional.conv(x, kernel, "quaternion"))
    elif kind == "prepared":
        function = hj.prepare(layer, {"params": params}, x)
    assert_close(function(x)[:1], expected)
    is_earlier = (np.arange(144) < 65).reshape(12, 12)
    up_to_now = (np.arange(144) <= 65).reshape(12, 12)
    assert_blind(function, x, np.s_[:, ~is_earlier], np.s_[:, up_to_now])


@pytest.mark.cpu_only  # cuDNN may take an FFT, which rounds across the whole image.
def test_a_long_window_over_few_channels_keeps_to_its_zero_taps(kernels):
    kernel, x = random_like([np.zeros(s, np.float32) for s in [(4, 7, 7, 1, 8), (4, 12, 12, 4)]])
    kernel = kernel * (np.arange(49) < 24).reshape(7, 7, 1, 1)
    function = jax.jit(lambda x: hj.functional.conv(x, kernel, "quaternion"))
    assert_blind(function, np.array(x), np.s_[:, 6:], np.s_[:, :6])


def test_a_mask_of_components_hides_them(kernels):
    mask = np.float32([1, 0, 0, 0]).reshape(4, 1, 1, 1)
    function, _, x = function_of(hj.QuaternionConv(256, 3, mask=mask), (8, 32, 256))
    assert_blind(function, x, np.s_[..., 64:], np.s_[..., :64])


def random_layer(seed):
    rng = np.random.default_rng(seed)
    rank = (2, 2, 1)[seed % 3]
    window = rng.choice([2, 3, 3, 4, 5, 7, 9], rank)
    options = {
        "kernel_size": tuple(window.tolist()),
        "strides": tuple(rng.choice([1, 1, 2, 3], rank).tolist()),
        "padding": tuple((int(rng.integers(k)), int(rng.integers(k))) for k in window),
        "method": "factored_winograd" if seed % 4 == 2 else "auto",
    }
    layer = (hj.QuaternionConv, hj.PHMConv)[seed % 2](int(rng.choice([8, 64])), **options)
    size = 2 * window + rng.integers(4, 12, rank)
    return layer, (3, *size.tolist(), int(rng.choice([4, 40])))


UNUSUAL = [
    (hj.QuaternionConvTranspose(64, (4, 5), strides=2), (3, 11, 9, 64)),
    (hj.PHMConvTranspose(8, (7, 2), strides=(1, 3), padding="VALID"), (9, 9, 7, 40)),
    (hj.QuaternionConv(64, (3, 3), kernel_dilation=(2, 3)), (3, 19, 21, 64)),
    (hj.QuaternionConv(8, 5, kernel_dilation=3, strides=2), (3, 90, 40)),
    (hj.QuaternionConv(64, (3, 3), feature_group_count=16), (3, 9, 9, 64)),
    (hj.QuaternionConv(8, (3, 3, 3)), (3, 9, 8, 8, 40)),
    (hj.QuaternionConv(64, 101), (3, 500, 8)),
]


def assert_alike_where_ordinary(found, expected):
    """Rounding may follow the size of an outlier only in the pixels that it is part of."""
    found, is_ordinary = np.asarray(found), (np.abs(expected) < 1e3).all(-1)
    assert is_ordinary.any()
    assert_close(found[is_ordinary], expected[is_ordinary], 3e-5)
    np.testing.assert_array_equal(np.isfinite(found).all(-1), np.isfinite(expected).all(-1))


@pytest.mark.parametrize("seed", range(-len(UNUSUAL), int(os.environ.get("RANDOM_LAYERS", 8))))
def test_an_outlier_reaches_only_its_windows_forward_and_backward(seed):
    layer, shape = UNUSUAL[seed] if seed < 0 else random_layer(seed)
    params, x = operands(layer, shape)
    rng = np.random.default_rng(abs(seed))

    def both(layer, params, x, gradient):
        y, backward = jax.vjp(lambda x: layer.apply({"params": params}, x), x)
        return y, backward(gradient)[0]

    def spoilt(array, value):
        array = np.array(array)
        array[0, *rng.integers(array.shape[1:])] = value
        array[2, array.shape[1] // 2 + 1 :] = value
        return array

    gradient = random_like(jax.eval_shape(layer.apply, {"params": params}, x))
    both = jax.jit(both, static_argnums=0)
    for value in (1e8, -1e30, np.nan, np.inf):
        given = params, spoilt(x, value), spoilt(gradient, value)
        expected = jax.device_get(both(layer.clone(method="block"), *given))
        jax.tree.map(assert_alike_where_ordinary, both(layer, *given), expected)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_no_data_leaves_the_valid_outputs_alone(is_prepared, kernels):
    layer = hj.QuaternionConv(64, (3, 3))
    function, params, x = function_of(layer, (4, 16, 16, 64))
    function = hj.prepare(layer, {"params": params}, x) if is_prepared else function
    expected = definition(layer)(jax.tree.map(np.float64, params), np.float64(x))
    for value in (-9999, np.nan):
        x[1, :, 10:] = value
        assert_close(function(x)[:, :, :9], expected[:, :, :9], 1e-5)


def test_one_nan_is_found_in_a_large_batch(kernels):
    function, _, x = function_of(hj.QuaternionConv(64, (3, 3)), (8, 32, 32, 64))
    x[1, 6, 6, 5] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, 5:8, 5:8] = True
    np.testing.assert_array_equal(np.isnan(function(x)), expected)


def test_no_data_stays_out_of_the_kernels_gradient_where_the_loss_ignores_it(kernels):
    layer = hj.QuaternionConv(64, (3, 3))
    params, x = operands(layer, (4, 16, 16, 64))

    def gradient(layer, x):
        return jax.grad(lambda p: jnp.sin(layer.apply({"params": p}, x)[:, :, :9] / 9).sum())(
            params
        )

    gradient = jax.jit(gradient, static_argnums=0)
    found = gradient(layer, jnp.asarray(x).at[1:3, :, 10:].set(-1e9))
    assert_close(found, gradient(layer.clone(method="block"), x))


@pytest.mark.parametrize("method", ["auto", "winograd"])
def test_a_pixel_that_no_window_holds_reaches_no_gradient(method):
    layer = hj.QuaternionConv(64, (3, 3), strides=2, padding="VALID", method=method)
    params, x = operands(layer, (4, 16, 16, 64))
    gradient = jax.jit(jax.grad(lambda p, x: layer.apply({"params": p}, x).sum()))
    assert_close(gradient(params, jnp.asarray(x).at[:, 15].set(np.nan)), gradient(params, x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (hj.HyperDense(256, algebra="dual"), (512, 256)),
        (hj.HyperConv(128, (3, 3), algebra="dual"), (4, 12, 12, 128)),
        (hj.HyperDense(64, algebra=hj.algebra.clifford(3, 0, 1), method="factored"), (8, 64)),
    ],
    ids=["dense", "conv", "projective"],
)
def test_the_dual_part_does_not_reach_the_real_part(layer, shape, kernels):
    function, params, x = function_of(layer, shape)
    assert_close(function(x)[:1], definition(layer)(params, np.float64(x[:1])))
    real, dual = np.s_[..., : shape[-1] // 2], np.s_[..., shape[-1] // 2 :]
    assert_blind(function, x, dual, real, (1e6, 1e20))


def test_auto_passes_over_a_factorisation_of_yours_that_mixes_the_parts(kernels):
    sums = [[1, 1], [1, 0], [0, 1]]
    karatsuba = Factorisation(sums, sums, [[0, 1, 0], [1, -1, -1]])
    layer = hj.HyperDense(256, algebra=Algebra("own", hj.algebra.DUAL.rule, karatsuba))
    _, params, x = function_of(layer, (512, 256))
    params["kernel"] = params["kernel"] * np.float32([1, 1e6])[:, None, None]
    x[:, 128:] *= 1e6  # The product of the dual parts, 1e12, must not have to cancel.
    expected = definition(layer)(jax.tree.map(np.float64, params), np.float64(x))
    assert_close(layer.apply({"params": params}, x), expected, 1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
def test_a_masked_example_does_not_reach_the_others_through_a_resnet(value):
    model = hj.models.create("qphm18", width=8, blocks=(1,))
    x, mask = random_like(np.zeros((3, 6, 6, 3), np.float32)), np.array([True, False, True])
    variables = jax.jit(model.init)(jax.random.key(0), x)
    train = jax.jit(lambda x, mask: model.apply(variables, x, True, mask=mask, mutable=True))
    scores, state = train(jnp.asarray(x).at[1].set(value), mask)
    assert_close((scores[mask], state), train(x[mask], None))


@pytest.mark.parametrize("norm", [hj.HyperBatchNorm, hj.WhiteningBatchNorm])
def test_a_masked_nan_reaches_no_gradient_of_a_norm(norm):
    layer, mask = norm(2, use_running_average=False), np.array([True, False, True])
    x = random_like(np.zeros((3, 5, 4), np.float32))
    variables = jax.jit(layer.init)(jax.random.key(0), x)

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(params, x, kept):
        y, _ = layer.apply(variables | {"params": params}, x, mask=kept, mutable=True)
        return jnp.sum(jnp.sin(y), where=kept)

    kept = mask[:, None, None]
    by_params, by_x = gradients(variables["params"], np.where(kept, x, np.nan), kept)
    assert_close((by_params, by_x[mask]), gradients(variables["params"], x[mask], None))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (hj.QuaternionConv(8, (3, 3), feature_group_count=2, method="factored_winograd"), (9, 9)),
        (hj.PHMConvTranspose(8, (3, 3), strides=2, method="winograd"), (7, 5)),
        (hj.QuaternionRotationConv(8, (3, 3, 3), method="winograd"), (7, 4, 4)),
    ],
    ids=["groups", "transposed", "volume"],
)
def test_other_kinds_of_layer_keep_a_nan_within_its_windows(layer, shape):
    function, params, x = function_of(layer, (2, *shape, 8))
    x[0, 2, 2] = np.nan
    assert_alike_where_ordinary(function(x), definition(layer)(params, np.float64(x)))


@pytest.mark.parametrize(
    ("model", "side"),
    [
        (hj.models.create("qphm18", width=8, blocks=(1,)), 6),
        (hj.capsules.DepthwisePrimaryCapsules(), 28),
    ],
    ids=["resnet", "capsules"],
)
def test_a_masked_nan_reaches_no_gradient_of_a_model(model, side):
    x, mask = random_like(np.zeros((3, side, side, 1), np.float32)), np.array([True, False, True])
    variables = jax.jit(model.init)(jax.random.key(0), x)

    @jax.jit
    @jax.grad
    def gradient(params, x):
        y, _ = model.apply(variables | {"params": params}, x, True, mask=mask, mutable=True)
        return jnp.sin(y[mask]).sum()

    found = gradient(variables["params"], jnp.asarray(x).at[1].set(np.nan))
    assert_close(found, gradient(variables["params"], x))
