"""The keys of ``config.data``."""

import dataclasses
import math
import numbers
import os
import shlex
from collections.abc import Callable
from typing import Any

from hyperjax.data.layout import LAYOUTS, is_series
from hyperjax.errors import UserError

MAX_SIDE = 8192
INTERPOLATIONS = ("bilinear", "bicubic")
_NOT_FOR_SERIES = (
    "image_size", "channels", "crop_fraction", "canvas", "flip", "rotation", "resized_crop",
    "squeeze", "erase",
)  # fmt: skip
_NOT_FOR_FLOATS = ("pixel_range", "channels", "canvas", "resized_crop", "erase")


@dataclasses.dataclass(frozen=True)
class Options:
    """Where the data is, and how it is split, sized and augmented.

    Attributes:
        source: ``sample``, ``tfds:NAME``, or the path of a file or folder.
        test_source: Another source to test on. ``affine:SOURCE`` generates affine transforms of
            its test images, and ``affine:`` alone those of ``source``.
        test_limit: Test on only the first so many images; 0 for all.
        validation_fraction: Held out of training where the source has no validation split.
        test_fraction: Held out where the source has no test split.
        test_on_validation: Where the source has a validation split and no test split, test on the
            former, as is usual for ImageNet.
        split_seed: Seeds held-out splits, ``per_class`` and generated images.
        per_class: Train on at most this many images of each class; 0 for all.
        exclude_classes: Names of classes to leave out.
        class_names: Names, in order, for a source whose classes have only numbers.
        first_label: The number that stands for the first of a list of classes; None to tell 0 from
            1 by the labels.
        folders_are_classes: The source's own folders are classes, whatever they are called.
        file_column: The heading of a table's column of files, where it is not a plain one.
        class_column: Likewise, of its classes.
        split_column: Likewise, of its splits.
        file_pattern: The path of a table's file, from the table's folder; ``{}`` is the cell.
        layout: The axes of arrays: ``NHW``, ``NWH``, ``NHWC``, ``NCHW``, or for series ``NTC``
            or ``NCT``; empty to tell them from the shape.
        dtype: ``uint8`` makes 8-bit pixels of the values, and ``float32`` keeps them as they are.
        pixel_range: The values of black and of white; empty to tell them from the data.
        image_size: One side, or height and width; empty for the commonest size.
        channels: 1 for grey, 3 for colour; 0 for what the training images have.
        crop_fraction: How much of the shorter side the centre crop keeps.
        interpolation: ``bilinear`` or ``bicubic``; empty for bilinear, or that of ``init_from``.
        canvas: Centre the images on a black square of this side; 0 for none.
        normalise: Subtract ``mean`` and divide by ``std``. Otherwise pixels stay in [0, 1], and
            floats as they are.
        mean: One number, or one a channel; empty to measure it on the training split.
        std: Likewise.
        statistics_of: The data that ``mean`` and ``std`` belong to. On other data they are
            measured.
        fixed_statistics: Which of ``"mean"`` and ``"std"`` hold on any data all the same.
        pad_crop: Pad by this many pixels or steps, then crop at random.
        flip: The probability of a horizontal flip.
        rotation: The largest random rotation, in degrees.
        squeeze: The largest share of its width that an image loses, at random.
        erase: The side of a square that is made black, at a random place.
        amounts: How far ``pad_crop``, ``rotation`` and ``squeeze`` go: ``uniform`` up to their
            limits, or ``normal``, with the limits at three deviations.
        resized_crop: ImageNet's random resized crop, cut from the original image.
        skip_corrupt: Count and skip images that cannot be read, rather than stop.
        stream: Decode images as they are needed; None to keep them in memory if they fit.
        workers: Decoding threads or processes; 0 for one a core.
        tfds_dir: Where TFDS keeps its data; empty for its own default.
        tfds_mirror: The URL of a folder that holds the files which TFDS would download.

    >>> hj.data.Options(image_size=32, flip=0.5).image_size
    (32,)
    """

    source: str = "sample"
    test_source: str = ""
    validation_fraction: float = 0.1
    test_fraction: float = 0.2
    test_on_validation: bool = False
    split_seed: int = 0
    per_class: int = 0
    exclude_classes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    image_size: tuple[int, ...] = ()
    channels: int = 0
    crop_fraction: float = 1.0
    canvas: int = 0
    normalise: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    statistics_of: str = ""
    pad_crop: int = 0
    flip: float = 0.0
    rotation: float = 0.0
    resized_crop: bool = False
    skip_corrupt: bool = False
    stream: bool | None = None
    workers: int = 0
    tfds_dir: str = ""
    tfds_mirror: str = ""
    folders_are_classes: bool = False
    layout: str = ""
    pixel_range: tuple[float, ...] = ()
    fixed_statistics: tuple[str, ...] = ()
    file_column: str = ""
    class_column: str = ""
    split_column: str = ""
    file_pattern: str = "{}"
    dtype: str = "uint8"
    first_label: int | None = None
    squeeze: float = 0.0
    erase: int = 0
    amounts: str = "uniform"
    test_limit: int = 0
    interpolation: str = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Options):
            given = getattr(self, field.name)
            convert, kind = _KINDS[field.type]
            allowed, wanted = _RANGES.get(field.name, (lambda _: True, kind))
            try:
                value = convert(given)
                if not allowed(value):
                    raise ValueError(value)
            except (TypeError, ValueError):
                raise UserError(
                    f"--config.data.{field.name} must be {wanted}; got {given!r}."
                ) from None
            object.__setattr__(self, field.name, value)
        if is_series(self.layout):
            self._refuse(_NOT_FOR_SERIES, f"series (data.layout={self.layout})")
        if self.dtype == "float32":
            self._refuse(_NOT_FOR_FLOATS, "values as they are (data.dtype=float32)")

    def _refuse(self, keys: tuple[str, ...], data: str) -> None:
        off = {key: getattr(Options, key) for key in keys}
        if used := [key for key in keys if getattr(self, key) != off[key]]:
            flags = " ".join(f"--config.data.{key}={shlex.quote(str(off[key]))}" for key in used)
            raise UserError(f"data.{' and data.'.join(used)} cannot apply to {data}. Set {flags}")

    @property
    def is_stored(self) -> bool:
        """Whether a run has begun with these, so that they cannot be mended."""
        return isinstance(self, RunOptions)

    @property
    def is_format_1(self) -> bool:
        """Whether the data is for a run of format 1, and is read by the rules that it had."""
        return False


@dataclasses.dataclass(frozen=True)
class RunOptions(Options):
    """The options of a stored run, with the scale of its `Preprocessing`, which stays as it is."""

    pixel_ranges: tuple[tuple[str, float, float], ...] = ()

    @property
    def is_format_1(self) -> bool:
        return not self.pixel_ranges and self.dtype == "uint8"


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(value)
    return bool(value)


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise TypeError(value)
    return float(value)


def _count(value: Any) -> int:
    if _number(value) < 0 or value % 1:
        raise ValueError(value)
    return int(value)


def _several(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(
        map(convert, [value] if isinstance(value, str | numbers.Real) else value)
    )


_KINDS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    str: (os.fspath, "text"),
    bool: (_switch, "True or False"),
    bool | None: (lambda value: value if value is None else _switch(value), "True, False or None"),
    int: (_count, "a whole number, 0 or more"),
    int | None: (lambda value: value if value is None else _count(value), "0 or more, or None"),
    float: (_number, "a number"),
    tuple[int, ...]: (_several(_count), "whole numbers"),
    tuple[float, ...]: (_several(_number), "one number, or one for each channel"),
    tuple[str, ...]: (_several(str), "a tuple of names"),
}
_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "validation_fraction": (lambda x: 0 <= x < 1, "at least 0 and below 1"),
    "test_fraction": (lambda x: 0 < x < 1, "above 0 and below 1"),
    "class_names": (lambda x: len(set(x)) == len(x), "a tuple of different names"),
    "file_pattern": (lambda x: "{}" in x, "a path with {} for the cell, such as images/{}.jpg"),
    "dtype": (lambda x: x in ("uint8", "float32"), "uint8 or float32"),
    "layout": (lambda x: x in ("", *LAYOUTS), f"one of {', '.join(LAYOUTS)}"),
    "pixel_range": (
        lambda x: not x or (len(x) == 2 and x[0] < x[1]),
        "the value of black, then a higher one of white, such as 0,1023",
    ),
    "fixed_statistics": (lambda x: set(x) <= {"mean", "std"}, "mean, std or both"),
    "image_size": (
        lambda x: len(x) <= 2 and all(0 < side <= MAX_SIDE for side in x),
        f"one side, or (height, width), from 1 to {MAX_SIDE}",
    ),
    "channels": (lambda x: x in (0, 1, 3), "1 (grey), 3 (colour) or 0 (as the images are)"),
    "crop_fraction": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "interpolation": (lambda x: x in ("", *INTERPOLATIONS), " or ".join(INTERPOLATIONS)),
    "canvas": (lambda x: x <= MAX_SIDE, f"a side from 0 to {MAX_SIDE}"),
    "std": (lambda x: all(s > 0 for s in x), "one positive number, or one for each channel"),
    "pad_crop": (lambda x: x <= MAX_SIDE, f"a number of pixels from 0 to {MAX_SIDE}"),
    "flip": (lambda x: 0 <= x <= 1, "a probability from 0 to 1"),
    "rotation": (lambda x: 0 <= x <= 180, "from 0 to 180 degrees"),
    "squeeze": (lambda x: 0 <= x < 1, "at least 0 and below 1"),
    "amounts": (lambda x: x in ("uniform", "normal"), "uniform or normal"),
}
