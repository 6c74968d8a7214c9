"""The cells and their loop, against Flax's real cells with the expanded weights."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.native import library
from hyperjax.testing import assert_close
from tests.sequences.twins import DENSE, by_part, dense_of, filled, normal, random_params

CELLS = {"LSTM": "ifgo", "GRU": "rzn"}


def real_params(kind, name, params):
    """Those of Flax's cell."""
    gates, n = CELLS[kind], DENSE[name][2]
    width = params["dense_h"].get("kernel", params["dense_h"].get("kernel_right")).shape[-1] * n
    layer = dense_of(hj, name)(width, use_bias=False)
    real = {}
    for side in "ih":
        kernel = by_part(hj.to_real(layer, params[f"dense_{side}"])["kernel"], len(gates), n)
        real |= {side + gate: {"kernel": kernel[:, i]} for i, gate in enumerate(gates)}
    biases = by_part(params["dense_i"].get("bias", np.zeros(width, np.float32)), len(gates), n)
    for gate, bias in zip(gates, biases, strict=True):
        real[("h" if kind == "LSTM" else "i") + gate]["bias"] = bias
    if kind == "GRU":
        real["hn"]["bias"] = params.get("candidate_bias", 0 * biases[0])
    return real


@pytest.mark.parametrize(
    ("kind", "name"),
    [("GRU", "complex_no_bias"), ("LSTM", "vectormap"), ("GRU", "low_rank"), ("LSTM", "rotation")],
)
def test_every_loop_gives_flaxs_values(kind, name):
    n = DENSE[name][2]
    x, cell = normal(2, 3, 3 * n), getattr(hj, f"Hyper{kind}Cell")(2 * n, dense_of(hj, name))
    params = random_params(nn.RNN(cell), x)["cell"]
    twin = functools.partial(getattr(hj.nnx, f"Hyper{kind}Cell"), 3 * n, 2 * n)
    twin = filled(lambda rngs: twin(dense_of(hj.nnx, name), rngs=rngs), params)

    @jax.jit
    def results(params, twin):
        real = nn.RNN(getattr(nn, f"{kind}Cell")(2 * n))
        expected = real.apply({"params": {"cell": real_params(kind, name, params)}}, x)
        found = [rnn(cell).apply({"params": {"cell": params}}, x) for rnn in (nn.RNN, hj.HyperRNN)]
        return expected, found + [rnn(twin)(x) for rnn in (nnx.RNN, hj.nnx.HyperRNN)]

    expected, found = results(params, twin)
    assert_close(found, 4 * [expected])


def test_both_directions_with_lengths_give_flaxs_carries_and_gradients():
    kind, name = "LSTM", "quaternion"
    x, lengths, dense = normal(2, 4, 4), np.array([2, 4]), dense_of(hj, name)

    def both_ways(rnn, cell, *args):
        return nn.Bidirectional(rnn(cell(8, *args)), rnn(cell(8, *args)), return_carry=True)

    def derivatives(apply, params):
        def total(params, x):
            results = apply(params, x)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)

    def real(params, x):
        params = {way: {"cell": real_params(kind, name, p["cell"])} for way, p in params.items()}
        model = both_ways(nn.RNN, getattr(nn, f"{kind}Cell"))
        return model.apply({"params": params}, x, seq_lengths=lengths)

    def ours(model):
        return lambda params, x: model.apply({"params": params}, x, seq_lengths=lengths)

    models = [both_ways(r, getattr(hj, f"Hyper{kind}Cell"), dense) for r in (nn.RNN, hj.HyperRNN)]
    params = random_params(models[1], x)
    expected = derivatives(real, params)
    assert_close([derivatives(ours(model), params) for model in models], 2 * [expected])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 4), {}),
        ((3, 2, 4), {"time_major": True, "reverse": True, "seq_lengths": np.array([3, 1])}),
        ((2, 1, 3, 4), {"reverse": True, "keep_order": True, "initial_carry": normal(2, 1, 4)}),
    ],
)
def test_our_loop_takes_the_options_of_flaxs(shape, options):
    x, cell = normal(*shape), hj.HyperGRUCell(4)
    variables = {"params": random_params(hj.HyperRNN(cell), x)}
    ours, flaxs = (
        jax.jit(functools.partial(rnn(cell, return_carry=True).apply, **options))(variables, x)
        for rnn in (hj.HyperRNN, nn.RNN)
    )
    assert_close(ours, flaxs)


def test_our_loop_has_first_and_second_derivatives():
    x, cell = normal(1, 3, 2), hj.HyperGRUCell(2, dense_of(hj, "phm"))
    params = random_params(hj.HyperRNN(cell), x)

    def curvature(rnn):
        slope = jax.grad(lambda params: rnn(cell).apply({"params": params}, x).sum())
        return jax.jit(lambda params: jax.jvp(slope, (params,), (params,)))(params)

    assert_close(curvature(hj.HyperRNN), curvature(nn.RNN))


def test_nnx_cells_run_both_ways():
    x, lengths = normal(2, 3, 4), np.array([2, 3])
    linen = nn.Bidirectional(*(hj.HyperRNN(hj.HyperLSTMCell(4)) for _ in range(2)))
    params = random_params(linen, x)
    cells = [
        filled(lambda r: hj.nnx.HyperLSTMCell(4, 4, rngs=r), p["cell"]) for p in params.values()
    ]

    @jax.jit
    def results(backward, forward):
        models = [nnx.Bidirectional(r(forward), r(backward)) for r in (nnx.RNN, hj.nnx.HyperRNN)]
        expected = linen.apply({"params": params}, x, seq_lengths=lengths)
        return [model(x, seq_lengths=lengths) for model in models], expected

    found, expected = results(*cells)
    assert_close(found, 2 * [expected])


def wide(name, method):
    """Wide enough for the paths of large layers, and no multiple of the kernels' panels."""
    return hj.HyperRNN(hj.HyperLSTMCell(136, functools.partial(dense_of(hj, name), method=method)))


@pytest.mark.parametrize(("name", "order"), [("quaternion", 1), ("quaternion", 2), ("phm", 1)])
def test_the_paths_of_wide_layers_give_the_block_kernels_values_and_derivatives(name, order):
    x = normal(2, 2, 136)
    params = jax.tree.map(lambda leaf: leaf / 3, random_params(wide(name, "block"), x))

    def derivatives(method):
        def total(params):
            y = wide(name, method).apply({"params": params}, x)
            return jnp.sum(y * x), y

        first = jax.grad(total, has_aux=True)
        return jax.jit(first if order == 1 else lambda p: jax.jvp(first, (p,), (p,)))(params)

    assert_close(derivatives("auto"), derivatives("block"))


@pytest.mark.skipif(not library.in_use(), reason="needs the native kernels")
@pytest.mark.cpu_only
def test_a_wide_loop_takes_its_native_kernel_but_exports_without_it():
    x, model = normal(2, 2, 136), wide("quaternion", "auto")
    variables, apply = {"params": random_params(model, x)}, jax.jit(model.apply)
    assert "few_rows" in apply.lower(variables, x).as_text()
    assert apply(variables, x[:0]).shape == (0, 2, 136)
    expected = jax.jit(wide("quaternion", "block").apply)(variables, x)
    assert_close(jax.export.export(apply)(variables, x).call(variables, x), expected)


def sizes_made_in_loops(jaxpr, in_loop=False):
    for equation in jaxpr.eqns:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        for one in inner:
            yield from sizes_made_in_loops(one, in_loop or equation.primitive.name == "scan")
        if in_loop and not inner and equation.primitive.name not in ("reshape", "squeeze"):
            yield from (variable.aval.size for variable in equation.outvars)


@pytest.mark.parametrize("rnn", [nn.RNN, hj.HyperRNN])
@pytest.mark.parametrize("dense", [hj.QuaternionDense, hj.PHMDense])
def test_no_step_makes_anything_as_large_as_a_kernel(rnn, dense):
    model, x = rnn(hj.HyperLSTMCell(128, dense)), normal(1, 2, 128)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    one_component = variables["params"]["cell"]["dense_h"]["kernel"].size // 4
    assert max(sizes_made_in_loops(jax.make_jaxpr(model.apply)(variables, x).jaxpr)) < one_component


@pytest.mark.parametrize("rnn", [nn.RNN, hj.HyperRNN])
def test_a_rule_is_shared_with_the_model_around_the_loop(rnn):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = functools.partial(hj.PHMDense, shared_rule=hj.PHMRule(name="shared"))
            return dense(4)(rnn(hj.HyperLSTMCell(4, dense))(x))

    shapes = jax.eval_shape(Model().init, jax.random.key(0), normal(1, 2, 4))
    assert [leaf.shape for leaf in jax.tree.leaves(shapes)].count((4, 4, 4)) == 1
    assert jax.eval_shape(Model().apply, shapes, normal(1, 2, 4)).shape == (1, 2, 4)


def test_prepared_inference():
    model, x = nn.RNN(hj.HyperGRUCell(4, hj.QuaternionRotationDense)), normal(2, 3, 4)
    variables = {"params": random_params(model, x)}
    assert_close(hj.prepare(model, variables, x[:1])(x), jax.jit(model.apply)(variables, x))


@pytest.mark.parametrize("rnn", [nn.RNN, hj.HyperRNN])
@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
def test_the_state_has_the_type_of_the_parameters_as_in_flax(rnn, param_dtype):
    dense = functools.partial(hj.QuaternionDense, dtype=jnp.bfloat16, param_dtype=param_dtype)
    model, x = rnn(hj.HyperGRUCell(4, dense)), normal(1, 2, 4)
    y, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
    slopes = jax.eval_shape(jax.grad(lambda variables: model.apply(variables, x).sum()), variables)
    assert {leaf.dtype for leaf in jax.tree.leaves((y, slopes))} == {jnp.dtype(param_dtype)}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.RNN(hj.HyperLSTMCell(6)), {}, "HyperLSTMCell: 6 features .* use 4 or 8"),
        (nn.RNN(hj.HyperLSTMCell(3, hj.VectormapDense)), {}, "dense_i.*4 input features"),
        (nn.RNN(hj.HyperLSTMCell(4, nn.Dense)), {}, "such as hj.PHMDense.*got flax.*Dense"),
        (nn.RNN(hj.HyperGRUCell(4, hj.PHMDense(4))), {}, "got an instance of .*PHMDense"),
        (hj.HyperRNN(nn.LSTMCell(4)), {}, "cell must be an hj.HyperLSTMCell"),
        (hj.HyperRNN(hj.HyperGRUCell(4)), {"seq_lengths": [1]}, r"must have shape \(2,\)"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: model.init(jax.random.key(0), x, **options), normal(2, 3, 4))


def test_an_nnx_cell_refuses_a_linen_layer_and_a_torn_number():
    with pytest.raises(ValueError, match=r"such as hj\.nnx\.PHMDense"):
        hj.nnx.HyperLSTMCell(4, 4, hj.PHMDense, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"6 input features .* use 4 or 8"):
        hj.nnx.HyperLSTMCell(4, 6, rngs=nnx.Rngs(0))
