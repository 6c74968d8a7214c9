"""A table of labels: a row for each file, with its class and perhaps its split."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyperjax.data.examples import TRAIN, Images, Naming, Source
from hyperjax.data.files import composed, user_path
from hyperjax.data.guesses.splits import besides_split, split_named
from hyperjax.data.labels import in_order, is_number
from hyperjax.data.messages import log, some
from hyperjax.data.numpy_files import is_npy
from hyperjax.data.options import Options
from hyperjax.data.sources.array_files import ArrayFiles
from hyperjax.data.sources.folders import FileImages
from hyperjax.data.sources.spreadsheet import Column, read_columns
from hyperjax.errors import UserError

_FILE_HEADINGS = ("file", "file name", "file path", "path", "image", "image name", "image path")
_CLASS_HEADINGS = ("class", "class name", "label", "category")
_SPLIT_HEADINGS = ("split", "subset", "set")
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")
_MOST_NAMED = 5


class _Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


def is_table(file: str) -> bool:
    return file.lower().endswith((".csv", ".tsv"))


def read_table(path: Path, name: str, options: Options) -> Source:
    """The source made of the files that the table lists. The order of its rows does not matter."""
    rows = _present(path, _distinct(path, _rows(path, options)), options.skip_corrupt)
    rows.sort(key=lambda row: composed(row.file))
    class_names = in_order(row.label for row in rows)
    _report_slips(path, class_names)
    index = {label: position for position, label in enumerate(class_names)}
    labelled: dict[str, tuple[Images, np.ndarray]] = {}
    for split in dict.fromkeys(row.split for row in rows):
        members = [row for row in rows if row.split == split]
        images = _images(path.parent, [row.file for row in members], options.layout)
        labelled[split] = images, np.array([index[row.label] for row in members])
    is_numbered = all(map(is_number, filter(None, class_names)))
    return Source.of(name, class_names, Naming.NUMBERED if is_numbered else Naming.FOUND, labelled)


def _images(folder: Path, files: list[str], layout: str) -> Images:
    if all(map(is_npy, files)):
        return ArrayFiles(folder, files, layout)
    return FileImages(folder, files)


def _rows(path: Path, options: Options) -> list[_Row]:
    columns = [
        Column("file_column", options.file_column, _FILE_HEADINGS),
        Column("class_column", options.class_column, _CLASS_HEADINGS),
        Column("split_column", options.split_column or "", _SPLIT_HEADINGS, is_optional=True),
    ]
    rows = []
    for line, (file, label, split) in read_columns(path, columns).items():
        if not file:
            raise UserError(f"{path}, line {line}, names no file. Fill it in, or remove the row.")
        if not label and "" not in options.exclude_classes:
            raise UserError(
                f"{path}, line {line}, gives {file} no class.\n"
                "To leave such rows out: --config.data.exclude_classes=\"('',)\"."
            )
        file = options.file_pattern.replace("{}", file.replace("\\", "/"))
        file = os.path.normpath(user_path(file) if file.startswith("~/") else file)
        rows.append(_Row(line, file, composed(label or ""), _split(path, line, split)))
    # A column of numbers that has a gap is saved by pandas as 1.0, 2.0 and so on.
    if all(_WHOLE_NUMBER.fullmatch(row.label) for row in rows if row.label):
        return [row._replace(label=row.label.partition(".")[0]) for row in rows]
    return rows


def _split(path: Path, line: int, cell: str | None) -> str:
    if cell is None:
        return TRAIN
    split = split_named(cell)
    if split is None or besides_split(cell):
        raise UserError(
            f"{path}, line {line}, has the split {cell!r}. Write train, validation or test, or "
            "rename the column if it holds something else."
        )
    return split


def _distinct(path: Path, rows: list[_Row]) -> list[_Row]:
    """A row for each file. Rows that repeat a file must agree about it."""
    first: dict[str, _Row] = {}
    repeats: list[str] = []
    conflicts: list[str] = []
    folder = path.parent.resolve()
    for row in rows:
        earlier = first.setdefault(composed(str(folder / row.file)), row)
        if earlier is not row:
            agrees = (earlier.label, earlier.split) == (row.label, row.split)
            place = f"{row.file} (lines {earlier.line} and {row.line})"
            (repeats if agrees else conflicts).append(place)
    if conflicts:
        raise UserError(
            f"{path} gives a file two classes or two splits: {some(conflicts, _MOST_NAMED)}. "
            "Keep one row for each."
        )
    if repeats:
        log.warning("Counted once, though %s repeats them: %s.", path, some(repeats, _MOST_NAMED))
    return list(first.values())


def _present(path: Path, rows: list[_Row], skip: bool) -> list[_Row]:
    def is_there(file: str) -> bool:
        return os.path.isfile(path.parent / file)  # noqa: PTH113 - Path's raises for a long name.

    present, missing = [], []
    for row in rows:
        # macOS stores an accent apart from its letter, and a spreadsheet does not.
        spellings = row.file, composed(row.file), unicodedata.normalize("NFD", row.file)
        if file := next(filter(is_there, spellings), ""):
            present.append(row._replace(file=file))
        else:
            missing.append(f"{row.file} (line {row.line})")
    fault = (
        f"{len(missing):,} of the {len(rows):,} files in {path} cannot be found from its folder: "
        f"{some(missing, _MOST_NAMED)}."
    )
    if not present:
        raise UserError(
            f"{fault}\nIf the names lack a folder or a suffix, add them as in "
            "--config.data.file_pattern=images/{}.jpg."
        )
    if missing and not skip:
        raise UserError(f"{fault}\nTo skip such rows: --config.data.skip_corrupt")
    if missing:
        log.warning("%s They are skipped.", fault)
    return present


def _report_slips(path: Path, class_names: tuple[str, ...]) -> None:
    """Every text is a class, so a slip in typing makes one more."""
    words = [name for name in class_names if name and not is_number(name)]
    if 0 < len(words) <= len(class_names) / 2 and any(map(is_number, class_names)):
        log.warning("%s has classes that are numbers, but also %s.", path, some(map(repr, words)))
    first: dict[str, str] = {}
    for name in class_names:
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
        other = first.setdefault(visible.casefold().replace(" ", ""), name)
        if other != name:
            log.warning("%s has both %r and %r, which are read as two classes.", path, other, name)
