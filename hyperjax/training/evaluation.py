"""Runs a model on a split: every example's scores, and their figures."""

import collections
import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import numpy as np
from tqdm import tqdm

from hyperjax.data import Preprocessing, Split
from hyperjax.errors import UserError
from hyperjax.tasks import Task
from hyperjax.tasks.base import shares
from hyperjax.tasks.classification import counts
from hyperjax.training import devices
from hyperjax.training.steps import eval_step

_BATCHES_AHEAD = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """How a model did on a split. Each of its `metrics` is an attribute too, as ``accuracy`` is.

    Attributes:
        split: The examples and their targets.
        task: What the model has learnt.
        scores: ``(examples, classes)``: probabilities, the lengths of class capsules, or values.
            For masks and images, only the sums that `Task.keep` makes of them.
        losses: ``(examples,)``.
        whole: Where images that the model has seen were left out of a published or a run's own test
            split, the evaluation of all of that split. It is the one to set beside a paper's.

    >>> arrays = {"x": np.zeros((3, 12, 12), np.uint8), "y": ["dark", "dark", "light"]}
    >>> scored = hj.load(stored_run).evaluate(arrays)
    >>> scored.confusion.tolist(), scored.balanced_accuracy
    ([[2, 0], [1, 0]], 0.5)
    """

    split: Split
    task: Task = dataclasses.field(repr=False)
    scores: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    whole: "Evaluation | None" = None

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The task's figures and the loss. One that is over no examples, or not finite, is None."""
        names = self.task.declared
        if not len(self.losses):
            return dict.fromkeys(names)
        found = self.task.metrics(self.scores, self.split.targets) | {"loss": self.loss}
        if lacking := [name for name in names if name not in found]:
            raise UserError(f"{type(self.task).__name__}.metrics does not give {lacking[0]!r}.")
        return {name: float(x) if math.isfinite(x) else None for name, x in found.items()}

    def __getattr__(self, name: str) -> Any:
        task = vars(self).get("task")
        if task and name in (*task.minimise, *task.maximise):
            return self.metrics[name]
        raise AttributeError(f"This evaluation has no {name!r}.")

    @property
    def loss(self) -> float:
        """The mean loss."""
        return float(np.mean(self.losses, dtype=np.float64))

    @property
    def class_names(self) -> tuple[str, ...]:
        """The model's classes, or the names of its values."""
        return self.task.class_names

    @property
    def predictions(self) -> np.ndarray:
        """In classification, each example's best class, as a position in ``class_names``."""
        return self._class_scores.argmax(-1)

    @property
    def recalls(self) -> np.ndarray:
        """Likewise, the share of each class's examples that were found; NaN if it has none."""
        return shares(*counts(self._class_scores, self.split.labels))

    @property
    def confusion(self) -> np.ndarray:
        """Likewise, counts ``(true class, predicted class)``."""
        found = np.zeros((len(self.class_names),) * 2, np.int64)
        np.add.at(found, (self.split.labels, self.predictions), 1)
        return found

    @property
    def _class_scores(self) -> np.ndarray:
        if not self.task.ranks:
            raise TypeError(f"That is for classification. For {self.task.reads}, see .metrics.")
        return self.scores

    def caution(self) -> str:
        """A warning if a constant, such as the commonest class, does about as well, or empty."""
        return self.task.caution(self.scores, self.split.targets) if len(self.losses) else ""

    def summary(self) -> dict[str, Any]:
        """The figures as JSON values."""
        return {
            "data": self.split.description,
            "examples": len(self.split),
            **self.metrics,
            "classes": self.task.breakdown(self.scores, self.split.targets),
        } | ({"whole_split": self.whole.summary()} if self.whole else {})


def evaluate(
    model: nn.Module,
    variables: Any,
    preprocessing: Preprocessing,
    task: Task,
    feeder: devices.Feeder,
    batch_size: int,
) -> Evaluation:
    """Scores the feeder's split on all devices, which must hold ``variables``."""
    count, wholes = len(feeder.split), list[np.ndarray]()
    running: collections.deque[tuple[np.ndarray, Any]] = collections.deque()

    def collect(leave: int) -> None:
        while len(running) > leave:
            chosen, results = running.popleft()
            parts = devices.gather(results)
            wholes.extend(np.empty((count, *x.shape[1:]), x.dtype) for x in parts[len(wholes) :])
            for whole, part in zip(wholes, parts, strict=True):
                whole[chosen[chosen >= 0]] = part[chosen >= 0]

    hidden = None if devices.is_leader() else True  # None shows it on a terminal alone.
    with tqdm(desc="Scoring", total=count, leave=False, disable=hidden) as bar:
        for members in _by_bucket(feeder.split, preprocessing):
            rows = devices.batch_rows(members, batch_size)
            rows = np.where(rows < 0, np.int32(members[-1] - count), rows)  # Of the same bucket.
            for chosen, raw in zip(rows[:, 0], feeder.batches(rows), strict=True):
                running.append((chosen, eval_step(model, preprocessing, task, variables, raw)))
                collect(_BATCHES_AHEAD)
                bar.update(np.count_nonzero(chosen >= 0))
    collect(0)
    losses, kept = wholes
    return Evaluation(feeder.split, task, kept, losses)


def _by_bucket(split: Split, preprocessing: Preprocessing) -> list[np.ndarray]:
    """So a series gets the padding that it gets alone, whatever else is scored."""
    if split.lengths is None:
        return [np.arange(len(split))]
    buckets = preprocessing.bucket(split.lengths)
    return [np.flatnonzero(buckets == steps) for steps in np.unique(buckets)]
