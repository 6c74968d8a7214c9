"""Paths, the image files in a folder, digests, and the wording of what goes wrong."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from hyperjax.errors import UserError

log = logging.getLogger("hyperjax")

_JUNK = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}
# Pillow recognises these, but hands them to another program or cannot decode them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# A `Path` keeps only one of a URL's slashes. One letter before the colon is a Windows drive.
_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.:-]+:)/(?P<slash>/?)")


def find_images(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files in ``paths``, with each folder replaced by the images below it, sorted.

    Hidden files and folders, and what operating systems leave behind, are ignored.

    >>> from PIL import Image
    >>> folder = getfixture("tmp_path")
    >>> for name in ("b.PNG", "a.jpg", "._a.jpg"):
    ...     Image.new("L", (8, 8)).save(folder / name)
    >>> [path.name for path in hj.data.find_images([folder])]
    ['a.jpg', 'b.PNG']
    """
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = existing(given)
        if not path.is_dir():
            found.append(path)
        elif images := only_images(path, walk(path)):
            found += [path / image for image in images]
        else:
            raise UserError(f"{path} holds no images. Give image files, or folders of them.")
    return found


def existing(given: str | os.PathLike[str], remedy: str = "Check the path.") -> Path:
    if not os.fspath(given):
        raise UserError(f"The path is empty. {remedy}")
    with reading(given, "a path", remedy):
        path = user_path(given)
        if not path.exists():
            raise UserError(f"{path} does not exist. {remedy}")
    return path


def user_path(given: str | os.PathLike[str]) -> Path:
    """Refuses a URL, and expands ``~``, which a shell leaves alone after ``--flag=``.

    A file that is really so named is taken if the other does not exist.
    """
    url = _URL.match(os.fspath(given))
    if url and (url["slash"] or not os.path.lexists(url["scheme"])):
        raise UserError(
            f"{os.fspath(given)} is a URL, and hyperjax reads and writes only local paths.\n"
            "Give a local path, or mount the bucket and give the path of the mount."
        )
    path = os.path.expanduser(given)  # noqa: PTH111 - Path's own raises if there is no such user.
    return Path(given if os.path.lexists(given) and not os.path.lexists(path) else path)


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files below ``folder``, relative to it and with slashes, in one order on any system."""
    real = folder.resolve()
    if real in above:  # A link to a folder that holds the link.
        return
    with reading(folder, "a folder", "Check its permissions."), os.scandir(folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan]
    for name, is_folder in sorted(entries, key=lambda entry: composed(entry[0])):
        if name.startswith(".") or name.lower() in _JUNK:
            continue
        if is_folder:
            yield from (f"{name}/{file}" for file in walk(folder / name, (*above, real)))
        else:
            yield name


def composed(name: str) -> str:
    """One spelling for names that look alike: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def only_images(folder: Path, files: Iterable[str], recordings: bool = False) -> list[str]:
    """Those of ``files`` that are named like images or ``recordings``, and a notice of others."""
    is_wanted, kind = (is_recording, "recordings") if recordings else (is_image, "images")
    images: list[str] = []
    others: list[str] = []
    for file in files:
        (images if is_wanted(file) else others).append(file)
    if images and others:
        log.warning("Ignored in %s, as not named like %s: %s.", folder, kind, some(others))
    return images


def is_image(file: str) -> bool:
    return file[file.rfind(".") :].lower() in _formats_by_extension()


def is_recording(file: str) -> bool:
    return file.lower().endswith((".wav", ".flac"))


@functools.cache
def image_formats() -> tuple[str, ...]:
    """Pillow's names for the formats that we open, the commonest first."""
    return tuple(dict.fromkeys(["JPEG", "PNG", *_formats_by_extension().values()]))


@functools.cache
def _formats_by_extension() -> dict[str, str]:
    from PIL import Image

    registered = Image.registered_extensions() | {".mpo": "JPEG"}
    decoded = Image.OPEN.keys() - _NOT_DECODED
    return {extension: name for extension, name in registered.items() if name in decoded}


def digest(parts: Iterable[object]) -> str:
    state = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        state.update(np.ascontiguousarray(part).data if is_array else ascii(part).encode())
    return state.hexdigest()[:24]


def file_version(file: str) -> tuple[int, ...]:
    """A file's size and the times of its last changes; nothing if it is missing."""
    try:
        status = os.stat(file)  # noqa: PTH116 - a Path for each of a million files is slow.
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few of ``names``, and a count of the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextlib.contextmanager
def reading(name: object, kind: str, remedy: str = "Copy or download it again.") -> Iterator[None]:
    """Blames the file ``name`` for a parser's failure: damage raises errors of every type."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"Cannot read {name} as {kind}: {first_line(error)}. {remedy}") from error
