"""What a table's columns hold for each task: a class, several, values, or the file of a target."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hyperjax.data.arrays import is_npy
from hyperjax.data.examples import (
    CLASSIFICATION,
    MULTILABEL,
    RECONSTRUCTION,
    REGRESSION,
    SEGMENTATION,
    split_named,
)
from hyperjax.data.files import composed, is_image, some
from hyperjax.data.labels import is_number
from hyperjax.data.options import Options
from hyperjax.data.sources.columns import Column, find_column, letters, no_such_column
from hyperjax.data.targets import other_task
from hyperjax.errors import UserError

_HEADINGS = {
    CLASSIFICATION: (),
    MULTILABEL: ("labels", "label", "classes", "class", "tags", "categories", "category"),
    REGRESSION: ("target", "value", "label"),
    SEGMENTATION: ("mask", "mask file", "mask path", "segmentation", "target", "label"),
    RECONSTRUCTION: ("target", "target file", "target path", "clean"),
}
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")
_SAVETXT = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")  # As NumPy writes any number.
_YES = re.compile(r"1(\.0+)?(e\+00)?|true|yes", re.I)
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I | re.ASCII)
_SEPARATORS = "[|;,\n]"


class Found(NamedTuple):
    """A target for each row: text, or a tuple of labels or values. And any outputs' names."""

    targets: Sequence[Any]
    names: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class TargetColumns:
    """Finds the targets for a task of that ``kind``. ``lines`` says where each row begins."""

    path: Path
    lines: list[int]
    columns: list[Column]
    options: Options
    kind: str

    @property
    def key(self) -> str:
        """The key that names their columns. Either will do."""
        has_classes = self.kind in (CLASSIFICATION, MULTILABEL)
        keys = ["class_column", "target_column"][:: 1 if has_classes else -1]
        return next((key for key in keys if getattr(self.options, key)), keys[0])

    @property
    def given(self) -> str:
        return getattr(self.options, self.key)

    @property
    def _single_key(self) -> str:
        return "class_column" if self.kind == CLASSIFICATION else self.key

    def single(self) -> Column | None:
        """The one column that holds them, if a key or a plain heading tells of one."""
        return find_column(
            self.path, self.columns, self._single_key, self.given, _HEADINGS[self.kind]
        )

    def read(self, others: list[Column]) -> Found:
        """``others`` are the columns that hold no files, splits or groups."""
        read = {CLASSIFICATION: self._classes, MULTILABEL: self._labels, REGRESSION: self._values}
        return read.get(self.kind, self._files)(self.single(), others)

    def _classes(self, column: Column | None, others: list[Column]) -> Found:
        if column:
            return Found(list(map(composed, self._as_names(column.cells))))
        rows = self._flagged(others).targets
        for line, chosen in zip(self.lines, rows, strict=True):
            if len(chosen) > 1:
                raise UserError(
                    f"{self.path}, line {line}, gives its image several classes: "
                    f"{some(map(repr, chosen))}.{other_task(MULTILABEL, self.kind)}\nOr give each "
                    "image one, or choose the columns with --config.data.class_column."
                )
        return Found(self._as_names(["".join(chosen) for chosen in rows]))

    def _as_names(self, labels: Sequence[str]) -> Sequence[str]:
        if not self.options.exact_labels and all(map(_SAVETXT.fullmatch, labels)):
            labels = [str(float(label)) for label in labels]
        # A column of numbers that has a gap is saved by pandas as 1.0, 2.0 and so on.
        if all(map(_WHOLE_NUMBER.fullmatch, filter(None, labels))):
            labels = [label.partition(".")[0] for label in labels]
        return labels

    def _flagged(self, others: list[Column]) -> Found:
        """The headings of the 0/1 columns that are set in each row. The key may list them."""
        listed = {letters(heading) for heading in self.given.split(",")} - {""}
        named = [c for c in others if c.heading and (not listed or letters(c.heading) in listed)]
        flags = [column for column in named if column.is_flag()]
        if len(flags) < max(2, len(listed)):
            raise self._absent(others)
        headings = [composed(column.heading) for column in flags]
        for column in named:  # One with a value for nearly every row cannot be the classes.
            if not column.is_flag() and 1 < len(set(column.cells)) <= len(self.lines) / 2:
                raise UserError(
                    f"It is ambiguous whether the classes of {self.path} are in {column.heading!r} "
                    "or in its 0/1 columns.\nSet --config.data.class_column to that, or to all of "
                    f"those, as in {','.join(headings[:3])}."
                )
        rows = zip(*(map(_YES.fullmatch, column.cells) for column in flags), strict=True)
        chosen = [tuple(h for h, on in zip(headings, row, strict=True) if on) for row in rows]
        return Found(chosen, headings)

    def _labels(self, column: Column | None, others: list[Column]) -> Found:
        if column is None:
            found = self._flagged(others)
            is_settled = self.given or self.options.split_column != ""
            if not is_settled and (doubtful := list(filter(split_named, found.names))):
                raise UserError(
                    f"It is ambiguous whether {doubtful[0]!r} in {self.path} is a class or marks a "
                    "split. List the classes in --config.data.class_column."
                )
            return found
        if (suited := _suited([column])) in (REGRESSION, SEGMENTATION):
            raise UserError(
                f"{column.heading!r} in {self.path} holds no labels.{other_task(suited, self.kind)}"
            )
        # Python's own lists, as pandas saves them, lose their brackets and quotes.
        cells = [re.sub(r"(?s)^[\[({](.*)[\])}]$", r"\1", c) for c in self._as_names(column.cells)]
        separator = self._separator(cells, column.heading)
        rows = ({_unquoted(label) for label in re.split(separator, cell)} for cell in cells)
        return Found([tuple(sorted(row - {""})) for row in rows])

    def _separator(self, cells: list[str], heading: str) -> str:
        """A space parts labels only where nothing else does, and the words are labels too."""
        if self.options.label_separator:
            return re.escape(self.options.label_separator)
        distinct = set(cells)
        spaced = [set(words) for words in map(str.split, distinct) if len(words) > 1]
        if not spaced or any(re.search(_SEPARATORS, cell) for cell in distinct):
            return _SEPARATORS
        if any(words <= distinct or all(map(is_number, words)) for words in spaced):
            return r"\s+"
        raise UserError(
            f"It is ambiguous whether spaces part the labels in {heading!r} of {self.path}.\nSet "
            '--config.data.label_separator=" " if they do, or else "|".'
        )

    def _values(self, column: Column | None, others: list[Column]) -> Found:
        if column:
            chosen = [column]
        elif self.given:
            wanted = [heading.strip() for heading in self.given.split(",")]
            found = [find_column(self.path, self.columns, self.key, each, [""]) for each in wanted]
            chosen = list(filter(None, found))
            if len(chosen) < len(wanted):
                raise self._absent(others)
        else:  # A column with no heading is the index that pandas saves.
            chosen = [c for c in others if c.heading and any(map(_DECIMAL.fullmatch, c.cells))]
            if not chosen:
                raise self._absent(others)
            if len(chosen) > 1:
                raise UserError(
                    f"It is ambiguous which numbers of {self.path} to predict. Name them, as in "
                    f"--config.data.target_column={','.join(c.heading for c in chosen[:4])}."
                )
        columns = [self._numbers(column) for column in chosen]
        return Found(list(zip(*columns, strict=True)), [composed(c.heading) for c in chosen])

    def _numbers(self, column: Column) -> list[float]:
        for line, cell in zip(self.lines, column.cells, strict=True):
            if not (_DECIMAL.fullmatch(cell) and math.isfinite(float(cell))):
                has_numbers = any(re.fullmatch(r"[-+\d.,]+", each) for each in column.cells)
                raise UserError(
                    f"{self.path}, line {line}, has {cell!r} under {column.heading!r}. Write a "
                    "number, with a point before any decimals."
                    + other_task(self.kind if has_numbers else _suited([column]), self.kind)
                )
        return list(map(float, column.cells))

    def _files(self, column: Column | None, others: list[Column]) -> Found:
        """An autoencoder has none."""
        if column is None:
            if self.given or self.kind == SEGMENTATION or any(map(_holds_files, others)):
                raise self._absent(others)
            return Found([""] * len(self.lines))
        if self.options.target_pattern == "{}" and not _holds_files(column):
            raise UserError(
                f"{column.heading!r} in {self.path} names no image files."
                f"{other_task(_suited([column]), self.kind)}\nIf it lacks a folder or a suffix, "
                "add them as in --config.data.target_pattern=masks/{}.png."
            )
        for line, cell in zip(self.lines, column.cells, strict=True):
            if not cell:
                raise UserError(f"{self.path}, line {line}, has no {column.heading!r}. Fill it in.")
        return Found(column.cells)

    def _absent(self, others: list[Column]) -> UserError:
        error = no_such_column(
            self.path, self.columns, self._single_key, self.given, _HEADINGS[self.kind]
        )
        suited = self.kind if self.given else _suited([c for c in others if c.heading])
        return UserError(f"{error}{other_task(suited, self.kind)}")


def _unquoted(label: str) -> str:
    return composed(re.sub(r"""^(['"])(.*)\1$""", r"\2", label.strip()))


def _holds_files(column: Column) -> bool:
    return any(is_image(cell) or is_npy(cell) for cell in column.cells)


def _suited(columns: list[Column]) -> str:
    """The task that some columns look to be for."""
    if files := list(filter(_holds_files, columns)):
        is_clean = letters(files[0].heading) in map(letters, _HEADINGS[RECONSTRUCTION])
        return RECONSTRUCTION if is_clean else SEGMENTATION
    if sum(column.is_flag() for column in columns) > 1:
        return MULTILABEL
    cells = {cell for column in columns for cell in column.cells}
    if any(_DECIMAL.fullmatch(cell) and not _WHOLE_NUMBER.fullmatch(cell) for cell in cells):
        return REGRESSION
    if any(re.search("[|;]", cell) for cell in cells):
        return MULTILABEL
    return CLASSIFICATION if columns else RECONSTRUCTION
