"""``init_from`` the hub, a folder saved from it, or a safetensors file."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import errors
from jax import lax
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file, save_file

import hyperjax as hj
from hyperjax.errors import UserError
from hyperjax.testing import assert_close, random_like
from hyperjax.training import transfer
from hyperjax.training.config import resolve
from hyperjax.training.workdir import Export, WorkFolder
from hyperjax.weights import torch_export
from tests.data.refusals import refused
from tests.export import subjects

TINY = {"model.width": 4, "model.blocks": (1,)}
TRAINED = {"input_size": [3, 16, 16], "crop_pct": 0.9, "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}


@jax.jit
def timm_resnet18(state, images):
    """From the state as it is stored, in PyTorch's layout."""

    def layer(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        y = lax.conv_general_dilated(x, weight, (stride,) * 2, [(weight.shape[-1] // 2,) * 2] * 2)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, var, scale, shift = (state[f"{norm}.{name}"][:, None, None] for name in names)
        return (y - mean) / jnp.sqrt(var + 1e-5) * scale + shift

    x = jax.nn.relu(layer(jnp.moveaxis(images, -1, 1), "conv1", "bn1", 2))
    edges = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), edges)
    for at in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        stride = 2 if f"{at}.downsample.0.weight" in state else 1
        y = jax.nn.relu(layer(x, f"{at}.conv1", f"{at}.bn1", stride))
        x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x
        x = jax.nn.relu(x + layer(y, f"{at}.conv2", f"{at}.bn2"))
    return x.mean((2, 3)) @ state["fc.weight"].T + state["fc.bias"]


def test_timms_resnet18_from_the_hub_on_a_photograph():
    settings = resolve("resnet18_finetune")
    try:
        origin = transfer.Origin.find(settings.init_from)
    except UserError as error:
        if str(error).startswith("Cannot download"):
            pytest.skip("the hub cannot be reached")
        raise
    preprocessing, data = (
        origin.preprocessing,
        transfer.inherited_options(settings.replace({"init_from": ""})),
    )
    for key in ("mean", "std", "crop_fraction"):
        assert np.allclose(getattr(preprocessing, key), data[key])
    photograph = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    x = preprocessing.normalise(hj.data.read_images([photograph], preprocessing) / 255)
    variables = transfer.starting_weights(settings, x.shape[1:], list(map(str, range(1000))))
    logits = jax.jit(hj.models.create("resnet18", 1000, stem="imagenet").apply)(variables, x)
    np.testing.assert_allclose(logits, timm_resnet18(load_file(origin.weights), x), atol=1e-4)
    assert 652 in np.argsort(-logits[0])[:3]  # ImageNet's "military uniform".


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder as the hub has it, and the variables that it holds."""
    folder = tmp_path_factory.mktemp("saved")
    model = hj.models.create("resnet18", 5, stem="imagenet", width=4, blocks=(1,))
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 16, 16, 3))))
    save_file(torch_export.state_dict(model, variables, (16, 16, 3)), folder / "model.safetensors")
    description = {"architecture": "resnet18", "pretrained_cfg": TRAINED}
    (folder / "config.json").write_text(json.dumps(description))
    return folder, variables


def start(origin, classes="ab", **changes):
    settings = resolve("resnet18_finetune", TINY | {"init_from": origin} | changes)
    return transfer.starting_weights(settings, (16, 16, 3), classes)


def test_a_file_a_folder_and_the_hub_give_the_body_and_a_head_that_fits(saved, monkeypatch):
    folder, variables = saved
    asked = []

    def download(repository, name, revision):
        asked.append((repository, revision))
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_close(start("hf:some/net@v2", "abcde"), variables, 0)
    assert asked[0] == ("some/net", "v2")
    body = variables | {"params": {k: v for k, v in variables["params"].items() if k != "head"}}
    assert_close(start(folder / "model.safetensors"), body, 0)
    options = transfer.inherited_options(resolve({"init_from": folder}))
    found = [options[key] for key in ("image_size", "crop_fraction", "channels", "mean", "std")]
    assert found == [(16, 16), 0.9, 3, (0.1, 0.2, 0.3), (1, 2, 3)]


def test_real_weights_are_fitted_to_a_phm_resnet(saved, caplog):
    folder, variables = saved
    caplog.set_level("INFO", "hyperjax")
    weights = start(folder, "abcde", **{"model.conv": "phm", "model.n": 2, "model.head_n": 4})
    model = hj.models.create("rphm18", 5, stem="imagenet", width=4, blocks=(1,), conv="phm", n=2)
    fit = hj.from_real(model.clone(head_n=4), variables, np.ones((1, 16, 16, 3)))
    assert_close(weights, fit.variables, 0)
    assert f"  {fit.errors['stem/conv']:.2f}  stem/conv" in caplog.messages


def test_an_exported_file_gives_what_its_work_folder_does(tmp_path):
    folder = WorkFolder(Path(__file__).parents[1] / "training" / "stored" / "version1")
    run, file = folder.read_run(), tmp_path / "model.safetensors"
    best = folder.checkpoints.best(folder.read_history())
    file.write_bytes(Export(file).to_bytes(run, best, None, {}))
    origin = transfer.Origin.find(str(file))
    assert (origin.preprocessing, origin.class_names) == (run.preprocessing, ("dark", "light"))
    settings = resolve(run.config, {"init_from": file})
    weights = transfer.starting_weights(settings, (12, 12, 1), run.class_names)
    assert_close(weights, best.variables(), 0)


def test_what_cannot_be_started_from(saved, tmp_path):
    folder, _ = saved
    with refused("Missing keys: layer1.1.conv1.weight", "blocks=(1,)", "--config.model"):
        start(folder, **{"model.blocks": (2,)})
    with refused("only the ResNets"):
        start(folder, **{"model.name": "qcn", "model.stem": None, "model.blocks": None})
    whole = (folder / "model.safetensors").read_bytes()
    files = {"model.safetensors": "damaged", "net.pth": "never opened"}
    for name, phrase in files.items():
        (tmp_path / name).write_bytes(whole[:-9])
        with refused(name, phrase):
            start(tmp_path / name)
    variant = json.dumps({"architecture": "resnetblur18", "pretrained_cfg": TRAINED})
    for text, phrase in {variant: "Only plain ResNets", "{}": "a model of timm"}.items():
        Path(tmp_path, "config.json").write_text(text)
        with refused("config.json", phrase):
            start(tmp_path)


def test_without_a_network_the_way_round_is_named(monkeypatch):
    def download(*_, **__):
        raise errors.LocalEntryNotFoundError("no file") from OSError("certificate has expired")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with refused("hf download some/net model.safetensors config.json", "init_from=FOLDER"):
        start("hf:some/net")
    with refused("certificate has expired"):
        start("hf:some/net")


def described(saved, folder, trained=None, **description):
    shutil.copy(saved[0] / "model.safetensors", folder)
    description |= {"architecture": "resnet18", "pretrained_cfg": TRAINED | (trained or {})}
    (folder / "config.json").write_text(json.dumps(description))
    return folder


@pytest.mark.parametrize(
    ("description", "phrase"),
    [
        ({"model_args": {"global_pool": "max"}}, "global_pool='max'"),
        ({"global_pool": "avgmax"}, "global_pool='avgmax'"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer"),
        ({"model_args": {"output_stride": 16}}, "output_stride"),
        ({"model_args": {"block_args": {"attn_layer": "se"}}}, "block_args"),
        ({"trained": {"crop_mode": "squash"}}, "crop_mode"),
        ({"trained": {"interpolation": "nearest"}}, "interpolation"),
    ],
)
def test_a_folder_that_asks_for_another_network_is_refused(saved, tmp_path, description, phrase):
    with refused("config.json", phrase):
        start(described(saved, tmp_path, **description))


def test_the_head_follows_the_folders_own_class_order(saved, tmp_path):
    harmless = {"model_args": {"drop_rate": 0.1, "global_pool": "avg"}}
    folder = described(saved, tmp_path, label_names=list("cabed"), **harmless)
    head = saved[1]["params"]["head"]
    wanted = jax.tree.map(lambda array: array[..., [1, 2, 0, 4, 3]], head)
    assert_close(start(folder, "abcde")["params"]["head"], wanted, 0)
    assert "head" not in start(folder, "vwxyz")["params"]


@pytest.mark.parametrize("method", ["bicubic", "bilinear"])
def test_images_are_resized_as_the_folder_says(saved, tmp_path, method):
    folder = described(saved, tmp_path, {"interpolation": method, "crop_pct": 1})
    images = np.random.default_rng(0).integers(0, 256, (10, 40, 40, 3), np.uint8)
    options = hj.data.Options(**transfer.inherited_options(resolve({"init_from": folder})))
    dataset = hj.data.open_dataset({"x": images, "y": np.arange(10) % 2}, options)
    wanted = Image.fromarray(images[0]).resize((16, 16), Image.Resampling[method.upper()])
    assert np.array_equal(hj.data.read_images(images[:1], dataset.preprocessing)[0], wanted)


def test_what_no_shape_shows_is_not_lost_on_the_way(tmp_path):
    file, pixels = tmp_path / "model.safetensors", hj.data.Preprocessing(4, 4, 3)
    resnet = {"name": "rphm18", "conv": "phm", "n": 2, "width": 4, "blocks": (1,)}

    def start_from(model):
        settings = resolve({"model": model, "init_from": file})
        return transfer.starting_weights(settings, (4, 4, 3), subjects.NAMES)

    subjects.untrained(resnet | {"zero_first": True}, pixels).export(file)
    assert start_from(resnet | {"zero_first": True})
    with refused("zero_first=True"):
        start_from(resnet)
    subjects.trained("adapted").export(file)
    assert start_from(subjects.SUBJECTS["adapted"][0])
    with refused("add_adapters"):
        start_from(subjects.SUBJECTS["own_nnx"][0])
