"""Files that are replaced whole or not at all, and folders under any name."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_PLAIN_PATH = re.compile(r"(/[\w+=,-]+(\.[a-zA-Z0-9][\w+=,-]*)*)+", re.ASCII)


@contextlib.contextmanager
def plain_name(folder: Path) -> Iterator[Path]:
    """``folder`` under a name that no library takes for a pattern or a URL: a link, if need be."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    home = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(dir=home if _PLAIN_PATH.fullmatch(home) else "/tmp") as links:
        link = Path(links, "folder")
        link.symlink_to(folder.absolute(), target_is_directory=True)
        yield link


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_files({path: json_bytes(value)})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Writes them all beside their places, and only then replaces the earlier ones."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            with _naming(path):
                if path.exists() and not path.is_file():  # Such as /dev/stdout.
                    path.write_bytes(content)
                    continue
                drafts[path] = path.resolve().with_name(f".{uuid.uuid4().hex}.partial")
                _write_through(drafts[path], content)
                if path.exists():
                    shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            with _naming(path):
                draft.replace(path.resolve())
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def write_log(path: Path, content: bytes) -> None:
    """Appends where that gives ``content``, so that a reader with the file open sees the rest."""
    with _naming(path):
        earlier = path.read_bytes() if path.exists() else b""
    if content.startswith(earlier):
        append(path, content[len(earlier) :])
    else:
        write_files({path: content})


def append(path: Path, more: bytes) -> None:
    with _naming(path):
        _write_through(path, more)


def _write_through(path: Path, more: bytes) -> None:
    with path.open("ab") as file:
        file.write(more)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}.") from None
