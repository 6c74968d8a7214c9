"""The tuner. Where the winner matters, its clock is replaced: no test depends on a timing."""

import diskcache
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hyperjax as hj
from hyperjax.backends import autotuning
from hyperjax.native import library
from hyperjax.testing import assert_close
from tests.ops.comparing import assert_equals_block, operands


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hyperjax" / "tuned"


@pytest.fixture
def races(monkeypatch):
    """The candidates of each race. The last of them wins."""
    held = []

    def race(steps):
        held.append(list(steps))
        return {method: 1 / place for place, method in enumerate(steps, 1)}

    monkeypatch.setattr(autotuning, "_best_times", race)
    return held


def test_the_race_finds_the_step_that_takes_least_time(monkeypatch):
    now, calls = [0.0], []

    def step(seconds):
        calls.append(seconds)
        now[0] += seconds

    monkeypatch.setattr(autotuning.time, "perf_counter", lambda: now[0])
    times = {"slow": 0.5, "quick": 0.001, "close": 0.0015}
    found = autotuning._best_times({name: lambda s=s: step(s) for name, s in times.items()})
    assert found == pytest.approx(times)
    assert calls.count(0.5) == 1


def test_with_a_real_clock_a_tuned_layer_has_the_block_kernels_values():
    assert_equals_block(hj.PHMDense(8, method="tuned"), (3, 12))


def test_each_distinct_layer_is_timed_once_and_its_choice_is_cached(races, cache):
    layer = hj.QuaternionConv(8, 3, method="tuned")
    assert_equals_block(layer, (2, 6, 8))
    in_jax = ["block", "matmul", "winograd", "factored", "factored_winograd", "factored_conv"]
    assert races == [in_jax + ["native"] * bool(library.usable())]
    with diskcache.Cache(cache) as entries:
        (key,) = entries
    assert autotuning._CACHE.get(key).decode() == races[0][-1]

    autotuning._CACHE.set(key, b"factored_conv")
    params, x = operands(layer, (2, 6, 8))
    program = jax.jit(layer.apply).lower({"params": params}, x).as_text()
    assert program.count("stablehlo.convolution") == 8
    assert len(races) == 1


def benchmark(errors, dtype="float32", batch=4, precision=None):
    """Doubles its input, each method with the error that ``errors`` gives it."""

    def compute(method, precision, x):
        is_exact = method == "block" and precision == "highest"
        return 2 * x * (1 if is_exact else 1 + errors[method])

    x = jnp.ones((batch, 3), dtype)
    return autotuning.Benchmark(str(errors), list(errors), compute, [x], precision)


@pytest.mark.parametrize(
    ("errors", "admitted"),
    [
        ({"block": 0, "winograd": 3e-6, "matmul": 3e-4}, ["block", "winograd"]),
        ({"block": 3e-4, "factored": 5e-4, "winograd": 3e-3}, ["block", "factored"]),  # As TF32.
        ({"block": 0, "matmul": float("nan")}, ["block"]),
    ],
)
def test_only_backends_about_as_exact_as_the_block_kernel_may_win(errors, admitted, races):
    assert autotuning.choose(benchmark(errors)) == admitted[-1]
    assert races == [admitted]


def test_a_choice_serves_one_shape_type_precision_and_version(races, monkeypatch, cache):
    errors = {"block": 0, "matmul": 0}
    for options in ({}, {}, {"batch": 5}, {"dtype": "bfloat16"}, {"precision": "highest"}):
        autotuning.choose(benchmark(errors, **options))
    assert len(races) == 4
    monkeypatch.setattr(autotuning, "VERSION", "9.9")
    autotuning.choose(benchmark(errors))
    for entry in cache.iterdir():
        entry.write_bytes(b"\xff damaged")
    assert autotuning.choose(benchmark(errors)) == "matmul"
    assert len(races) == 6


def test_a_cache_that_cannot_be_written_only_costs_time(races, cache):
    cache.parent.write_text("a file where the folder would be")
    assert autotuning.choose(benchmark({"block": 0, "matmul": 0})) == "matmul"


def test_a_recorded_backend_that_this_machine_lacks_gives_way_to_auto(races):
    with autotuning.decided_by(lambda layer, measure: "native"):
        assert autotuning.choose(benchmark({"block": 0, "matmul": 0})) == "auto"
    assert not races


def test_the_primary_capsules_and_the_decoder_of_qcn_plus_are_tuned(races):
    model, x = (
        hj.models.create("qcn_plus", 2, width=2, method="tuned"),
        np.ones((1, 23, 23, 1), "f"),
    )
    with autotuning.decided_by(lambda layer, measure: races.append(layer) or "block"):
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        jax.eval_shape(model.apply, variables, x)
    assert [layer.split()[0] for layer in races] == ["front", "decoder"]
    primary = hj.capsules.DensePrimaryCapsules(2, features=3, window=3, method="tuned")
    assert_equals_block(primary, (2, 5, 5, 1))
    assert races[-1][:2] == ["block", "matmul"]


def test_an_open_batch_is_exported_without_timing(races):
    layer = hj.QuaternionDense(8, method="tuned")
    params, x = operands(layer, (3, 8))
    function = jax.jit(lambda x: layer.apply({"params": params}, x))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    exported = jax.export.export(function)(shape)
    assert_close(exported.call(x), layer.clone(method="block").apply({"params": params}, x))
    assert not races


def test_a_choice_made_on_a_cpu_is_not_lowered_for_a_gpu():
    layer = hj.QuaternionConv(8, (3, 3), method="tuned")
    params, x = operands(layer, (2, 6, 6, 8))
    with autotuning.decided_by(lambda *_: "winograd"):
        traced = jax.jit(layer.apply).trace({"params": params}, x)
    for platform, convolutions in (("cpu", 0), ("cuda", 1)):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert program.count("stablehlo.convolution") == convolutions
