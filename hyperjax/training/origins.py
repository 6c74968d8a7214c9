"""What ``init_from`` may name: a work folder, a weights file, or a model of the hub."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
from flax.traverse_util import flatten_dict

from hyperjax.data import Preprocessing, user_path
from hyperjax.errors import UserError
from hyperjax.training import shipped
from hyperjax.training.arrays import checksum_of
from hyperjax.training.checkpoints import Checkpoints
from hyperjax.training.workdir import WorkFolder
from hyperjax.weights import hub, starting


class Origin(NamedTuple):
    """Trained weights, under the ``name`` that the user gave, and what is known of their data."""

    name: str
    path: Path
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    zero_first: bool = False

    def variables(self, model: nn.Module) -> dict[tuple[str, ...], Any]:
        """By place. ``model`` gives a meaning to PyTorch's names."""
        if self.path.is_dir():
            folder = WorkFolder(self.path)
            best = Checkpoints(folder.checkpoints).agreed(folder.best_checkpoint)
            assert best is not None
            return flatten_dict(best.variables())
        if shipped.run_of(self.path):
            return flatten_dict(shipped.read(self.path).checkpoint.variables())
        return starting.read_variables(self.path, self.name, model)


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
