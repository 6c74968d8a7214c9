"""What a source yields: images, not yet decoded, and their targets, by the name of their split."""

import dataclasses
import enum
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hyperjax.data.files import log, some
from hyperjax.data.images import Images
from hyperjax.data.scale import Extent
from hyperjax.errors import UserError

TRAIN, VALIDATION, TEST = "training", "validation", "test"
# The kinds of targets bear the names of their tasks.
CLASSIFICATION, MULTILABEL, REGRESSION = "classification", "multilabel", "regression"
SEGMENTATION, RECONSTRUCTION = "segmentation", "reconstruction"
_SPLIT_WORDS = {
    TRAIN: {"train", "training"},
    VALIDATION: {"val", "valid", "validation", "dev"},
    TEST: {"test", "testing", "t10k"},
}
# What may follow such a word, as in "trainset" or "test_images", and leave it a split's name.
_FILLER = re.compile(r"((data)?sets?|data|images?|imgs?|pics|photos|files|samples|split|dir)$")


@dataclasses.dataclass(frozen=True)
class Examples:
    """Some ``rows`` of ``images``, with a label for each. Where there are no classes, it is 0.

    Attributes:
        targets: For every row of the images, any other target: a row of numbers, or an image.
        groups: For every row likewise, any group, such as its speaker.
        sample_rate: Of recordings, once they have been checked.
        is_published: Their source gives them as one of its splits.
        shapes: Each image's height, width and channels, once they have been checked.
        extents: What their pixels are like, likewise.
        affine_seed: If set, each stands for a random affine transform of its image.
    """

    images: Images
    rows: np.ndarray
    labels: np.ndarray
    shapes: np.ndarray
    description: str
    is_published: bool = False
    extents: Sequence[Extent] = ()
    affine_seed: int | None = None
    targets: np.ndarray | Images | None = None
    groups: np.ndarray | None = None
    sample_rate: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def title(self) -> str:
        """What a message about their pixels calls them."""
        return self.images.title or self.description

    def take(self, which: np.ndarray, description: str = "") -> "Examples":
        parts: Any = {key: getattr(self, key)[which] for key in ("rows", "labels", "shapes")}
        return dataclasses.replace(self, **parts, description=description or self.description)

    def of_targets(self) -> "Examples":
        """The same rows of the targets, which must be images."""
        assert isinstance(self.targets, Images)
        shapes = np.broadcast_to(self.targets.shape or 0, (len(self), 3))
        return Examples(self.targets, self.rows, self.labels, shapes, self.description)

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
    kind: str = CLASSIFICATION
    unknown_keys: tuple[str, ...] = ()
    likely_groups: str = ""
    """The heading of a table's column that seems to hold groups, though no key names it."""

    @property
    def has_recordings(self) -> bool:
        return any(examples.images.are_recordings for examples in self.splits.values())

    def require_known_keys(self) -> None:
        """A misspelt key would lose a split or the groups without a word."""
        if self.unknown_keys:
            raise UserError(
                f"There is an unknown key in {self.name}: {some(map(repr, self.unknown_keys))}. "
                "Remove or rename it.\nThe keys are x, y and groups, alone or as in x_train, x_val "
                "and x_test, and class_names."
            )

    def with_parts(self, **by_split: Mapping[str, Any]) -> "Source":
        """A copy whose examples have other fields, such as ``groups``, in some splits."""
        splits = {
            split: dataclasses.replace(
                e, **{k: x[split] for k, x in by_split.items() if split in x}
            )
            for split, e in self.splits.items()
        }
        return dataclasses.replace(self, splits=splits)


def split_named(name: str, alone: bool = False) -> str | None:
    """The split that a name such as ``x_val`` or ``TrainSet`` tells of, ``alone`` or not."""
    words = _words(name)
    split = next((split for split, known in _SPLIT_WORDS.items() if known & set(words)), None)
    return None if alone and _besides_split(name) else split


def are_named_as_splits(names: Collection[str]) -> bool:
    """Tells "train_images" and "seg_test" from "test tube", and from a "train" beside a "bus"."""
    splits_by_rest: dict[tuple[str, ...], set[str]] = {}
    for name in names:
        if split := split_named(name):
            splits_by_rest.setdefault(_besides_split(name), set()).add(split)
    if any(len(splits) > 1 for splits in splits_by_rest.values()):
        return True
    return bool(names) and all(name.isalpha() and split_named(name, alone=True) for name in names)


def use_validation_as_test(splits: dict[str, Any], name: str) -> None:
    """For a test split with no labels, or by ``data.test_on_validation`` for an absent one."""
    if TEST not in splits and VALIDATION in splits:
        log.info("%s has no labelled test split, so its validation split is the test.", name)
        splits[TEST] = splits.pop(VALIDATION)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[A-Za-z])(?=[A-Z][a-z])", " ", name)
    return [_FILLER.sub("", word) for word in re.findall(r"t10k|[^\W\d_]+", spaced.lower())]


def _besides_split(name: str) -> tuple[str, ...]:
    known = {"", *(word for words in _SPLIT_WORDS.values() for word in words)}
    return tuple(word for word in _words(name) if word not in known)
