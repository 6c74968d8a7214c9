"""A table of labels, as spreadsheets save it: a row for each file, its class and its split."""

import csv
import dataclasses
import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyperjax.data.examples import TRAIN, Naming, Source, split_named
from hyperjax.data.files import composed, log, reading, some, user_path
from hyperjax.data.images import FileImages
from hyperjax.data.labels import is_number, labelled_source
from hyperjax.data.options import Options
from hyperjax.errors import UserError

_HEADINGS = {
    "file_column": ("file", "file name", "file path", "path", "image", "image name", "image path"),
    "class_column": ("class", "class name", "label", "category"),
    "split_column": ("split", "subset", "set"),
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_MOST_NAMED = 5
_MOST_SPLITS = 10
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")
_SAVETXT = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")  # As NumPy writes any number.
_YES = re.compile(r"1(\.0+)?(e\+00)?|true|yes", re.I)
_FLAG = re.compile(r"|[01](\.0+)?(e\+00)?|true|yes|false|no", re.I)
_reader = functools.partial(csv.reader, skipinitialspace=True)


class _Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


class _Column(NamedTuple):
    heading: str
    cells: Sequence[str]

    def is_flag(self) -> bool:
        return any(self.cells) and all(map(_FLAG.fullmatch, set(self.cells)))


def is_table(file: str) -> bool:
    return file.lower().endswith((".csv", ".tsv"))


def read_table(path: Path, name: str, options: Options) -> Source:
    """The source made of the files that the table lists. The order of its rows does not matter."""
    rows = _present(path, _distinct(path, _rows(path, options)), options.skip_corrupt)
    rows.sort(key=lambda row: composed(row.file))
    splits = {}
    for split in dict.fromkeys(row.split for row in rows):
        _, files, labels, _ = zip(*(row for row in rows if row.split == split), strict=True)
        splits[split] = FileImages(path.parent, files, options.layout), np.array(labels)
    source = labelled_source(name, splits, options)
    is_numbered = all(map(is_number, filter(None, source.class_names)))
    return dataclasses.replace(source, naming=Naming.NUMBERED) if is_numbered else source


def _rows(path: Path, options: Options) -> list[_Row]:
    lines, columns = _read_columns(path, options)
    files = _column(path, columns, "file_column", options.file_column)
    assert files
    classes = _column(path, columns, "class_column", options.class_column)
    others = [column for column in columns if column is not files and column is not classes]
    splits = _split_column(path, columns, others, options, has_classes=classes is not None)
    others = [column for column in others if column is not splits]
    labels = classes.cells if classes else _one_hot_labels(path, lines, others, options)
    if not labels:
        raise _no_such_column(path, columns, "class_column", options.class_column)
    if not options.exact_labels and all(map(_SAVETXT.fullmatch, labels)):
        labels = [str(float(label)) for label in labels]
    # A column of numbers that has a gap is saved by pandas as 1.0, 2.0 and so on.
    if all(map(_WHOLE_NUMBER.fullmatch, filter(None, labels))):
        labels = [label.partition(".")[0] for label in labels]
    rows = []
    for index, (line, file, label) in enumerate(zip(lines, files.cells, labels, strict=True)):
        if not file:
            raise UserError(f"{path}, line {line}, names no file. Fill it in, or remove the row.")
        if not label and "" not in options.exclude_classes:
            raise UserError(
                f"{path}, line {line}, gives {file} no class.\n"
                "To leave such rows out: --config.data.exclude_classes=\"('',)\"."
            )
        cell = splits.cells[index] if splits else TRAIN
        if not (split := _split_of(cell)):
            raise UserError(
                f"{path}, line {line}, has the split {cell!r}. Write train, validation or test, or "
                "set --config.data.split_column=None if the column holds something else."
            )
        file = options.file_pattern.replace("{}", file.replace("\\", "/"))
        file = os.path.normpath(user_path(file) if file.startswith("~/") else file)
        rows.append(_Row(line, file, composed(label), split))
    return rows


@functools.lru_cache(_MOST_SPLITS)
def _split_of(cell: str) -> str | None:
    return split_named(cell, alone=True)


def _split_column(
    path: Path, columns: list[_Column], others: list[_Column], options: Options, has_classes: bool
) -> _Column | None:
    """The column with such a heading, or else the one of ``others`` that names only splits."""
    if options.split_column is None:
        return None
    column = _column(path, columns, "split_column", options.split_column)
    if options.split_column and not column:
        raise _no_such_column(path, columns, "split_column", options.split_column)
    if column or options.allow_ambiguous:
        return column

    def tells_of_splits(column: _Column) -> bool:
        values = set(column.cells)
        is_marked = has_classes and column.is_flag() and split_named(column.heading)
        is_headed = is_marked or re.search("split|partition", column.heading, re.I)
        return len(values) <= _MOST_SPLITS and bool(is_headed or any(map(split_named, values)))

    found = list(filter(tells_of_splits, others))
    if len(found) == 1 and all(map(_split_of, found[0].cells)):
        log.info("The splits of %s are in its column %r.", path, found[0].heading)
    elif found:
        raise UserError(
            f"It is ambiguous whether {some(repr(c.heading) for c in found)} in {path} holds "
            "splits.\nWrite train, validation or test in a column headed split, or set "
            "--config.data.split_column, to None if there are none."
        )
    return found[0] if found else None


def _one_hot_labels(
    path: Path, lines: list[int], columns: list[_Column], options: Options
) -> list[str]:
    """The heading of the 0/1 column that is set in each row; empty if there are no such columns.

    ``class_column`` may list them.
    """
    listed = {_letters(heading) for heading in options.class_column.split(",")} - {""}
    named = [c for c in columns if c.heading and (not listed or _letters(c.heading) in listed)]
    flags = [column for column in named if column.is_flag()]
    if len(flags) < max(2, len(listed)):
        return []
    headings = [column.heading for column in flags]
    for column in named:  # One with a value for nearly every row cannot be the classes.
        if not column.is_flag() and 1 < len(set(column.cells)) <= len(lines) / 2:
            raise UserError(
                f"It is ambiguous whether the classes of {path} are in {column.heading!r} or in "
                f"its 0/1 columns.\nSet --config.data.class_column to that, or to all of those, as "
                f"in {','.join(headings[:3])}."
            )
    labels = []
    for line, *cells in zip(lines, *(column.cells for column in flags), strict=True):
        chosen = [h for h, cell in zip(headings, cells, strict=True) if _YES.fullmatch(cell)]
        if len(chosen) > 1:
            raise UserError(
                f"{path}, line {line}, gives its image several classes: {some(map(repr, chosen))}."
                "\nGive each image one, or choose the columns with --config.data.class_column."
            )
        labels.append("".join(chosen))
    return labels


def _places(header: Sequence[str], key: str, given: str) -> list[int]:
    """The columns with the heading ``given`` under ``key``, or else with a plain one."""
    if given and given in header:
        return [i for i, heading in enumerate(header) if heading == given]
    wanted = set(map(_letters, [given] if given else _HEADINGS[key]))
    return [i for i, heading in enumerate(header) if heading and _letters(heading) in wanted]


def _letters(heading: str) -> str:
    return re.sub(r"[\s_.-]+", "", composed(heading)).casefold()


def _column(path: Path, columns: list[_Column], key: str, given: str) -> _Column | None:
    found = [columns[i] for i in _places([column.heading for column in columns], key, given)]
    if len(found) > 1:
        headings = " or ".join(repr(column.heading) for column in found)
        raise UserError(
            f"It is ambiguous which column of {path} to read: {headings}. "
            f"Rename one, or set --config.data.{key}."
        )
    return found[0] if found else None


def _no_such_column(path: Path, columns: list[_Column], key: str, given: str) -> UserError:
    wanted = f"--config.data.{key} is {given!r}" if given else f"Expected {_HEADINGS[key][0]!r}"
    return UserError(
        f"{wanted}, but {path} has the columns {some((repr(c.heading) for c in columns), 12)}.\n"
        f"Add a header, or say which column to read with --config.data.{key}."
    )


def _read_columns(path: Path, options: Options) -> tuple[list[int], list[_Column]]:
    """The line on which each row that holds something begins, and the columns."""
    with reading(path, "UTF-8 text", 'Save it as "CSV UTF-8".'):
        lines = path.read_text("utf-8-sig").split("\n")
        start, separator, header = _find_header(path, lines, options)
    reader = _reader([f"{line}\n" for line in lines[start:]], delimiter=separator, strict=True)
    rows, line = {}, start + 1
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}, has more cells than the {len(header)} of its header. "
                    f"Put a cell that holds {separator!r} in double quotes."
                )
            if any(cells):
                rows[line] = (cells + [""] * len(header))[: len(header)]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check its double quotes.") from None
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return list(rows), list(map(_Column, header, zip(*rows.values(), strict=True)))


def _find_header(path: Path, lines: list[str], options: Options) -> tuple[int, str, list[str]]:
    """The first line that names the files and, if any does, the classes; with its separator."""
    readings = [
        (number, separator, [cell.strip() for cell in next(_reader([line], delimiter=separator))])
        for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1)
        for separator in _SEPARATORS
    ]
    headers = [r for r in readings if _places(r[2], "file_column", options.file_column)]
    for header in headers:
        if _places(header[2], "class_column", options.class_column):
            return header
    widest = max(headers or readings, key=lambda found: sum(map(bool, found[2])))
    if not any(widest[2]):
        raise UserError(f"{path} is empty.")
    if not headers:
        columns = [_Column(cell, ()) for cell in widest[2]]
        raise _no_such_column(path, columns, "file_column", options.file_column)
    return widest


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
