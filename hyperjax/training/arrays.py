"""A tree of arrays on disk, through Orbax, and what counts as damage to it."""

import json
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax.training.files import plain_name, write_json

# How a missing, short or garbled file shows. TensorStore raises a ValueError with a status.
_DAMAGE_TYPES = (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError)
_DAMAGE_STATUSES = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE")
_EMPTY = "empty.json"


class DamageError(Exception):
    """What is stored is not what was written."""


def is_damage(error: Exception) -> bool:
    """Whether the files are at fault, and not permissions, memory, the network or a library."""
    if isinstance(error, (DamageError, *_DAMAGE_TYPES)):
        return True
    return isinstance(error, ValueError) and str(error).startswith(_DAMAGE_STATUSES)


def save(path: Path, arrays: dict[str, Any]) -> int:
    """Writes a new folder, and returns the checksum that `restore` needs."""
    flat = flatten_dict(arrays)
    # Orbax refuses an array of size zero.
    empty = [(place, x.shape, x.dtype.name) for place, x in flat.items() if not x.size]
    filled = unflatten_dict({place: x for place, x in flat.items() if x.size})
    with plain_name(path.parent) as parent:
        _checkpointer().save(parent / path.name, filled)
    if empty:
        write_json(path / _EMPTY, empty)
    return checksum_of(arrays)


def restore(path: Path, checksum: int) -> dict[str, Any]:
    with plain_name(path.parent) as parent:
        _require_readable(parent / path.name)
        arrays = _checkpointer().restore(parent / path.name)
    if (path / _EMPTY).exists():
        listed = json.loads((path / _EMPTY).read_bytes())
        empty = {tuple(place): np.zeros(shape, dtype) for place, shape, dtype in listed}
        arrays = unflatten_dict(flatten_dict(arrays) | empty)
    if checksum_of(arrays) != checksum:
        raise DamageError("its checksum differs")
    return arrays


def _require_readable(path: Path) -> None:
    """When one of Orbax's parallel reads fails, each of the others prints a traceback."""
    files = {"driver": "file", "path": f"{path}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()
    keys = store.list().result()
    if not keys:
        raise DamageError("its arrays are missing")
    for key in keys:
        store.read(key).result()


def _checkpointer() -> ocp.Checkpointer:
    """One for this process alone, which holds the whole state.

    Orbax's v1 `save` always waits for every process, and would deadlock with the training step.
    """
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, use_ocdbt=True, use_compression=False
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def checksum_of(arrays: dict[str, Any]) -> int:
    checksum = 0
    for _, array in sorted(flatten_dict(arrays).items()):
        checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
    return checksum
