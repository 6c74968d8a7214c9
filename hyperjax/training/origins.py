"""What ``init_from`` may name: a work folder, a weights file, or a model of the hub."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from hyperjax.data import Preprocessing
from hyperjax.data.files import user_path
from hyperjax.errors import UserError
from hyperjax.models import ResNet
from hyperjax.training import shipped
from hyperjax.training.arrays import checksum_of
from hyperjax.training.checkpoints import Checkpoints
from hyperjax.training.workdir import WorkFolder
from hyperjax.weights import hub, tensor_files, torch_import, torch_resnets
from hyperjax.weights.sites import Flat

_PICKLES = (".pt", ".pth", ".ckpt", ".pkl")


class Origin(NamedTuple):
    """Trained weights, under the ``name`` that the user gave, and what is known of their data."""

    name: str
    path: Path
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    zero_first: bool = False

    def variables(self, model: nn.Module) -> Flat:
        """By place. ``model`` gives a meaning to PyTorch's names."""
        if self.path.is_dir():
            folder = WorkFolder(self.path)
            best = Checkpoints(folder.checkpoints).agreed(folder.best_checkpoint)
            assert best is not None
            return flatten_dict(best.variables())
        if shipped.run_of(self.path):
            return flatten_dict(shipped.read(self.path).checkpoint.variables())
        arrays = _read_file(self.path)
        if all(len(place) == 1 for place in arrays) and any("." in name for (name,) in arrays):
            return self._from_torch(model, arrays)
        if any(place[0] == "params" for place in arrays):
            return arrays
        return {("params", *place): array for place, array in arrays.items()}

    def _from_torch(self, model: nn.Module, arrays: Flat) -> Flat:
        if not isinstance(model, ResNet):
            raise UserError(
                f"{self.name} has PyTorch's names, which only the ResNets take. Set "
                "--config.model.name to one, or load the layers with hj.from_torch."
            )
        state = torch_import.as_state({name: array for (name,), array in arrays.items()})
        try:
            return torch_resnets.starting_variables(model, state)
        except UserError as error:
            cause = str(error).removeprefix("from_torch: ")
            raise UserError(f"{self.name}: {cause} Give those --config.model keys.") from None


def find(name: str) -> Origin:
    """Downloads a model of the hub. No weights are read yet."""
    path = hub.download(name) if name.startswith(hub.PREFIX) else user_path(name)
    if not path.exists():
        raise UserError(f"--config.init_from: there is no work folder or weights file {path}.")
    folder = WorkFolder(path)
    if hub.is_saved(path) and not folder.has_run():
        preprocessing = Preprocessing(**hub.preprocessing(path))
        return Origin(name, path / hub.WEIGHTS, preprocessing, hub.class_names(path))
    run = shipped.run_of(path) if path.is_file() else folder.read_run()
    if run is None:
        return Origin(name, path)
    zero_first = bool(run.config["model"].get("zero_first"))
    return Origin(name, path, run.preprocessing, run.class_names, zero_first)


def checksum(name: str) -> int | None:
    """Of the weights that ``name`` gives; None where it names none on this machine."""
    if not name or name.startswith(hub.PREFIX):
        return None
    path, folder = Path(name), WorkFolder(name)
    if folder.has_run():
        has_weights = bool(Checkpoints(folder.checkpoints).steps())
        return checksum_of(folder.best_checkpoint().variables()) if has_weights else None
    if path.is_file() and shipped.run_of(path):
        return checksum_of(shipped.read(path).checkpoint.variables())
    file = path / hub.WEIGHTS if path.is_dir() else path
    return zlib.crc32(file.read_bytes()) if file.is_file() else None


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
