"""The MATLAB files of SVHN and affNIST."""

import dataclasses
from pathlib import Path

import numpy as np

from hyperjax.data.arrays import as_batch, check_declared_size
from hyperjax.data.examples import TRAIN, Source, split_named
from hyperjax.data.files import log, reading, some
from hyperjax.data.labels import as_labels
from hyperjax.data.options import Options
from hyperjax.data.sources.arrays import (
    Pair,
    from_pairs,
    require_equal_counts,
)
from hyperjax.errors import UserError

_HDF5_VERSION = 2
_AFFNIST, _AFFNIST_IMAGES, _AFFNIST_LABELS, _AFFNIST_SIDE = "affNISTdata", 2, 5, 40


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
    require_equal_counts(path, Pair(images, labels, "the array of images", "that of labels"))
    if not np.isin(labels, range(10)).all():
        raise UserError(f"{path} has labels that are not digits. Save it as an .npz file instead.")
    return images, labels
