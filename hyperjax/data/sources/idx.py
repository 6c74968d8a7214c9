"""IDX files, the format of MNIST, gzipped or not."""

import gzip
import re
import struct
from pathlib import Path

import numpy as np

from hyperjax.data.arrays import check_declared_size
from hyperjax.data.examples import TRAIN, Source, split_named
from hyperjax.data.files import reading
from hyperjax.data.options import Options
from hyperjax.data.sources.arrays import Pair, from_pairs, require_emnist_layout
from hyperjax.errors import UserError

_IDX_NAME = re.compile(
    r"(?s)(?P<prefix>.*)(?P<role>images|labels)[-._](idx\d[-._]\w+|ubyte)(\.gz)?", re.I
)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(file: str) -> bool:
    return _IDX_NAME.fullmatch(file) is not None


def read_idx(folder: Path, files: list[str], name: str, options: Options) -> Source:
    """The source made of those IDX ``files`` that lie nearest to ``folder``."""
    depth = min(file.count("/") for file in files)
    pairs: dict[str, Pair] = {}
    for prefix, roles in _by_prefix([file for file in files if file.count("/") == depth]).items():
        for role in {"images", "labels"} - roles.keys():
            raise UserError(f"{folder / roles.popitem()[1]} has no IDX file of {role} beside it.")
        images, labels = roles["images"], roles["labels"]
        split = split_named(prefix.rpartition("/")[2]) or split_named(prefix) or TRAIN
        if split in pairs:
            raise UserError(
                f"It is ambiguous whether {pairs[split].images_name} or {images} is the {split} "
                f"split of {name}. Keep each data set in a folder of its own."
            )
        pairs[split] = Pair(
            _read_idx_file(folder / images), _read_idx_file(folder / labels), images, labels
        )
    if any("emnist" in pair.images_name.lower() for pair in pairs.values()):
        require_emnist_layout(name, options)
    return from_pairs(name, pairs, options)


def read_idx_pair(path: Path, name: str, options: Options) -> Source:
    """The source made of one IDX file and its partner."""
    groups = _by_prefix(sorted(file.name for file in path.parent.iterdir()))
    (prefix,) = _by_prefix([path.name])
    return read_idx(path.parent, list(groups[prefix].values()), name, options)


def _by_prefix(files: list[str]) -> dict[str, dict[str, str]]:
    """Images and labels that belong together. Of a file and its gzipped twin, the first counts."""
    groups: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_IDX_NAME.fullmatch, files)):
        groups.setdefault(match["prefix"], {}).setdefault(match["role"].lower(), match.string)
    return groups


def _read_idx_file(path: Path) -> np.ndarray:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path, "an IDX file"), open_file(path, "rb") as file:
        zeros, kind, rank = struct.unpack(">HBB", file.read(4))
        if zeros or kind not in _IDX_TYPES:
            raise UserError(f"{path} is not an IDX file. If it is gzipped, end its name in .gz.")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        size = check_declared_size(path, shape, _IDX_TYPES[kind])
        content = bytearray()
        # In pieces, so that memory goes only to bytes that are really there.
        while len(content) <= size and (piece := file.read(2**24)):
            content += piece
    if len(content) != size:
        fault = "is cut off: it is too short" if len(content) < size else "is too long"
        raise UserError(f"{path} {fault} for its shape {shape}. Copy or download it again.")
    return np.frombuffer(content, _IDX_TYPES[kind]).reshape(shape)
