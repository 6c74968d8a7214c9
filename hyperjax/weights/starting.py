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
from hyperjax.weights import sites, tensor_files, torch_import, torch_resnets, whole_models
from hyperjax.weights.single_layers import relative_error
from hyperjax.weights.sites import Flat, Place

log = logging.getLogger("hyperjax")
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl")


def read_variables(path: Path, name: str, model: nn.Module) -> Flat:
    """The arrays of a weights file. ``model`` gives a meaning to PyTorch's names."""
    arrays = _read_file(path)
    if all(len(place) == 1 for place in arrays) and any("." in key for (key,) in arrays):
        return _from_torch(name, model, arrays)
    if any(place[0] == "params" for place in arrays):
        return arrays
    return {("params", *place): array for place, array in arrays.items()}


def _from_torch(name: str, model: nn.Module, arrays: Flat) -> Flat:
    if not isinstance(model, ResNet):
        raise UserError(
            f"{name} has PyTorch's names, which only the ResNets take. Set "
            "--config.model.name to one, or load the layers with hj.from_torch."
        )
    state = torch_import.as_state({key: array for (key,), array in arrays.items()})
    try:
        return torch_resnets.starting_variables(model, state)
    except UserError as error:
        cause = str(error).removeprefix("from_torch: ")
        raise UserError(f"{name}: {cause} Give those --config.model keys.") from None


def fit_real_layers(
    model: nn.Module, shape: tuple[int, ...], stored: Flat, unwanted: Collection[Place]
) -> Flat:
    """``stored``, with each real layer fitted where the model has a hypercomplex one."""
    survey = sites.of_classifier(model, shape)
    real = {
        place: site
        for place, site in survey.sites.items()
        if place[1:] not in unwanted and site.is_real_in(stored, place)
    }
    if not real:
        return stored
    try:
        stored, fits = whole_models.fit(survey._replace(sites=real), stored)
    except ValueError as error:
        raise UserError(f"--config.init_from: {error}") from None
    total = relative_error(*(fit for stack in fits.values() for fit in stack))
    log.info("Fitted %d layers to real ones. Their kernels are off by %.2f:", len(fits), total)
    for place, stack in fits.items():
        log.info("  %.2f  %s", relative_error(*stack), sites.name_of(place))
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
            arrays = {place: np.asarray(x) for place, x in flatten_dict(dict(tree)).items()}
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
