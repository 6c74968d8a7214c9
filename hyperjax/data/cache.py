"""Results of slow passes over the data, kept on disk up to a limit."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hyperjax.caches import cache_folder
from hyperjax.data.examples import digest
from hyperjax.data.messages import first_line, log
from hyperjax.errors import UserError

# Raise this when a change to decoding or resizing makes stored results wrong.
_FORMAT = 2
_LIMIT_VARIABLE, _DEFAULT_LIMIT = "HYPERJAX_CACHE_GIB", "4"
_MOST_ENTRIES = 1000
_OUR_FILE = re.compile(r"(tfds-|partial-)?[0-9a-f]{24,32}\.npz")
_CHECKSUM = "checksum"


def file_version(file: str) -> tuple[int, ...]:
    """A file's size and the times of its last changes; nothing if it is missing."""
    try:
        status = os.stat(file)  # noqa: PTH116 - a Path for each of a million files is slow.
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(
    subject: Iterable[object], version: Iterable[object], compute: Callable[[], np.ndarray]
) -> np.ndarray:
    """``compute()``, stored as the only ``version`` of its ``subject``: old ones are replaced."""
    import PIL

    path = cache_folder() / f"{digest(subject)}.npz"
    key = digest([_FORMAT, PIL.__version__, *version])
    stored = load(path)
    if key in stored:
        return stored[key]
    result = compute()
    if result.nbytes <= _limit():
        store(path, {key: result})
    return result


def load(path: Path) -> dict[str, np.ndarray]:
    """What `store` put at ``path``; nothing if that is missing or damaged."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        # Zip's own check is skipped when a damaged header has an array end early.
        if arrays.pop(_CHECKSUM).item() != _checksum(arrays):
            return {}
    except Exception:  # Damage raises errors of every type.
        return {}
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as recently used.
    return arrays


def store(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes ``path`` whole or not at all, in place of the entries that were used longest ago."""
    partial = path.with_name(f"partial-{uuid.uuid4().hex}.npz")
    entries: dict[str, Any] = {**arrays, _CHECKSUM: _checksum(arrays)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path, sum(array.nbytes for array in arrays.values()))
        np.savez(partial, **entries)
        partial.replace(path)
    except OSError as error:
        log.warning("Cannot cache in %s: %s. Set XDG_CACHE_HOME.", path.parent, first_line(error))
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    return digest(part for k, a in sorted(arrays.items()) for part in (k, a.dtype.str, a.shape, a))


def _make_room(path: Path, size: int) -> None:
    others = []
    for file in path.parent.iterdir():
        if file != path and _OUR_FILE.fullmatch(file.name):
            with contextlib.suppress(FileNotFoundError):  # Another process is making room too.
                status = file.stat()
                others.append((status.st_mtime_ns, status.st_size, file))
    room = _limit() - size
    for count, (_, taken, file) in enumerate(sorted(others, reverse=True), start=1):
        room -= taken
        if room < 0 or count >= _MOST_ENTRIES:
            file.unlink(missing_ok=True)


def _limit() -> float:
    given = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise UserError(f"{_LIMIT_VARIABLE} must be a number of GiB, such as 0.5; got {given!r}.")
    return float(given) * 2**30
