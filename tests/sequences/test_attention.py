"""Attention, against Flax's with the expanded weights."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.layers.attention import attend
from hyperjax.testing import assert_close
from tests.sequences.twins import DENSE, by_part, dense_of, filled, normal, random_params

HEADS = 2


def real_params(name, params):
    n, real = DENSE[name][2], {}
    for part, own in params.items():
        real[part] = hj.to_real(dense_of(hj, name)(n), own)
        if part == "out":
            real[part]["kernel"] = jnp.moveaxis(by_part(real[part]["kernel"].T, HEADS, n), 0, -1)
        else:
            real[part] = {key: by_part(array, HEADS, n) for key, array in real[part].items()}
    return real


@pytest.mark.parametrize("name", ["vectormap", "complex_no_bias"])
def test_masked_cross_attention_gives_flaxs_values(name):
    n = DENSE[name][2]
    inputs = normal(2, 3, n), normal(2, 5, 2 * n, seed=1), normal(2, 5, 2 * n, seed=2)
    mask = normal(2, HEADS, 3, 5) > -0.5
    sizes = {"qkv_features": 4 * n, "out_features": 3 * n}
    layer = hj.HyperAttention(HEADS, dense_of(hj, name), **sizes)
    params = random_params(layer, *inputs)
    twin = functools.partial(hj.nnx.HyperAttention, HEADS, n, in_kv_features=2 * n, **sizes)
    twin = filled(lambda rngs: twin(dense=dense_of(hj.nnx, name), rngs=rngs), params)
    real = nn.MultiHeadAttention(HEADS, use_bias="bias" in params["out"], **sizes)

    @jax.jit
    def results(params, twin):
        found = [layer.apply({"params": params}, *inputs, mask=mask), twin(*inputs, mask=mask)]
        return found, real.apply({"params": real_params(name, params)}, *inputs, mask=mask)

    found, expected = results(params, twin)
    assert_close(found, 2 * [expected])


X = normal(2, 4, 8)


@pytest.fixture(scope="module")
def params():
    return random_params(hj.HyperAttention(HEADS, hj.QuaternionDense), X)


def twin_of(params, **options):
    layer = functools.partial(hj.nnx.HyperAttention, HEADS, 8, dense=hj.nnx.QuaternionDense)
    return filled(lambda rngs: layer(rngs=rngs, **options), params)


JAXS = functools.partial(functools.partial, jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    ("shape", "mask"),
    [((2,), None), ((), np.tri(4)), ((3, 2), normal(2, 1, 4, 4) > -0.5), ((2,), np.arange(4) < 3)],
)
def test_jaxs_attention_function_gives_flaxs_values(params, shape, mask):
    x, options = normal(*shape, 4, 8), {"attention_fn": jax.nn.dot_product_attention}
    layer = hj.HyperAttention(HEADS, hj.QuaternionDense, dropout_rate=0.5, **options)

    @jax.jit
    def results(twin):
        found = layer.apply({"params": params}, x, mask=mask, deterministic=True)
        real = {"params": real_params("quaternion", params)}
        return [found, twin(x, mask=mask)], nn.MultiHeadAttention(HEADS).apply(real, x, mask=mask)

    found, expected = results(twin_of(params, **options))
    assert_close(found, 2 * [expected])


@pytest.mark.parametrize("precision", ["highest", jax.lax.Precision.HIGHEST])
def test_jaxs_attention_function_keeps_the_precision_and_takes_mixed_types(precision):
    def heads(x):
        module = hj.HyperAttention(HEADS, attention_fn=JAXS(scale=1.0))
        return attend(module, x.astype(jnp.bfloat16), x, x, None, None, None, precision)

    products = [x for x in jax.jit(heads).lower(X[None]).as_text().split("\n") if "dot_gen" in x]
    assert products and all("HIGHEST" in x or "lhs_precision_type = f32" in x for x in products)


def test_a_function_gets_the_keywords_that_it_names(params):
    def function(query, key, value, mask):
        return jax.nn.dot_product_attention(query, key, value, mask=mask)

    mask = nn.make_causal_mask(X[..., 0])
    twins = twin_of(params, attention_fn=function), twin_of(params)
    assert_close(*jax.jit(lambda *twins: [twin(X, mask=mask) for twin in twins])(*twins))


@pytest.mark.parametrize("function", [nn.dot_product_attention, JAXS(is_causal=True)])
def test_decoding_a_prompt_and_then_tokens_equals_causal_attention(params, function):
    layer = hj.HyperAttention(HEADS, hj.QuaternionDense, decode=True, attention_fn=function)
    padding = np.array([[1, 1, 1, 1], [1, 0, 1, 1]], bool)[:, None, None]

    @jax.jit
    def results(twin):
        state, linen, of_twin = {"cache": layer.init(jax.random.key(0), X)["cache"]}, [], []
        twin.init_cache(X.shape)
        for part in [*np.split(X, [2, 3], 1), X[:, :1]]:
            y, state = layer.apply({"params": params, **state}, part, mask=padding, mutable="cache")
            linen.append(y)
            of_twin.append(nnx.view(twin, decode=True)(part, mask=padding))
        real = {"params": real_params("quaternion", params)}
        expected = nn.MultiHeadAttention(HEADS).apply(real, X, mask=np.tri(4, dtype=bool) & padding)
        return jnp.concatenate(linen, 1), jnp.concatenate(of_twin, 1), expected

    *found, expected = results(twin_of(params, attention_fn=function))
    for y in found:
        assert_close(y[:, :4], expected)
        assert np.isnan(y[:, 4]).all()  # That token is past the end of the cache.


def test_dropout_is_flaxs_and_eval_stops_it(params):
    options = {"dropout_rate": 0.5, "broadcast_dropout": False}
    layer = hj.HyperAttention(HEADS, hj.QuaternionDense, **options)

    @jax.jit
    def results(params):
        real = {"params": real_params("quaternion", params)}
        real = functools.partial(nn.MultiHeadAttention(HEADS, **options).apply, real, X)
        twin, key = twin_of(params, **options), nnx.Rngs(dropout=0).dropout()
        found = [
            layer.apply({"params": params}, X, deterministic=False, dropout_rng=key),
            twin(X, rngs=nnx.Rngs(dropout=0)),
        ]
        twin.eval()
        expected = 2 * [real(deterministic=False, dropout_rng=key)] + [real(deterministic=True)]
        return [*found, twin(X)], expected

    found, expected = results(params)
    assert_close(found, expected)
    assert not np.allclose(found[0], found[2])


@pytest.mark.parametrize(
    ("layer", "arguments", "message"),
    [
        (hj.HyperAttention(4), {}, "8 features, for 4 heads of elements with 4 .* use 16"),
        (hj.HyperAttention(0), {}, "num_heads must be an integer"),
        (hj.HyperAttention(2, hj.PHMConv), {}, "dense must be a class such as"),
        (hj.HyperAttention(2, dropout_rate=2), {}, "rate"),
        (hj.HyperAttention(2), {"inputs_v": X}, "inputs_v needs inputs_k"),
        (hj.HyperAttention(2), {"inputs_k": X[:1]}, "of one batch"),
        (hj.HyperAttention(2), {"mask": np.ones((2, 4))}, r"broadcast to .* \(2, 2, 4, 4\)"),
        (hj.HyperAttention(2, decode=True), {"inputs_k": X[:, :1]}, "needs decode=False"),
        (hj.HyperAttention(2, attention_fn=lambda q, k, v: q), {"mask": True}, "takes no mask"),
        (
            hj.HyperAttention(2, dropout_rate=0.1, attention_fn=JAXS()),
            {"deterministic": False},
            "dropout would be lost",
        ),
    ],
)
def test_mistakes_are_named(layer, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), X, **arguments))


@pytest.mark.parametrize(
    ("shape", "message"),
    [(None, "call init_cache"), ((2, 3, 8), "holds 3 tokens"), ((1, 4, 8), "for a batch of")],
)
def test_a_cache_that_does_not_fit_is_named(params, shape, message):
    twin = twin_of(params, decode=True)
    if shape:
        twin.init_cache(shape)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(twin, X)


def test_a_window_that_would_count_from_the_wrong_token_is_refused(params):
    twin = twin_of(params, decode=True, attention_fn=JAXS(local_window_size=1))
    twin.init_cache(X.shape)
    with pytest.raises(ValueError, match="local_window_size as a mask"):
        twin(X)
