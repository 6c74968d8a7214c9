"""Files that are replaced whole or not at all."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hyperjax.errors import UserError


def output_file(path: Path) -> Path:
    if path.is_dir():
        raise UserError(f"--output must name a file, and {path} is a folder.")
    return path


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_files({path: json_bytes(value)})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Writes them all beside their places, and only then replaces the earlier ones."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            with naming(path):
                if path.exists() and not path.is_file():  # Such as /dev/stdout.
                    path.write_bytes(content)
                    continue
                drafts[path] = path.resolve().with_name(f".{uuid.uuid4().hex}.partial")
                append(drafts[path], content)
                if path.exists():
                    shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            with naming(path):
                draft.replace(path.resolve())
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def append(path: Path, more: bytes) -> None:
    with path.open("ab") as file:
        file.write(more)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Names ``path`` in a failure to write. The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}.") from None
