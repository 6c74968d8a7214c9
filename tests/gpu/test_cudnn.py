"""The shapes that a GPU's convolutions take, and that they keep the values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hyperjax as hj
from benchmarks.programs import lower_for_cuda
from hyperjax.ops import cudnn
from hyperjax.ops.geometry import Axis, Geometry
from hyperjax.testing import assert_close, random_like


def convolve(x, kernel, geometry):
    if not geometry.axes:
        return x @ kernel
    space = "HWD"[: len(geometry.axes)]
    strides, padding = zip(*((axis.stride, axis.padding) for axis in geometry.axes), strict=True)
    names = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=names)


@pytest.mark.parametrize(
    ("axes", "inputs", "outputs"),
    [
        ([Axis(20, 9, 2), Axis(19, 9, 2)], 2, 3),
        ([Axis(11, 7, 3, (2, 1)), Axis(6, 4, 2, (0, 1))], 3, 33),
        ([Axis(16, 7, 2, (-1, 0))], 17, 2),
        ([Axis(4, 3, 2, (1, 1))] * 3, 1, 2),
        ([Axis(5, 3, 1, (1, 1)), Axis(9, 3, 2, (1, 1))], 33, 34),
        ([Axis(9, 3, 2, (1, -1)), Axis(8, 4, 1, (0, 2))], 3, 36),
        ([Axis(7, 2, 3)], 1, 2),
    ],
)
def test_an_arranged_convolution_has_the_same_values_and_gradients(axes, inputs, outputs):
    geometry = Geometry(tuple(axes))
    x, kernel = random_like(
        [
            np.zeros((2, *(axis.size for axis in axes), inputs), np.float32),
            np.zeros((*(axis.window for axis in axes), inputs, outputs), np.float32),
        ]
    )

    def with_gradients(function):
        y, backward = jax.vjp(function, x, kernel)
        return y, backward(y)

    found = jax.jit(lambda: with_gradients(cudnn.arranged(convolve, kernel, geometry)))()
    assert_close(found, jax.jit(lambda: with_gradients(lambda *a: convolve(*a, geometry)))())


@pytest.mark.parametrize(
    ("layer", "shape", "on_a_gpu", "on_a_cpu"),
    [
        (hj.VectormapConv(90, (3, 3)), (4, 4, 90), "3x3x92x92", "3x3x90x90"),
        (hj.VectormapConv(180, (1, 1), dtype="bfloat16"), (4, 4, 90), "1x1x96x184", "1x1x90x180"),
        (hj.QuaternionConv(36, (3, 3)), (5, 5, 4), "", "3x3x4x36"),
        (hj.QuaternionConv(8, (8, 8), strides=2, padding=0), (20, 20, 4), "4x4x16x8", "8x8x4x8"),
        (
            hj.QuaternionConv(8, (9, 9), strides=2, padding=0),
            (20, 20, 4),
            "5x5x4x8 5x4x4x8 4x5x4x8 4x4x4x8",
            "9x9x4x8",
        ),
    ],
)
def test_only_a_gpu_takes_the_arranged_kernel(layer, shape, on_a_gpu, on_a_cpu):
    x = jnp.ones((1, *shape))
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)

    def kernels(lowered):
        return re.findall(r"stablehlo\.convolution.*, tensor<([\dx]+)x\w+>\)", lowered.as_text())

    assert kernels(lower_for_cuda(jax.jit(layer.apply).trace(variables, x))) == on_a_gpu.split()
    assert kernels(jax.jit(layer.clone(method="block").apply).lower(variables, x)) == [on_a_cpu]


def test_phases_keep_a_nan_within_its_windows():
    geometry, kernel = Geometry((Axis(20, 9, 2),) * 2), jnp.ones((9, 9, 1, 1))
    x = jnp.ones((1, 20, 20, 1)).at[0, 9, 11].set(jnp.nan)
    found = jax.jit(cudnn.arranged(convolve, kernel, geometry))(x, kernel)
    np.testing.assert_array_equal(found, convolve(x, kernel, geometry))
