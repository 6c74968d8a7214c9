"""A trained model in one safetensors file. docs/work-folder.md describes the format."""

import base64
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.errors import UserError
from hyperjax.training import export_paths
from hyperjax.training.arrays import checksum_of
from hyperjax.training.checkpoints import Checkpoint
from hyperjax.training.lineage import Lineage
from hyperjax.training.workdir import Run, reading
from hyperjax.weights import tensor_files

_KEY, _LINEAGE_KEY = "hyperjax", "hyperjax_seen"
_LONGEST_LINEAGE = 80_000_000  # A safetensors header ends at 100 MB. This is 7 million images.


class Shipped(NamedTuple):
    """Its ``checkpoint`` has only the variables to score with, and the whole run's history."""

    run: Run
    checkpoint: Checkpoint
    result: dict[str, Any] | None

    def to_bytes(self, metadata: Mapping[str, str], path: Path) -> bytes:
        """For a file at ``path``."""
        variables = self.checkpoint.variables()
        config, result = export_paths.relative(self.run.config, self.result, path.resolve().parent)
        stored = dataclasses.replace(self.run, config=config).as_stored() | {
            "step": self.checkpoint.step,
            "history": self.checkpoint.history,
            "probe": self.checkpoint.probe,
            "result": result,
            "checksum": checksum_of(variables),
        }
        arrays = flatten_dict(variables)
        named = {"/".join(map(_escaped, place)): array for place, array in arrays.items()}
        return tensor_files.to_bytes(named, {**metadata, _KEY: json.dumps(stored)})


def is_named_so(path: Path) -> bool:
    return path.suffix.lower() == tensor_files.SUFFIX and not path.is_dir()


def as_metadata(lineage: Lineage) -> dict[str, str]:
    text = base64.b64encode(lineage.to_bytes()).decode()
    return {_LINEAGE_KEY: text} if len(text) <= _LONGEST_LINEAGE else {}


def lineage_of(path: Path) -> Lineage | None:
    """None for a file that has none. Expanded weights have one too."""
    text = tensor_files.read_metadata(path).get(_LINEAGE_KEY) if is_named_so(path) else None
    return None if text is None else Lineage.from_bytes(base64.b64decode(text))


def run_of(path: Path) -> Run | None:
    """The run that ``path`` describes, or None for any other file. No array is read."""
    stored = _description(path) if is_named_so(path) else None
    with reading(path):
        return None if stored is None else _run(stored, path)


def read(path: Path) -> Shipped:
    stored = _description(path)
    if stored is None:
        raise UserError(
            f"{path} holds weights, but does not describe their model. Only what export writes "
            "without --real does.\nTo start a run from them, give --config.init_from."
        )
    with reading(path):
        run, arrays = _run(stored, path), tensor_files.read(path)
        variables = unflatten_dict({_place(name): array for name, array in arrays.items()})
        if checksum_of(variables) != stored["checksum"]:
            raise UserError(f"{path} is damaged: its checksum differs. Restore it.")
        state, history = {"variables": variables}, stored["history"]
        checkpoint = Checkpoint(int(stored["step"]), state, history, stored.get("probe"))
        return Shipped(run, checkpoint, stored["result"])


def _run(stored: dict[str, Any], path: Path) -> Run:
    run = Run.from_stored(stored, path)
    return dataclasses.replace(run, config=export_paths.absolute(run.config, path.resolve().parent))


def _description(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    metadata = tensor_files.read_metadata(path)
    if _KEY not in metadata:
        return None
    with reading(path):
        stored = json.loads(metadata[_KEY])
        # Format 2 has no checksum of these, but it has each twice.
        for key in metadata.keys() & {"class_names", "preprocessing"}:
            if json.loads(metadata[key]) != stored[key]:
                raise UserError(f"{path} is damaged: its two copies of {key} differ. Restore it.")
        return stored


def _escaped(name: str) -> str:
    """A user's module may have a slash in its name."""
    return name.replace("%", "%25").replace("/", "%2F")


def _place(name: str) -> tuple[str, ...]:
    return tuple(part.replace("%2F", "/").replace("%25", "%") for part in name.split("/"))
