"""The U-Net takes any of our convolutions, at any size."""

import jax
import numpy as np
import pytest
from scipy.signal import correlate

import hyperjax as hj
from hyperjax.testing import assert_close, random_like


def shapes(model, shape):
    return jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones(shape, np.float32))


@pytest.mark.parametrize(
    "conv", ["real", "quaternion", "vectormap", "phm", "octonion", hj.QuaternionRotationConv]
)
@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (1, 13, 22, 5), (3, 37, 3)])
def test_it_keeps_the_size(conv, shape):
    output, _ = shapes(hj.models.create("unet", 3, conv=conv, depth=2), shape)
    assert output.shape == (*shape[:-1], 3)


def test_quaternion_kernels_are_a_quarter_of_real_ones():
    real, quaternion = (
        shapes(hj.models.create("unet", conv=conv), (1, 8, 8, 4))[1]["params"]
        for conv in ("real", "quaternion")
    )
    for stage in ("down0", "down3", "up1"):
        ours, theirs = (
            params[stage]["layer0"]["conv"]["kernel"].size for params in (quaternion, real)
        )
        assert 4 * ours == theirs


@pytest.mark.parametrize("skips", [True, False])
def test_it_computes_what_its_docstring_says(skips):
    model = hj.models.create("unet", 2, width=2, depth=1, skips=skips)
    image = np.random.default_rng(0).normal(size=(5, 6, 3)).astype(np.float32)
    variables = random_like(shapes(model, (1, *image.shape))[1])
    variables["batch_stats"] = jax.tree.map(abs, variables["batch_stats"])

    def layer(x, *path, stride=1):
        params, statistics = variables["params"], variables["batch_stats"]
        for name in path:
            params, statistics = params[name], statistics[name]
        kernel, norm = np.asarray(params["conv"]["kernel"]), params["norm"] | statistics["norm"]
        kernel = kernel.reshape(kernel.shape[-4:])
        padded = np.pad(x, [(len(kernel) // 2,) * 2] * 2 + [(0, 0)])
        y = np.dstack([correlate(padded, each, "valid") for each in np.moveaxis(kernel, 3, 0)])
        y = (y[::stride, ::stride] - norm["mean"]) / np.sqrt(norm["var"] + 1e-5)
        return np.maximum(y * norm["scale"] + norm["bias"], 0)

    def stage(x, name, stride=1):
        return layer(layer(x, name, "layer0", stride=stride), name, "layer1")

    fine = stage(image, "down0")
    coarse = layer(stage(fine, "down1", 2), "narrow0").repeat(2, 0).repeat(2, 1)[:5]
    last = stage(np.dstack([fine, coarse]) if skips else coarse, "up0")
    head = variables["params"]["head"]
    expected = (np.dstack([last, image]) if skips else last) @ head["kernel"] + head["bias"]
    assert_close(hj.prepare(model, variables, image[None])(image[None])[0], expected, 1e-4)
