"""Tells from a source's name or contents which reader it needs."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from hyperjax.data.examples import CLASSIFICATION, RECONSTRUCTION, Source
from hyperjax.data.files import existing, is_image, is_recording, log, only_images, some, walk
from hyperjax.data.options import DEFAULTS, Options, is_series
from hyperjax.data.sources import arrays, folders, idx, mat, table, tfds
from hyperjax.errors import UserError

SourceLike = str | os.PathLike[str] | Mapping[str, ArrayLike]
_SAMPLE = Path(__file__).parent.parent / "fashion_mnist_sample.npz"
_KINDS = (
    "A source is sample, tfds:NAME, a folder of class folders, a .csv table of labels, "
    "or .npz, IDX or .mat files."
)


def read_source(source: SourceLike, options: Options, kind: str = CLASSIFICATION) -> Source:
    """Targets of that ``kind``, or classes where the format holds nothing else."""
    options.require_suited(kind)
    if isinstance(source, Mapping):
        return arrays.from_mapping(source, "the arrays", options, kind)
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"The source is a {type(source).__name__}. Give a name, a path, or arrays in a "
            'mapping such as {"x": images, "y": labels}.'
        )
    if source == "sample":
        return arrays.from_mapping(
            arrays.Archive(_SAMPLE, "sample"), "sample", DEFAULTS, CLASSIFICATION
        )
    if isinstance(source, str) and source.startswith(tfds.PREFIX):
        return tfds.read_tfds(source, options)
    path = existing(source, _KINDS)
    return (_read_folder if path.is_dir() else _read_file)(path, os.fspath(source), options, kind)


def _read_file(path: Path, name: str, options: Options, kind: str) -> Source:
    if path.suffix.lower() == ".npz":
        return arrays.from_mapping(arrays.Archive(path, name), name, options, kind)
    if table.is_table(path.name):
        return table.read_table(path, name, options, kind)
    if mat.is_mat(path.name):
        return mat.read_mat(path.parent, [path.name], name, options)
    if idx.is_idx(path.name):
        return idx.read_idx_pair(path, name, options)
    raise UserError(f"{path} is not a data set. If it is an archive, unpack it.\n{_KINDS}")


def _read_folder(path: Path, name: str, options: Options, kind: str) -> Source:
    files = list(walk(path))
    if found := list(filter(idx.is_idx, files)):
        return idx.read_idx(path, found, name, options)
    has_class_folders = any("/" in file and is_image(file) for file in files)
    if not has_class_folders and (found := list(filter(mat.is_mat, files))):
        return mat.read_mat(path, found, name, options)
    # A table inside a folder is never read unasked: the folder may have classes of its own.
    advice = ""
    if tables := sorted(filter(table.is_table, files), key=lambda file: file.count("/")):
        advice = (
            f"To take the classes from {some(tables)}, give the table itself as the source, as in "
            f"--config.data.source={path / tables[0]}."
        )
    # Recordings count where there are no images to take, or where the layout asks for series.
    has_images = has_class_folders and not is_series(options.layout)
    recordings = any(map(is_recording, files)) and not has_images
    others = [file for file in files if not table.is_table(file)]
    if not (found := only_images(path, others, recordings)):
        content = f"holds no images, only {some(files)}" if files else "is empty"
        raise UserError(f"The folder {path} {content}.\n{advice or _KINDS}")
    try:
        source = folders.read_folders(path, found, name, options, kind != RECONSTRUCTION)
    except UserError as error:
        raise UserError(f"{error} {advice}".strip()) from None
    if advice and source.class_names:
        log.warning("The classes of %s are its folders. %s", name, advice)
    return dataclasses.replace(source, advice=advice)
