"""PyTorch's own layers take the real weights, and compute the same with them."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from hyperjax.testing import assert_close
from tests.export import subjects
from tests.pytorch import run_torch_side


def real_weights(name, folder):
    subjects.trained(name).export(folder / "real.safetensors", real=True)
    return load_file(folder / "real.safetensors")


@pytest.mark.slow
def test_pytorch_gives_the_models_scores(tmp_path):
    names = ("own", "own_nnx", "adapted", "qphm")
    for name in names:
        _, inputs, _ = subjects.examples_and_scores(name)
        np.savez(tmp_path / name, inputs=inputs, **real_weights(name, tmp_path))
    run_torch_side("export", tmp_path)
    for name in names:
        _, _, scores = subjects.examples_and_scores(name)
        assert_close(np.load(tmp_path / f"{name}.npy"), scores, 1e-4, what=name)


def test_a_capsule_networks_layers_have_pytorchs_axes(tmp_path):
    state, variables = real_weights("qcn_plus", tmp_path), subjects.trained("qcn_plus").variables
    primary, decoder = (variables["params"][name] for name in ("primary", "decoder"))
    expected = {
        "primary.conv.weight": np.einsum("hwio->oihw", primary["conv"]["kernel"]),
        "primary.capsules.weight": primary["capsules"]["kernel"].T,
        "routing.transform": variables["params"]["routing"]["transform"],
        "decoder.norm.running_var": variables["batch_stats"]["decoder"]["norm"]["var"],
        "decoder.deconv1.weight": np.einsum("hwio->iohw", decoder["deconv1"]["kernel"][::-1, ::-1]),
    }
    for name, array in expected.items():
        np.testing.assert_array_equal(state[name], array, name)
