"""Where a model goes wrong on a split."""

from typing import NamedTuple

import numpy as np

from hyperjax.training.evaluation import Evaluation


class Mistake(NamedTuple):
    """An example in the wrong class, with the scores of both classes."""

    name: str
    pixels: np.ndarray
    truth: str
    truth_score: float
    guess: str
    guess_score: float


class Mixup(NamedTuple):
    """``times`` of the ``examples`` of ``truth`` were taken for ``guess``."""

    truth: str
    guess: str
    times: int
    examples: int


def worst_mistakes(scored: Evaluation, most: int) -> list[Mistake]:
    """Those where the wrong class leads the true one by the most."""
    split, names, guesses = scored.split, scored.class_names, scored.predictions
    wrong = np.flatnonzero(guesses != split.labels)
    lead = scored.scores[wrong, guesses[wrong]] - scored.scores[wrong, split.labels[wrong]]
    worst = wrong[np.argsort(-lead, kind="stable")[:most]]
    if not len(worst):
        return []
    (images,) = split.batches(worst[None])
    return [
        Mistake(
            split.name(row),
            pixels,
            *(names[truth], float(scored.scores[row, truth])),
            *(names[guess], float(scored.scores[row, guess])),
        )
        for row, pixels, truth, guess in zip(
            worst, images, split.labels[worst], guesses[worst], strict=True
        )
    ]


def commonest_mixups(scored: Evaluation, most: int) -> list[Mixup]:
    """The largest counts off the confusion matrix's diagonal."""
    names, labels, guesses = scored.class_names, scored.split.labels, scored.predictions
    wrong = np.stack([labels, guesses], 1)[labels != guesses]
    pairs, times = np.unique(wrong, axis=0, return_counts=True)
    commonest, examples = np.argsort(-times, kind="stable")[:most], np.bincount(labels)
    return [
        Mixup(names[truth], names[guess], int(count), int(examples[truth]))
        for (truth, guess), count in zip(pairs[commonest], times[commonest], strict=True)
    ]


def pooled_confusion(scored: Evaluation, most: int) -> np.ndarray:
    """The confusion matrix. Beyond ``most`` classes, neighbours share a row and a column."""
    classes = len(scored.class_names)
    side = min(classes, most)
    row_of = np.arange(classes) * side // classes
    counts = np.zeros((side, side), np.int64)
    np.add.at(counts, (row_of[scored.split.labels], row_of[scored.predictions]), 1)
    return counts
