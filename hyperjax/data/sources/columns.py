"""The columns of a .csv or .tsv file, as spreadsheets save it, and which one a key names."""

import csv
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hyperjax.data.files import composed, reading, some
from hyperjax.data.options import Options
from hyperjax.errors import UserError

_HEADINGS = {
    "file_column": ("file", "file name", "file path", "path", "image", "image name", "image path"),
    "class_column": ("class", "class name", "label", "category"),
    "split_column": ("split", "subset", "set"),
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_FLAG = re.compile(r"|[01](\.0+)?(e\+00)?|true|yes|false|no", re.I)
_reader = functools.partial(csv.reader, skipinitialspace=True)


class Column(NamedTuple):
    heading: str
    cells: Sequence[str]

    def is_flag(self) -> bool:
        return any(self.cells) and all(map(_FLAG.fullmatch, set(self.cells)))


def _places(header: Sequence[str], usual: Sequence[str], given: str) -> list[int]:
    """The columns with the heading ``given``, or else with a ``usual`` one."""
    if given and given in header:
        return [i for i, heading in enumerate(header) if heading == given]
    wanted = set(map(letters, [given] if given else usual))
    return [i for i, heading in enumerate(header) if heading and letters(heading) in wanted]


def letters(heading: str) -> str:
    return re.sub(r"[\s_.-]+", "", composed(heading)).casefold()


def find_column(
    path: Path, columns: list[Column], key: str, given: str, usual: Sequence[str] = ()
) -> Column | None:
    """The one that the ``key`` names as ``given``, or else that with a ``usual`` heading."""
    header = [column.heading for column in columns]
    found = [columns[i] for i in _places(header, usual or _HEADINGS[key], given)]
    if len(found) > 1:
        headings = " or ".join(repr(column.heading) for column in found)
        raise UserError(
            f"It is ambiguous which column of {path} to read: {headings}. "
            f"Rename one, or set --config.data.{key}."
        )
    return found[0] if found else None


def no_such_column(
    path: Path, columns: list[Column], key: str, given: str, usual: Sequence[str] = ()
) -> UserError:
    wanted = (
        f"--config.data.{key} is {given!r}"
        if given
        else f"Expected {(usual or _HEADINGS[key])[0]!r}"
    )
    return UserError(
        f"{wanted}, but {path} has the columns {some((repr(c.heading) for c in columns), 12)}.\n"
        f"Add a header, or say which column to read with --config.data.{key}."
    )


def read_columns(path: Path, options: Options) -> tuple[list[int], list[Column]]:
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
    return list(rows), list(map(Column, header, zip(*rows.values(), strict=True)))


def _find_header(path: Path, lines: list[str], options: Options) -> tuple[int, str, list[str]]:
    """The first line that names the files and, if any does, the classes; with its separator."""
    readings = [
        (number, separator, [cell.strip() for cell in next(_reader([line], delimiter=separator))])
        for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1)
        for separator in _SEPARATORS
    ]
    headers = [r for r in readings if _places(r[2], _HEADINGS["file_column"], options.file_column)]
    for header in headers:
        if _places(header[2], _HEADINGS["class_column"], options.class_column):
            return header
    widest = max(headers or readings, key=lambda found: sum(map(bool, found[2])))
    if not any(widest[2]):
        raise UserError(f"{path} is empty.")
    if not headers:
        columns = [Column(cell, ()) for cell in widest[2]]
        raise no_such_column(path, columns, "file_column", options.file_column)
    return widest
