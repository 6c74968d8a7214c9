"""Empty inputs, long windows, many lengths and wide layers cost no more than they must."""

import gc
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hyperjax as hj
from hyperjax.native import library
from tests.ops.comparing import operands


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize(
    ("layer", "example", "shape", "result"),
    [
        (hj.QuaternionConv(8, (3, 3)), (2, 5, 5, 4), (0, 5, 5, 4), (0, 5, 5, 8)),
        (hj.PHMDense(8), (2, 4), (3, 0, 4), (3, 0, 8)),
        (hj.QuaternionConv(8, 3, padding=2), (2, 5, 4), (2, 0, 4), (2, 2, 8)),
        (
            hj.PHMConv(8, (3, 3), padding=2, method="winograd"),
            (2, 5, 5, 4),
            (2, 1, 0, 4),
            (2, 3, 2, 8),
        ),
        (hj.QuaternionConvTranspose(8, 3, padding="VALID"), (2, 5, 4), (2, 0, 4), (2, 2, 8)),
        (
            hj.QuaternionConv(8, 3, padding=[(-7, 6)], method="block"),
            (2, 6, 8),
            (2, 6, 8),
            (2, 3, 8),
        ),
    ],
    ids=["batch", "rows", "axis", "forced", "transposed", "cropped away"],
)
def test_with_no_pixel_to_read_a_layer_gives_its_bias(layer, example, shape, result, is_prepared):
    params, x = operands(layer, example)
    function = jax.tree_util.Partial(jax.jit(layer.apply), {"params": params})
    function = hj.prepare(layer, {"params": params}, x) if is_prepared else function
    y = function(jnp.ones(shape))
    assert y.shape == result
    np.testing.assert_array_equal(y, np.broadcast_to(params["bias"], result))


def lowered(layer, shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.jit(layer.apply).lower(jax.eval_shape(layer.init, jax.random.key(0), x), x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (hj.QuaternionConv(16, 769), (2, 4000, 4)),
        (hj.QuaternionConv(16, 131), (2, 4000, 4)),
        (hj.QuaternionConv(64, (63, 63)), (1, 64, 64, 64)),
        (hj.QuaternionConv(64, 101, kernel_dilation=2), (1, 50_000, 64)),
        (hj.QuaternionConv(16, (9, 9, 9)), (1, 32, 32, 32, 16)),
    ],
    ids=["long", "thin", "square", "dilated", "cube"],
)
@pytest.mark.parametrize("kernels", ["", "none"])
def test_a_long_window_takes_one_convolution(layer, shape, kernels, monkeypatch):
    monkeypatch.setenv("HYPERJAX_KERNELS", kernels)
    program = lowered(layer, shape).as_text()
    assert program.count("stablehlo.convolution") + program.count("custom_call @hyperjax_") == 1
    assert program.count("\n") < 200


@pytest.mark.parametrize(
    ("layer", "length"),
    [
        (hj.QuaternionConv(64, 127), 2000),
        (hj.QuaternionConv(8, 15, kernel_dilation=2), 30_000),
        (hj.QuaternionConv(8, 3, method="winograd"), 200_000),
    ],
    ids=["native", "patches", "winograd"],
)
def test_a_new_length_of_series_leaves_no_table_behind(layer, length):
    def held_after(length):
        lowered(layer, (1, length, 64))
        gc.collect()
        arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces(arrays).traces)

    tracemalloc.start()
    try:
        first = held_after(length)
        assert held_after(length + 60) - first < 50_000
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux" or not library.in_use(), reason="reads /proc")
@pytest.mark.slow
def test_a_wide_layer_gives_its_scratch_back():
    script = """
import resource, jax, jax.numpy as jnp, hyperjax as hj
def held():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
x, kernel = jax.block_until_ready((jnp.ones((4, 6144)), jnp.ones((1, 6144, 8192))))
dense = jax.jit(lambda x, kernel: hj.functional.dense(x, kernel, "real", "native"))
run, before = dense.lower(x, kernel).compile(), held()
run(x, kernel).block_until_ready()
print(held() - before)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 100  # MB. The packed kernel takes 192.
