"""Each fast backend against the definition, at sizes that leave ragged tiles and chunks."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import hyperjax as hj
from hyperjax.backends import METHODS, Problem, capsules, product, tiled
from hyperjax.backends.xla import Block
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.testing import assert_close, random_like
from tests.layers.oracles import definition
from tests.ops.comparing import assert_equals_block, operands, value_and_gradients

FAST = [method for method in METHODS if method not in ("auto", "tuned", "block", "native")]


@pytest.mark.parametrize("method", FAST)
def test_a_forced_backend_equals_numpy_under_jit_vmap_jvp_grad_and_bfloat16(method):
    layer = hj.QuaternionConv(12, (3, 3), method=method)
    hj.testing.assert_layer(layer, operands(layer, (3, 7, 5, 8))[1], definition(layer))


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank = (2, 2, 1, 3)[seed % 4]
    window = rng.integers(1, 4 if rank == 3 else 7, rank)
    size = window + rng.integers(0, 9 - 2 * rank, rank)
    groups = int(rng.choice([1, 1, 2]))
    layer = hj.HyperConv(
        8 * groups,
        tuple(window.tolist()),
        algebra=str(rng.choice(["quaternion", "complex"])),
        strides=tuple(rng.integers(1, 4, rank).tolist()),
        padding=tuple(map(tuple, rng.integers(0, 4, (rank, 2)).tolist())),
        feature_group_count=groups,
        method=("winograd", "factored_winograd", "factored_winograd")[seed % 3],
    )
    return layer, (int(rng.integers(1, 4)), *size.tolist(), 12 * groups)


@pytest.mark.parametrize("seed", range(10))
def test_winograd_at_random_windows_strides_and_paddings(seed):
    assert_equals_block(*random_convolution(seed))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (hj.QuaternionConv(448, (3, 3)), (8, 7, 9, 448)),
        (hj.VectormapConv(90, (3, 3), strides=2, padding=1), (5, 31, 33, 90)),
        (hj.PHMConv(64, (9, 9), strides=2, padding="VALID"), (4, 21, 20, 64)),
    ],
)
def test_the_chosen_backend_keeps_its_accuracy_at_a_real_width(layer, shape, optimised):
    assert_equals_block(layer, shape)


def test_a_batch_that_does_not_divide_into_its_chunks(monkeypatch):
    monkeypatch.setattr(tiled, "_CHUNK_ELEMENTS", 20_000)
    layer, shape = hj.QuaternionConv(4, (3, 3), method="winograd"), (7, 29, 23, 4)
    assert "stablehlo.while" in jax.jit(layer.apply).lower(*_variables(layer, shape)).as_text()
    assert_equals_block(layer, shape)


def _variables(layer, shape):
    params, x = operands(layer, shape)
    return {"params": params}, x


class JittedAndNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_both_tricks_together(self):
        layer = hj.QuaternionConv(8, (3, 3), method="factored_winograd")
        assert_equals_block(layer, (1, 5, 6, 4), self.variant)

    @chex.variants(with_jit=True, without_jit=True)
    def test_qcns_primary_capsules(self):
        layer = hj.capsules.DensePrimaryCapsules(3, features=5, window=4, method="matmul")
        assert_equals_block(layer, (3, 9, 6, 2), self.variant)


def test_second_derivatives():
    layer = hj.QuaternionConv(4, 3, method="factored_winograd")
    variables, x = _variables(layer, (1, 5, 4))

    def hessian(layer):
        return jax.jit(jax.hessian(lambda x: jnp.sum(layer.apply(variables, x) ** 3)))(x)

    assert_close(hessian(layer), hessian(layer.clone(method="block")))


def test_composed_transposed_convolutions_equal_one_after_another():
    shapes = [(3, 3, 2, 5), (5, 5, 5, 3), (3, 3, 3, 2)]
    x, layers = random_like(
        (np.zeros((3, 2, 5, 2)), [(np.zeros(s), np.zeros(s[-1])) for s in shapes])
    )

    def with_flax(x, layers):
        for kernel, bias in layers:
            x = jax.lax.conv_transpose(x, kernel, (1, 1), "VALID") + bias
        return x

    both = jax.jit(value_and_gradients, static_argnums=0)
    assert_close(both(capsules.composed, x, layers), both(with_flax, x, layers))


def problem(channels, side):
    axis = Axis(side, 3, padding=(1, 1))
    return Problem(
        32, channels, channels, Geometry((axis, axis)), hj.algebra.QUATERNION, 4, "float32"
    )


def test_large_maps_get_winograd_and_wide_layers_the_eight_products(monkeypatch):
    monkeypatch.setenv("HYPERJAX_KERNELS", "none")
    assert product.choose("auto", problem(112, 32)).tiles == (4, 4)
    assert product.choose("auto", problem(896, 4)).algebra == hj.algebra.QUATERNION


@pytest.mark.cpu_only
def test_a_new_backend_is_one_class_and_one_row(monkeypatch):
    class TapByTap(Block):
        """For 1-D windows with no stride or padding."""

        def convolve(self, x, arrays, geometry):
            (axis,) = geometry.axes
            return sum(x[:, i : i + axis.outputs] @ tap for i, tap in enumerate(arrays[0]))

    monkeypatch.setattr(product, "_TIERS", [[TapByTap]])
    layer = hj.PHMConv(8, 3, padding="VALID")
    variables, x = _variables(layer, (2, 7, 8))
    assert jax.jit(layer.apply).lower(variables, x).as_text().count("stablehlo.dot_general") == 3
    assert_equals_block(layer, x.shape)
    assert_close(hj.prepare(layer, variables, x)(x), definition(layer)(variables["params"], x))


@pytest.mark.parametrize("kernels", ["", "none"])
@pytest.mark.parametrize(
    ("method", "convolutions"), [("auto", 3), ("block", 3), ("factored_winograd", 0)]
)
def test_a_gpu_gets_the_block_kernel_unless_a_backend_is_forced(
    method, convolutions, kernels, monkeypatch
):
    monkeypatch.setenv("HYPERJAX_KERNELS", kernels)
    layer = hj.QuaternionConv(64, (3, 3), method=method)
    step = jax.jit(lambda *args: value_and_gradients(layer.apply, *args))
    traced = step.trace(*_variables(layer, (2, 6, 6, 64)))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("stablehlo.convolution") == convolutions
    assert "hyperjax_" not in program
    on_cpu = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert ("stablehlo.convolution" in on_cpu) == (method == "block")


def test_float32_still_works_after_the_same_rule_was_traced_in_float64():
    x = random_like(np.zeros((2, 8), np.float32))
    params = hj.QuaternionDense(4).init(jax.random.key(0), x)
    with jax.enable_x64():
        wide = jax.jit(hj.QuaternionDense(4, dtype=jnp.float64).apply)
        exact = np.asarray(wide(params, x))
    assert_close(jax.jit(hj.QuaternionDense(4).apply)(params, x), exact.astype(np.float32))


def test_checkify_finds_no_fault_in_padded_patches():
    layer = hj.QuaternionConv(8, 3, kernel_dilation=2)
    checked = jax.jit(checkify.checkify(layer.apply, checkify.all_checks))
    assert checked(*_variables(layer, (2, 9, 8)))[0].get() is None
