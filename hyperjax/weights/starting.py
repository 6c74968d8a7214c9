"""Weights to start training from: reading a file of them, and fitting real layers to a model."""

import logging
import zipfile
from collections.abc import Collection
from pathlib import Path

import flax.linen as nn
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from hyperjax.errors import UserError
from hyperjax.models import ResNet
from hyperjax.models.classifier import walk_classifier
from hyperjax.walk import Flat
from hyperjax.weights import conversion, tensor_files, torch_import
from hyperjax.weights.patterns import ParamPath

log = logging.getLogger("hyperjax")
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl")


def read_variables(file: Path, name: str, model: nn.Module) -> Flat:
    """The arrays of a weights file. ``model`` gives a meaning to PyTorch's names."""
    arrays = _read_file(file)
    if all(len(path) == 1 for path in arrays) and any("." in key for (key,) in arrays):
        return _from_torch(name, model, arrays)
    if any(path[0] == "params" for path in arrays):
        return arrays
    return {("params", *path): array for path, array in arrays.items()}


def _from_torch(name: str, model: nn.Module, arrays: Flat) -> Flat:
    if not isinstance(model, ResNet):
        raise UserError(
            f"{name} has PyTorch's names, which only the ResNets take. Set "
            "--config.model.name to one, or load the layers with hj.from_torch."
        )
    state = torch_import.as_state({key: array for (key,), array in arrays.items()})
    try:
        return torch_import.starting_variables(model, state)
    except UserError as error:
        cause = str(error).removeprefix("from_torch: ")
        raise UserError(f"{name}: {cause} Give those --config.model keys.") from None


def fit_real_layers(
    model: nn.Module, shape: tuple[int, ...], stored: Flat, unwanted: Collection[ParamPath]
) -> Flat:
    """``stored``, with each real layer fitted where the model has a hypercomplex one."""
    shapes, layers = conversion.hypercomplex_layers(walk_classifier(model, shape))
    real = {
        path: layer
        for path, layer in layers.items()
        if path[1:] not in unwanted
        and np.shape(stored.get((*path, "kernel"), ())) == layer.real_shapes["kernel"]
    }
    if not real:
        return stored
    try:
        stored, total, errors = conversion.fit_model(shapes, real, stored)
    except ValueError as error:
        raise UserError(f"--config.init_from: {error}") from None
    log.info("Fitted %d layers to real ones. Their kernels are off by %.2f:", len(errors), total)
    for name, layer_error in errors.items():
        log.info("  %.2f  %s", layer_error, name)
    return stored


def _read_file(path: Path) -> Flat:
    suffix = path.suffix.lower()
    try:
        if suffix == ".safetensors":
            arrays = {tuple(name.split("/")): x for name, x in tensor_files.read(path).items()}
        elif suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                arrays = {tuple(name.split("/")): archive[name] for name in archive}
        else:
            tree = serialization.msgpack_restore(path.read_bytes())
            arrays = {key: np.asarray(x) for key, x in flatten_dict(dict(tree)).items()}
        is_finite = all(np.isfinite(array).all() for array in arrays.values())
    except UserError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        if suffix in _PICKLES:
            raise UserError(
                f"{path} may be a pickle, which is never opened. In PyTorch, save its state_dict "
                "with safetensors.torch.save_file, and give that file."
            ) from None
        raise UserError(
            f"{path} is no weights file. Give a .safetensors or an .npz with names like "
            "params/head/kernel, or what flax.serialization.to_bytes makes of the variables."
        ) from None
    if not is_finite:
        raise UserError(f"{path} holds weights that are not finite.")
    return arrays
