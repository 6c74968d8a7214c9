"""Runs a model on a split: every example's scores and their figures, and the model's pictures."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from PIL import Image
from tqdm import tqdm

from hyperjax.data import Preprocessing, Split, as_picture
from hyperjax.models import classifier
from hyperjax.training import devices
from hyperjax.training.steps import RawBatch, eval_step, scored_batch

_BATCHES_AHEAD = 2
_ROWS, _PAIRS_IN_A_ROW, _LEAST_SIDE = 5, 4, 80  # Of a sheet of pictures.


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """How a model did on a split.

    Attributes:
        split: The examples and their labels.
        class_names: The model's classes.
        scores: ``(examples, classes)``: probabilities, or the lengths of class capsules.
        losses: ``(examples,)``.
        whole: Where images that the model has seen were left out of a published or a run's own test
            split, the evaluation of all of that split. It is the one to set beside a paper's.

    >>> arrays = {"x": np.zeros((3, 12, 12), np.uint8), "y": ["dark", "dark", "light"]}
    >>> hj.load(stored_run).evaluate(arrays).confusion.tolist()
    [[2, 0], [1, 0]]
    """

    split: Split
    class_names: tuple[str, ...]
    scores: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    whole: "Evaluation | None" = None

    @property
    def predictions(self) -> np.ndarray:
        """Each example's best class, as a position in ``class_names``."""
        return self.scores.argmax(-1)

    @property
    def accuracy(self) -> float:
        """The share of examples whose best class is the true one."""
        return float(np.mean(self.predictions == self.split.labels))

    @property
    def recalls(self) -> np.ndarray:
        """The share of each class's examples that were found; NaN for a class that has none."""
        correct, totals = self._counts()
        with np.errstate(invalid="ignore"):
            return correct / totals

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have examples."""
        return float(np.nanmean(self.recalls))

    @property
    def top5_accuracy(self) -> float:
        """The share whose true class is among the best five."""
        rows = map(np.nan_to_num, self.scores)
        ranks = [
            np.count_nonzero(scores[:label] >= scores[label])  # Of equals, the first wins.
            + np.count_nonzero(scores[label:] > scores[label])
            for scores, label in zip(rows, self.split.labels, strict=True)
        ]
        return float(np.mean(np.less(ranks, 5)))

    @property
    def loss(self) -> float:
        """The mean loss."""
        return float(np.mean(self.losses, dtype=np.float64))

    @property
    def confusion(self) -> np.ndarray:
        """Counts ``(true class, predicted class)``."""
        counts = np.zeros((len(self.class_names),) * 2, np.int64)
        np.add.at(counts, (self.split.labels, self.predictions), 1)
        return counts

    def caution(self) -> str:
        """A warning if always naming the commonest class is about as accurate, or else empty."""
        correct, totals = self._counts()
        classes, lead = np.count_nonzero(totals), correct.sum() - totals.max()
        if classes < 2:
            return ""
        luck = 2 * math.sqrt(totals.max() * (1 - totals.max() / totals.sum()))
        if lead > 0 and (lead > luck or self.balanced_accuracy > 1.25 / classes):
            return ""
        return (
            f"An accuracy of {self.accuracy:.2%} is {'hardly' if lead > 0 else 'no'} better than "
            f"always naming the commonest class, {self.class_names[totals.argmax()]!r}. Balanced "
            f"accuracy is {self.balanced_accuracy:.2%}, where that gets {1 / classes:.2%}."
        )

    def summary(self) -> dict[str, Any]:
        """The figures as JSON values. One that is over no examples is None."""
        counts = zip(self.class_names, *(x.tolist() for x in self._counts()), strict=True)
        means = ("accuracy", "balanced_accuracy", "top5_accuracy", "loss")
        return {
            "data": self.split.description,
            "examples": len(self.split),
            **{name: getattr(self, name) if len(self.split) else None for name in means},
            "classes": {
                name: {"examples": total, "accuracy": correct / total if total else None}
                for name, correct, total in counts
            },
        } | ({"whole_split": self.whole.summary()} if self.whole else {})

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each class, the examples that were found, and all."""
        labels, classes = self.split.labels, len(self.class_names)
        found = labels[self.predictions == labels]
        return np.bincount(found, minlength=classes), np.bincount(labels, minlength=classes)


def evaluate(
    model: nn.Module,
    variables: Any,
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    feeder: devices.Feeder,
    batch_size: int,
) -> Evaluation:
    """Scores the feeder's split on all devices, which must hold ``variables``."""
    rows = devices.batch_rows(np.arange(len(feeder.split)), batch_size)
    losses = np.empty(len(feeder.split), np.float32)
    scores = np.empty((len(losses), len(class_names)), np.float32)
    running: collections.deque[tuple[np.ndarray, Any]] = collections.deque()

    def collect(leave: int) -> None:
        while len(running) > leave:
            chosen, results = running.popleft()
            for whole, part in zip((losses, scores), devices.gather(results), strict=True):
                whole[chosen[chosen >= 0]] = part[chosen >= 0]

    hidden = None if devices.is_leader() else True  # None shows it on a terminal alone.
    batches = tqdm(feeder.batches(rows), "Scoring", len(rows), leave=False, disable=hidden)
    for chosen, raw in zip(rows[:, 0], batches, strict=True):
        running.append((chosen, eval_step(model, preprocessing, len(class_names), variables, raw)))
        collect(_BATCHES_AHEAD)
    collect(0)
    return Evaluation(feeder.split, tuple(class_names), scores, losses)


def sheets(
    model: nn.Module, variables: Any, preprocessing: Preprocessing, classes: int, split: Split
) -> dict[str, Image.Image]:
    """For each of the model's pictures, such as reconstructions, some examples beside theirs."""

    @jax.jit
    def draw(variables: Any, raw: RawBatch) -> Any:
        batch = scored_batch(preprocessing, classes, raw)
        return classifier.apply_pictures(model, variables, batch)

    rows = np.linspace(0, len(split) - 1, _ROWS * _PAIRS_IN_A_ROW).astype(np.int32)
    (images,) = split.batches(rows[None])
    raw = RawBatch(*map(jax.numpy.asarray, (images, split.labels[rows], rows)))
    if not draw.eval_shape(variables, raw):
        return {}
    drawn = jax.device_get(draw(variables, raw))
    return {name: _sheet(images, x, preprocessing) for name, x in drawn.items()}


def as_image(pixels: np.ndarray) -> Image.Image:
    """The first three channels of uint8 ``(height, width, channels)``, or else the first."""
    return Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])


def _sheet(examples: np.ndarray, drawn: np.ndarray, preprocessing: Preprocessing) -> Image.Image:
    unscaled = dataclasses.replace(preprocessing, dtype="float32", value_ranges=())
    left = np.stack([as_picture(example, preprocessing) for example in examples])
    right = np.stack([as_picture(pixels, unscaled) for pixels in drawn])
    margins = [(0, 0), (2, 2), (2, 2), (0, 0)]
    pairs = np.pad(np.concatenate([left, right], 2), margins, constant_values=255)
    picture = as_image(np.vstack([np.hstack(list(row)) for row in np.split(pairs, _ROWS)]))
    zoom = -(-_LEAST_SIDE // left.shape[1])
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
