"""Segmentation masks: their stored values, and the classes that those stand for."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hyperjax.data import targets
from hyperjax.data.arrays import channels_last, is_npy
from hyperjax.data.examples import RECONSTRUCTION, SEGMENTATION, Examples
from hyperjax.data.files import digest, some
from hyperjax.data.images import FileImages, Images, Measures, content_of, decode_indices
from hyperjax.errors import UserError

MOST_CLASSES = 255  # With "ignored", a byte's worth.
_IGNORE = "--config.data.ignore_index"


def as_masks(given: Any, name: str, layout: str) -> np.ndarray:
    """``(examples, height, width, 1)``, from masks with the axes of their images' ``layout``."""
    axes = layout.replace("C", "")
    array = np.asarray(given) if not targets.is_listed(given) else np.empty(0)
    if array.ndim == len(axes) + 1 and 1 in (array.shape[1], array.shape[-1]):
        array = array.squeeze(-1 if array.shape[-1] == 1 else 1)
    if array.ndim != len(axes) or not _are_whole(array):
        targets.refuse(given, name, SEGMENTATION, "a class's number for each pixel")
    return channels_last(array, axes, name)


def _are_whole(array: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return array.dtype.kind in "biu"
    return bool(np.isfinite(array).all()) and np.array_equal(array, np.rint(array))


class MaskFiles(FileImages):
    """A palette gives only colours to look at, so its indices are the values."""

    def read(self, row: int, factor: int = 1) -> np.ndarray:
        name = self.name(row)
        mask = super().read(row) if is_npy(name) else decode_indices(content_of(name), name)
        mask = np.asarray(mask)
        if not _are_whole(mask) or (mask != mask[..., :1]).any():
            raise UserError(
                f"{name} has colours or fractions, but a mask has a class's number for each "
                "pixel. Save it in grey, or with a palette."
                + targets.other_task(RECONSTRUCTION, SEGMENTATION)
            )
        return mask[..., :1]

    def measure(self, row: int) -> Measures:
        return Images.measure(self, row)

    def version(self, rows: np.ndarray) -> str:
        return digest(["masks", super().version(rows)])


class Positions(Images):
    """Masks as bytes: 1 for the first class. An ignored pixel is 0, like any black margin."""

    def __init__(self, masks: Images, values: Sequence[int], ignored: int | None) -> None:
        self._masks, self._values, self._ignored = masks, np.array(values), ignored
        self.location = masks.location

    def read(self, row: int, factor: int = 1) -> np.ndarray:
        mask = np.asarray(self._masks.read(row)).astype(np.int64)
        positions = np.searchsorted(self._values, mask).clip(max=len(self._values) - 1)
        is_known, is_ignored = self._values[positions] == mask, mask == self._ignored
        if not (is_known | is_ignored).all():
            raise UserError(
                f"{self.name(row)} has the value {mask[~(is_known | is_ignored)][0]}, but the "
                f"model's classes are {some(self._values, 10)}. To leave it out, set {_IGNORE}."
            )
        return np.where(is_ignored, 0, positions + 1).astype(np.uint8)

    def name(self, row: int) -> str:
        return self._masks.name(row)

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest([self._masks.fingerprint(rows), self._values, self._ignored])

    def version(self, rows: np.ndarray) -> str:
        return digest([self._masks.version(rows), self._values, self._ignored])


@dataclasses.dataclass(frozen=True)
class Values:
    """Gives the distinct values of a mask, repeated to fill a row of `LENGTH`."""

    masks: Examples
    LENGTH = MOST_CLASSES + 1

    def __call__(self, index: int) -> np.ndarray:
        found = np.unique(np.asarray(self.masks.images.read(self.masks.rows[index])))
        _require_few(found, self.masks.images.name(self.masks.rows[index]), self.LENGTH)
        return np.resize(found, self.LENGTH)


def class_values(
    found: np.ndarray, names: Sequence[str], ignored: int | None, name: str
) -> list[int]:
    """The value of each class, from those ``found`` in all the masks and any ``names``."""
    values = [value for value in np.unique(found).tolist() if value != ignored]
    _require_few(values, name, MOST_CLASSES)
    if names and ignored not in range(len(names)) and set(values) <= set(range(len(names))):
        return list(range(len(names)))
    # 0 and 255 alone are black and white. Beside other classes, 255 is the usual "no label".
    is_marked = len(values) > 2 and values[-1] == 255 and values[-2] < 254
    if ignored is None and values and (values[0] < 0 or (is_marked and len(names) != len(values))):
        marker = values[0] if values[0] < 0 else 255
        raise UserError(
            f"The masks of {name} have the values {some(values, 10)}, and {marker} usually marks "
            f"pixels with no label.\nTo leave those out, set {_IGNORE}={marker}. If it is a class, "
            "set that key to a value that no mask has."
        )
    if len(values) < 2 or len(names) not in (0, len(values)):
        raise UserError(
            f"The masks of {name} have the values {some(values, 10) or 'of ignored pixels alone'}, "
            f"but there must be {len(names) or 'two or more'} classes."
        )
    return values


def _require_few(values: Any, name: str, most: int) -> None:
    if len(values) > most:
        raise UserError(
            f"{name} has {len(values)} different values, but a mask has at most {MOST_CLASSES} "
            f"classes.{targets.other_task(RECONSTRUCTION, SEGMENTATION)}"
        )
