"""A learned rule's factors give the definition's values and gradients, or are not used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hyperjax as hj
from hyperjax.backends import Problem, product
from hyperjax.native import library
from hyperjax.native.convolution import Convolution
from hyperjax.ops.block import Epilogue
from hyperjax.ops.factors import PRODUCTS, factorise
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.testing import assert_close, random_like
from tests.layers.oracles import definition
from tests.ops.comparing import assert_equals_block, operands, value_and_gradients

RNG = np.random.default_rng(0)
RANDOM, QUATERNION = RNG.uniform(-1, 1, (4, 4, 4)), hj.algebra.QUATERNION.rule
UNITS = np.array([1e-5, 1, 1e3, 1e6])
# Each has units for the kernel's components and for the input's, and whether it must be factorised
# or must not be.
RULES = {
    "random": (RANDOM, 1, 1, True),
    "quaternion": (QUATERNION, 1, 1, True),
    "near a quaternion": (QUATERNION + RNG.normal(0, 0.02, (4, 4, 4)), 1, 1, True),
    "tiny": (1e-12 * RANDOM, 1, 1, True),
    "badly scaled": (
        np.einsum("coi,c,o,i->coi", RANDOM, UNITS, UNITS[::-1], UNITS),
        1 / UNITS,
        1 / UNITS,
        True,
    ),
    "one product": (np.einsum("c,o,i->coi", *RNG.uniform(0.5, 1, (3, 4))), 1, 1, None),
    "triangular": (np.tril(RANDOM), 1, UNITS, False),
    "nearly triangular": (np.tril(RANDOM) + 1e-9, 1, UNITS, False),
    "an idle component": (RANDOM * np.array([1, 1, 1, 0])[:, None, None], UNITS, 1, False),
    "zeros": (np.zeros((4, 4, 4)), 1, 1, False),
}
GEOMETRY = Geometry((Axis(7, 3, padding=(1, 1)),))


def natively(x, kernel, rule, tries=True):
    layer = Convolution(GEOMETRY, None, kernel.shape, None, 4, tries * PRODUCTS[len(rule)])
    return layer(x, [kernel, rule], Epilogue())


def in_jax(x, kernel, rule):
    return hj.functional.conv(x, kernel, rule, method="factored")


WAYS = [in_jax, *([natively] if library.usable() else [])]


def by_numpy(x, kernel, rule, gradient):
    """The output, and the gradients of the three operands, in float64."""
    x, kernel, rule, gradient = (np.float64(array) for array in (x, kernel, rule, gradient))
    taps = np.stack([np.eye(7, k=tap - 1) for tap in range(3)])
    x, gradient = (array.reshape(len(x), 7, len(rule), -1) for array in (x, gradient))
    arrays = {"bpoe": gradient, "bqid": x, "ctde": kernel, "coi": rule}

    def by(wanted):
        others = {axes: array for axes, array in arrays.items() if axes != wanted}
        return np.einsum(f"tpq,{','.join(others)}->{wanted}", taps, *others.values(), optimize=True)

    return [by(axes) for axes in arrays]


def drawn(n, kernel_units=1, input_units=1):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2, 7, n, 9)) * np.reshape(input_units, (-1, 1))
    kernel = rng.normal(size=(n, 3, 9, 5)) * np.reshape(kernel_units, (-1, 1, 1, 1))
    return np.float32(x.reshape(2, 7, -1)), np.float32(kernel)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RULES)
def test_each_component_is_exact_by_its_own_size(name, way):
    rule, *units, _ = RULES[name]
    given = *drawn(4, *units), np.float32(rule)
    y, (of_x, of_kernel, of_rule) = jax.jit(value_and_gradients, static_argnums=0)(way, *given)
    expected = by_numpy(*given, random_like(y, 2))
    for found, exact, axis in zip(
        (y, of_x, of_kernel, of_rule), expected, (2, 2, 0, 0), strict=True
    ):
        pairs = (np.moveaxis(np.reshape(a, exact.shape), axis, 0) for a in (found, exact))
        for part, exact_part in zip(*pairs, strict=True):
            assert np.abs(part - exact_part).max() <= 2e-5 * np.abs(exact_part).max()


@pytest.mark.skipif(not library.usable(), reason="the kernels were not built")
@pytest.mark.parametrize("name", [name for name in RULES if RULES[name][-1] is not None])
@pytest.mark.cpu_only
def test_the_kernels_take_good_factors_and_no_others(name):
    rule, *_, has_factors = RULES[name]
    run = jax.jit(natively, static_argnums=3)
    tried, untried = (run(*drawn(4), np.float32(rule), tries) for tries in (True, False))
    assert np.array_equal(tried, untried) != has_factors


@pytest.mark.parametrize("n", PRODUCTS)
@pytest.mark.cpu_only
def test_a_random_rule_of_any_size_has_factors(n):
    rule = np.float32(np.random.default_rng(n).uniform(-1, 1, (n, n, n)))
    weights, outputs, inputs, is_exact = factorise(rule)
    assert is_exact and len(weights) < n * n
    assert_close(np.einsum("kc,ko,ki->coi", weights, outputs, inputs), rule, 1e-5)
    if library.usable():
        tried, untried = (jax.jit(natively, static_argnums=3)(*drawn(n), rule, t) for t in (1, 0))
        assert not np.array_equal(tried, untried)
        assert_close(tried, untried, 1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_with_a_nan_gives_nan(way):
    assert np.isnan(jax.jit(way)(*drawn(4), np.float32(RANDOM * np.nan))).all()


@pytest.mark.parametrize("method", ["factored", "native"][: len(WAYS)])
def test_a_factored_layer_equals_numpy_under_jit_vmap_jvp_grad_and_bfloat16(method):
    layer = hj.PHMDense(256, n=2, method=method)
    hj.testing.assert_layer(layer, operands(layer, (200, 256))[1], definition(layer))


def test_groups_strides_and_second_derivatives_in_jax():
    layer = hj.VectormapConv(6, 3, strides=2, feature_group_count=2, method="factored")
    assert_equals_block(layer, (2, 5, 12))
    params, x = operands(layer, (1, 5, 6))

    def hessian(layer):
        def loss(params, x):
            return jnp.sin(0.1 * layer.apply({"params": params}, x)).sum()

        return jax.jit(jax.jacrev(jax.grad(loss, (0, 1)), (0, 1)))(params, x)

    assert_close(hessian(layer), hessian(layer.clone(method="block")), 1e-4)


def wide(channels, rows, n=4, **fields):
    return Problem(rows, channels, channels, Geometry(), None, n, "float32", **fields)


@pytest.mark.skipif(not library.usable(), reason="the kernels were not built")
def test_auto_factorises_only_where_that_gains():
    assert product.choose("auto", wide(1024, 4096)).products == 7
    assert product.choose("auto", wide(16, 4096)).products == 0
    assert product.choose("auto", wide(1024, 4096, mask_shape=(4, 1, 1))).products == 0
    assert product.choose("auto", wide(1024, 512, 8)).products == 0
    assert product.choose("auto", wide(1024, 512, 8, is_prepared=True)).products == 27


def test_the_tuner_is_offered_the_factors():
    assert "factored" in product.candidates(wide(1024, 4096))
    assert "factored" not in product.candidates(wide(1024, 4096, 16))
