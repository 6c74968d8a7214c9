"""What a source yields: labelled images, not yet decoded or sized."""

import abc
import dataclasses
import enum
import hashlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from hyperjax.data.decoding import Pixels
from hyperjax.data.guesses.scale import range_of_file
from hyperjax.data.pixels import BYTE, Extent, Measures, Range, as_bytes, extent_of, kind_of
from hyperjax.data.values import report_rounding
from hyperjax.errors import UserError

TRAIN, VALIDATION, TEST = "training", "validation", "test"


def digest(parts: Iterable[object]) -> str:
    state = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        state.update(np.ascontiguousarray(part).data if is_array else ascii(part).encode())
    return state.hexdigest()[:24]


class Images(abc.ABC):
    """Images by row, with their values as they are stored.

    Several threads may read at once, and other processes get a pickled copy.
    """

    shape: tuple[int, ...] | None = None
    """The shape of every image, where that is known and all are known to be readable."""
    location: str = ""
    """Where they are stored, if decoding them is worth caching."""
    title: str = ""
    """What the user calls all of them, where that says more than the name of their split."""
    nbytes: int = 0
    """The memory that their pixels take, if they are held there."""
    origin: "Images | None" = None
    """The images that these were converted or generated from, row for row."""
    is_generated: bool = False
    """Whether they show something other than their origin does."""

    @property
    def stored(self) -> "Images":
        """The images as their source has them."""
        return self if self.origin is None else self.origin.stored

    @abc.abstractmethod
    def read(self, row: int) -> np.ndarray:
        """``(height, width, channels)``, or a `UserError` that names the image."""

    @abc.abstractmethod
    def name(self, row: int) -> str:
        """What the user calls this image."""

    @abc.abstractmethod
    def fingerprint(self, rows: np.ndarray) -> str:
        """A cheap digest of these images, which a copy of them shares."""

    def read_quickly(self, row: int, factor: int = 1) -> Pixels:
        """`read`, but as a picture, or shrunk by ``factor``, where that saves time."""
        return self.read(row)

    def version(self, rows: np.ndarray) -> str:
        """A digest that changes whenever these images may have."""
        return self.fingerprint(rows)

    def measure(self, row: int) -> Measures:
        """The shape and the extent of an image."""
        image = self.read(row)
        return Measures(image.shape, extent_of(image, self.name(row)))

    def extents(self, rows: np.ndarray) -> Iterator[Extent]:
        """Enough extents to tell the scale of images that have a `shape`, and so one type."""
        for row in rows:
            extent = self.measure(row).extent
            yield extent
            if extent.kind == "uint8" and extent.high > 127:
                return

    def as_bytes(self, ranges: Mapping[str, Range]) -> "Images":
        """The same images as uint8, given black and white for each kind of number in them."""
        return self if ranges == {"uint8": BYTE} else _Converted(self, ranges)

    def as_floats(self) -> "Images":
        """The same values as float32."""
        return _Converted(self, None)


class _Converted(Images):
    """Images as bytes by these ``ranges``, or with None as floats."""

    def __init__(self, stored: Images, ranges: Mapping[str, Range] | None) -> None:
        self._stored, self._ranges, self.origin = stored, ranges, stored
        self.shape, self.location, self.nbytes = stored.shape, stored.location, stored.nbytes

    def read(self, row: int) -> np.ndarray:
        image = self._stored.read(row)
        if self._ranges is None:
            return image.astype(np.float32)
        if not self._ranges:
            extent = extent_of(image, self.name(row))
            return as_bytes(image, {extent.kind: range_of_file(extent, self.name(row))})
        if kind_of(image) not in self._ranges:
            raise UserError(f"{self.name(row)} has changed while in use. Run this again.")
        return as_bytes(image, self._ranges)

    def name(self, row: int) -> str:
        return self._stored.name(row)

    def fingerprint(self, rows: np.ndarray) -> str:
        return self._stored.fingerprint(rows)

    def version(self, rows: np.ndarray) -> str:
        return digest([self._ranges, self._stored.version(rows)])


class ArrayImages(Images):
    """Images that are already in memory."""

    def __init__(self, array: np.ndarray, key: str, title: str) -> None:
        self.array, self.key, self.shape, self.title = array, key, array.shape[1:], title
        self._extent, self.nbytes = extent_of(array, title), array.nbytes

    def read(self, row: int) -> np.ndarray:
        return self.array[row]

    def name(self, row: int) -> str:
        return f"{self.key}[{row}]"

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest(self.array[row] for row in rows)

    def extents(self, rows: np.ndarray) -> Iterator[Extent]:
        yield self._extent

    def as_bytes(self, ranges: Mapping[str, Range]) -> "ArrayImages":
        array = as_bytes(self.array, ranges)
        return self if array is self.array else self._converted(array)

    def as_floats(self) -> "ArrayImages":
        if self.array.dtype == np.float32:
            return self
        report_rounding(self.array, self.title)
        return self._converted(self.array.astype(np.float32))

    def _converted(self, array: np.ndarray) -> "ArrayImages":
        converted = ArrayImages(array, self.key, self.title)
        converted.origin, converted.nbytes = self, self.nbytes + array.nbytes
        return converted


@dataclasses.dataclass(frozen=True)
class Examples:
    """Some ``rows`` of ``images``, with a label for each.

    ``is_published`` says that their source gives them as one of its splits.
    """

    images: Images
    rows: np.ndarray
    labels: np.ndarray
    description: str
    is_published: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: np.ndarray, description: str = "") -> "Examples":
        rows, labels = self.rows[which], self.labels[which]
        description = description or self.description
        return Examples(self.images, rows, labels, description, self.is_published)

    def relabel(self, new_labels: Iterable[int]) -> "Examples":
        """Gives class ``i`` the label ``new_labels[i]``, and drops it if that is negative."""
        labels = np.fromiter(new_labels, np.int32)[self.labels]
        return dataclasses.replace(self, labels=labels).take(labels >= 0)


class Naming(enum.Enum):
    """How a source tells its classes."""

    LISTED = enum.auto()  # A list of names, which may hold classes that have no images.
    FOUND = enum.auto()  # Each image comes with a name.
    NUMBERED = enum.auto()  # Each image comes with only a number.


@dataclasses.dataclass(frozen=True)
class Source:
    """Examples by split. A source with no splits has one entry, under any of the three keys."""

    name: str
    class_names: tuple[str, ...]
    naming: Naming
    splits: dict[str, Examples]
    one_hot_columns: int = 0
    advice: str = ""
    """Where else the classes may be, should these not do."""

    @classmethod
    def of(
        cls,
        name: str,
        class_names: tuple[str, ...],
        naming: Naming,
        labelled: Mapping[str, tuple[Images, np.ndarray]],
    ) -> "Source":
        """A source from all the images of each split, and their labels; -1 is no label."""
        splits = {}
        for split, (images, labels) in labelled.items():
            description = f"the {split} split of {name}" if len(labelled) > 1 else f"all of {name}"
            rows = np.flatnonzero(labels >= 0)
            splits[split] = Examples(images, rows, labels[rows], description, len(labelled) > 1)
        return cls(name, class_names, naming, splits)
