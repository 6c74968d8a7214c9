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


class Confusion(NamedTuple):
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
    images = [example for (example,) in split.batches(worst[:, None])]

    def mistake(row: int, pixels: np.ndarray) -> Mistake:
        truth, guess, scores = split.labels[row], guesses[row], scored.scores[row].tolist()
        classes = names[truth], scores[truth], names[guess], scores[guess]
        return Mistake(split.name(row), pixels, *classes)

    return list(map(mistake, worst, images))


def commonest_confusions(scored: Evaluation, most: int) -> list[Confusion]:
    """The largest counts off the confusion matrix's diagonal."""
    names, labels, guesses = scored.class_names, scored.split.labels, scored.predictions
    wrong = np.stack([labels, guesses], 1)[labels != guesses]
    pairs, times = np.unique(wrong, axis=0, return_counts=True)
    commonest, examples = np.argsort(-times, kind="stable")[:most], np.bincount(labels)
    return [
        Confusion(names[truth], names[guess], int(count), int(examples[truth]))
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
