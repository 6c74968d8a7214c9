"""safetensors files: arrays by name, and text by key. Reading one runs no code."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hyperjax.errors import UserError

SUFFIX = ".safetensors"
# The format has no checksums of its own. The second has one an entry, so others may add theirs.
_ARRAYS_DIGEST, _METADATA_DIGESTS = "hyperjax_arrays_sha256", "hyperjax_metadata_sha256"


def to_bytes(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> bytes:
    # The library writes an array's memory as it lies, whatever its strides.
    in_order = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    sealed = {**metadata, _ARRAYS_DIGEST: _arrays_digest(in_order)}
    digests = " ".join(sorted(_entry_digests(sealed)))
    return _library().numpy.save(in_order, sealed | {_METADATA_DIGESTS: digests})


def read(path: Path) -> dict[str, np.ndarray]:
    digest = read_metadata(path).get(_ARRAYS_DIGEST)
    with _opened(path) as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - No dict.
    if digest is not None and digest != _arrays_digest(arrays):
        raise _damaged(path)
    return arrays


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        metadata = file.metadata() or {}
    is_sealed = _ARRAYS_DIGEST in metadata or _METADATA_DIGESTS in metadata
    digests = set(metadata.get(_METADATA_DIGESTS, "").split(" "))
    if is_sealed and not digests <= _entry_digests(metadata):
        raise _damaged(path)
    return metadata


def _arrays_digest(arrays: Mapping[str, np.ndarray]) -> str:
    state = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        state.update(json.dumps([name, array.dtype.name, array.shape]).encode() + array.tobytes())
    return state.hexdigest()


def _entry_digests(metadata: Mapping[str, str]) -> set[str]:
    return {hashlib.sha256(json.dumps(entry).encode()).hexdigest() for entry in metadata.items()}


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or was edited: its checksum differs. Restore it.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    library = _library()
    try:
        with library.safe_open(path, "numpy") as file:
            yield file
    except library.SafetensorError as error:
        raise UserError(f"{path} is no safetensors file, or a damaged one. {error}") from None


def _library() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise UserError('safetensors files need an extra: pip install "hyperjax[hub]".') from None
    return safetensors
