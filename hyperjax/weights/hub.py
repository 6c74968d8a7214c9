"""Pretrained ResNets of timm, from the Hugging Face hub or from a folder that was saved from it."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyperjax.errors import UserError, root_cause

PREFIX = "hf:"
WEIGHTS, _DESCRIPTION = "model.safetensors", "config.json"
# Of timm's arguments, those that only training reads, or that the arrays' shapes show.
_HARMLESS_ARGUMENTS = {
    "num_classes", "in_chans", "layers", "channels", "drop_rate", "drop_path_rate",
    "drop_block_rate", "zero_init_last", "pretrained",
}  # fmt: skip
_PLAIN_RESNET = {
    "global_pool": "avg", "output_stride": 32, "cardinality": 1, "base_width": 64, "stem_width": 64,
    "stem_type": "", "replace_stem_pool": False, "block_reduce_first": 1, "down_kernel_size": 1,
    "avg_down": False, "act_layer": "relu", "aa_layer": None, "block_args": None,
}  # fmt: skip


def download(name: str) -> Path:
    """The folder in the hub's cache of ``hf:OWNER/NAME`` or ``hf:OWNER/NAME@REVISION``."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise UserError(f'{name} needs an extra: pip install "hyperjax[hub]".') from None
    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    try:
        description = Path(hf_hub_download(repository, _DESCRIPTION, revision=revision or None))
        preprocessing(description.parent)  # Refuses another kind of model before a long download.
        # The folder is named after its commit, so both files are from the same one.
        hf_hub_download(repository, WEIGHTS, revision=description.parent.name)
    except UserError:
        raise
    except errors.HFValidationError:
        raise UserError(f"Name a model on the hub as hf:OWNER/NAME; got {name!r}.") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise UserError(
            f"The hub has no {name} that you may read. Check the name, or run: hf auth login"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(
            f"{name} lacks {WEIGHTS} or {_DESCRIPTION}. No pickle is read in their place."
        ) from None
    except Exception as error:  # The client's own errors differ between its versions.
        raise UserError(
            f"Cannot download {name}: {root_cause(error)}. Fetch it where there is a network, "
            "and give --config.init_from=FOLDER:\n"
            f"hf download {repository} {WEIGHTS} {_DESCRIPTION} --local-dir FOLDER"
        ) from error
    return description.parent


def is_saved(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file() and (folder / _DESCRIPTION).is_file()


def preprocessing(folder: Path) -> dict[str, Any]:
    """What the weights were trained with, as fields of `hyperjax.data.Preprocessing`."""
    with _description(folder) as description:
        trained = description["pretrained_cfg"]
        channels, height, width = trained["input_size"]
        sizes = {"height": int(height), "width": int(width), "channels": int(channels)}
        statistics = {key: tuple(map(float, trained[key])) for key in ("mean", "std")}
        resizing = {
            "crop_fraction": float(trained["crop_pct"]),
            "interpolation": trained.get("interpolation", "bicubic"),  # As in timm.
        }
        if fault := _unsupported(description):
            raise UserError(f"{folder / _DESCRIPTION} {fault}. Only plain ResNets can be loaded.")
    return sizes | statistics | resizing


def class_names(folder: Path) -> tuple[str, ...] | None:
    """In the order of the head's outputs, where the folder names them."""
    with _description(folder) as description:
        names = description.get("label_names") or description["pretrained_cfg"].get("label_names")
        if isinstance(names, dict):  # By their outputs, some of which may have none.
            names = [names.get(str(output), "") for output in range(max(map(int, names)) + 1)]
        return tuple(map(str, names)) if names else None


def _unsupported(description: dict[str, Any]) -> str:
    # Some variants, such as resnetblur50, have the same keys and compute something else.
    if not re.fullmatch(r"resnet\d+", description["architecture"]):
        return f"describes a {description['architecture']}"
    pooling = {"global_pool": description["global_pool"]} if "global_pool" in description else {}
    for key, value in (pooling | (description.get("model_args") or {})).items():
        if key not in _HARMLESS_ARGUMENTS and (key, value) not in _PLAIN_RESNET.items():
            return f"asks for {key}={value!r}"
    trained = description["pretrained_cfg"]
    for key, allowed in (("crop_mode", ["center"]), ("interpolation", ["bilinear", "bicubic"])):
        if trained.get(key, allowed[0]) not in allowed:
            return f"asks for {key}={trained[key]!r}"
    return ""


@contextlib.contextmanager
def _description(folder: Path) -> Iterator[dict[str, Any]]:
    path = folder / _DESCRIPTION
    try:
        yield json.loads(path.read_bytes())
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} does not describe a model of timm, as init_from needs.") from None
