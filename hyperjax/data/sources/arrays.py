"""Sources that hold a whole split in one array: mappings, and .npz, IDX and .mat files."""

import dataclasses
import gzip
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hyperjax.data.arrays import (
    as_batch,
    channels_last,
    check_declared_size,
    layout_of,
    read_array,
    report_rounding,
)
from hyperjax.data.examples import TRAIN, Source, split_named
from hyperjax.data.files import log, reading, some
from hyperjax.data.images import ArrayImages
from hyperjax.data.labels import as_labels, labelled_source, one_hot_columns
from hyperjax.data.options import Options
from hyperjax.errors import UserError

_CLASS_NAMES = "class_names"
_ROLES = {
    **dict.fromkeys(["x", "image", "images", "data"], "images"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "labels"),
}
_IDX_NAME = re.compile(
    r"(?s)(?P<prefix>.*)(?P<role>images|labels)[-._](idx\d[-._]\w+|ubyte)(\.gz)?", re.I
)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_HDF5_VERSION = 2
_AFFNIST, _AFFNIST_IMAGES, _AFFNIST_LABELS, _AFFNIST_SIDE = "affNISTdata", 2, 5, 40


class Pair(NamedTuple):
    """One split's arrays as they were stored, and what the user calls them."""

    images: ArrayLike
    labels: ArrayLike
    images_name: str
    labels_name: str


def from_pairs(
    name: str, pairs: Mapping[str, Pair], options: Options, listed: ArrayLike | None = None
) -> Source:
    """A source from each split's arrays, in any usual layout and with any usual labels."""
    splits = {}
    for split, pair in pairs.items():
        title = f"{pair.images_name} in {name}"
        batch = as_batch(pair.images, title, options.layout)
        layout = options.layout or _layout(batch.shape, title, options)
        labels = as_labels(pair.labels, f"{pair.labels_name} in {name}")
        _require_equal_counts(name, Pair(batch, labels, pair.images_name, pair.labels_name))
        batch = channels_last(batch, layout, title)
        if options.dtype == "float32":
            report_rounding(batch, title)
        splits[split] = ArrayImages(batch, pair.images_name, title), labels
    source = labelled_source(name, splits, options, listed)
    columns = {p.labels_name: n for p in pairs.values() if (n := one_hot_columns(p.labels))}
    if columns and listed is not None:
        columns[_CLASS_NAMES] = len(source.class_names)
    if len(set(columns.values())) > 1 and not options.allow_ambiguous:
        found = ", ".join(f"{key} has {count}" for key, count in columns.items())
        raise UserError(
            f"The one-hot labels of {name} differ in their number of classes: {found}.\n"
            "Give every split a column for each class, or give numbers or names."
        )
    if listed is not None:  # That says what the columns stand for.
        return source
    return dataclasses.replace(source, one_hot_columns=max(columns.values(), default=0))


def _layout(shape: tuple[int, ...], name: str, options: Options) -> str:
    may_be_series = len(shape) == 3 and options.dtype == "float32" and shape[1] != shape[2]
    if may_be_series and not options.allow_ambiguous:
        raise UserError(
            f"It is ambiguous whether {name}, of shape {shape}, holds grey images or series.\n"
            "Set --config.data.layout=NHW for images, or NTC or NCT for series."
        )
    return layout_of(shape, name, options.allow_ambiguous)


def require_emnist_layout(name: str, options: Options) -> None:
    if not options.layout and not options.allow_ambiguous:
        raise UserError(
            f"EMNIST stores its images transposed, so it is ambiguous which way up {name} is.\n"
            "Set --config.data.layout=NWH to turn them upright, or NHW to keep them."
        )


def _require_equal_counts(name: object, pair: Pair) -> None:
    images, labels = np.shape(pair.images)[0], np.shape(pair.labels)[0]
    if images != labels:
        raise UserError(
            f"In {name}, {pair.images_name} has {images} images but {pair.labels_name} has "
            f"{labels} labels. Give one label for each image."
        )


def from_mapping(arrays: Mapping[str, ArrayLike], name: str, options: Options) -> Source:
    pairs = {
        split: Pair(arrays[images], arrays[labels], images, labels)
        for split, (images, labels) in _paired_keys(arrays, name).items()
    }
    return from_pairs(name, pairs, options, arrays.get(_CLASS_NAMES))


class Archive(Mapping[str, np.ndarray]):
    """The arrays of an ``.npz`` file. Each is checked and read only when it is asked for."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
            self._members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}

    def __getitem__(self, key: str) -> np.ndarray:
        path, member = self._path, self._members[key]
        with (
            reading(path, "an .npz file"),
            zipfile.ZipFile(path) as zipped,
            zipped.open(member) as file,
        ):
            return read_array(file, member.file_size, f"{key} in {self._name}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def read_examples(path: Path) -> dict[str, np.ndarray]:
    """The arrays of examples in an ``.npz`` file, which need no labels."""
    archive = Archive(path, str(path))
    if found := {key: archive[key] for key in archive if _role(key) == "images"}:
        return found
    raise UserError(f"{path} holds {some(archive, 8) or 'nothing'}. Save the examples as x.")


def _role(key: str) -> str | None:
    words = [word for word in re.split(r"[\W_]+", str(key).lower()) if not split_named(word)]
    return _ROLES.get(words[0]) if len(words) == 1 else None


def _paired_keys(keys: Iterable[str], name: str) -> dict[str, tuple[str, str]]:
    """For each split, the key of its images and that of its labels."""
    found: dict[str | None, dict[str, str]] = {}
    for key in keys:
        if role := _role(key):
            other = found.setdefault(split_named(key), {}).setdefault(role, key)
            if other != key:
                raise UserError(
                    f"It is ambiguous whether {other} or {key} holds the {role} of {name}."
                )
    if None in found and TRAIN in found:
        raise UserError(
            f"It is ambiguous whether to train on {some(found[None].values())} or on "
            f"{some(found[TRAIN].values())} in {name}. Keep one pair."
        )
    if not found or any(len(roles) < 2 for roles in found.values()):
        raise UserError(
            f"Expected pairs of images and labels in {name}; found {some(keys, 8) or 'nothing'}. "
            "Use the keys x_train, y_train, x_test and y_test, or x and y."
        )
    return {split or TRAIN: (roles["images"], roles["labels"]) for split, roles in found.items()}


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


def is_mat(file: str) -> bool:
    return file.lower().endswith(".mat")


def read_mat(folder: Path, files: list[str], name: str, options: Options) -> Source:
    """The source made of ``files``. Those in one folder of batches are joined."""
    pairs = {}
    for split, (origin, members) in _by_split(files, name).items():
        images, labels = zip(*(_read_mat_file(folder / file) for file in members), strict=True)
        if len({batch.shape[1:] for batch in images}) > 1:
            raise UserError(f"The .mat files of {name} hold images of different sizes. Part them.")
        origin = origin if len(members) > 1 else members[0]
        pairs[split] = Pair(np.concatenate(images), np.concatenate(labels), origin, origin)
    fixed = dataclasses.replace(options, first_label=0, layout="NHWC")
    return from_pairs(name, pairs, fixed, list(range(10)))


def _by_split(files: list[str], name: str) -> dict[str, tuple[str, list[str]]]:
    """For each split, the file or folder that is named after it, and the files in that."""
    groups: dict[str, tuple[str, list[str]]] = {}
    ignored = []
    for file in files:
        for place in (Path(file), *Path(file).parents):
            if split := split_named(place.name):
                origin, members = groups.setdefault(split, (str(place), []))
                if origin != str(place):
                    raise UserError(
                        f"It is ambiguous whether {origin} or {place} is the {split} split of "
                        f"{name}. Give one of them as the source, or move the other."
                    )
                members.append(file)
                break
        else:
            ignored.append(file)
    if groups and ignored:
        log.info("Ignored in %s, as in no split: %s.", name, some(ignored))
    return groups or {TRAIN: (name, files)}


def _read_mat_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    from scipy import io

    with reading(path, "a .mat file of SVHN or affNIST"):
        if io.matlab.matfile_version(str(path))[0] == _HDF5_VERSION:
            raise UserError(
                f"{path} is a MATLAB v7.3 file, which is not read. Save it again in MATLAB with "
                "save(..., '-v7'), or as an .npz file."
            )
        shapes = {key: shape for key, shape, _ in io.whosmat(str(path))}
        for key, shape in shapes.items():
            check_declared_size(f"{key} in {path}", shape, np.uint8)
        arrays = io.loadmat(str(path))
        if _AFFNIST in shapes:
            fields = arrays[_AFFNIST][0][0]
            columns, labels = fields[_AFFNIST_IMAGES], fields[_AFFNIST_LABELS]
            images = columns.T.reshape(columns.shape[1], _AFFNIST_SIDE, _AFFNIST_SIDE, 1)
        elif {"X", "y"} <= shapes.keys() and len(shapes["X"]) == 4:
            images = np.moveaxis(arrays["X"], 3, 0)
            labels = np.where(arrays["y"] == 10, 0, arrays["y"])  # SVHN calls the digit zero 10.
        else:
            raise UserError(
                f"{path} holds {some(shapes) or 'nothing'}, not SVHN's X and y or affNIST's "
                f"{_AFFNIST}. Save other arrays as an .npz file."
            )
    images, labels = as_batch(images, str(path)), as_labels(labels, str(path))
    _require_equal_counts(path, Pair(images, labels, "the array of images", "that of labels"))
    if not np.isin(labels, range(10)).all():
        raise UserError(f"{path} has labels that are not digits. Save it as an .npz file instead.")
    return images, labels
