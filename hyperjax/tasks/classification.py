"""One class for each example."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.data.examples import CLASSIFICATION
from hyperjax.tasks.base import Breakdown, Figures, Task, by_name, shares
from hyperjax.tasks.mixing import mixed

_LEAST_SCORE = 1e-30  # Its logarithm and its inverse are finite in float32.
_TOP = 5


class Classification(Task):
    """Cross-entropy. The scores are probabilities, and a prediction is a class's name.

    >>> task = hj.tasks.Classification().fitted(["cat", "dog"])
    >>> task.predictions(np.array([[0.2, 0.8]]))
    ['dog']
    """

    reads = CLASSIFICATION
    maximise = ("accuracy", "balanced_accuracy", "top5_accuracy")
    recipe_keys = ("class_weights", "label_smoothing", "mixup", "cutmix", "teacher")
    gives = "a probability, or a capsule's length, for each of class_names"
    noun, counted, ranks, columns = "class", "accuracy", True, ("Class", "Score")

    @property
    def monitor(self) -> str:  # type: ignore[override]
        return "balanced_accuracy" if self.recipe.class_weights else "accuracy"

    @property
    def shown(self) -> tuple[str, ...]:
        has_top = len(self.class_names) > _TOP
        return tuple(name for name in super().shown if has_top or name != "top5_accuracy")

    @property
    def recorded(self) -> tuple[str, ...]:
        return tuple(name for name in super().shown if name not in Classification.maximise[1:])

    @property
    def purpose(self) -> str:
        return f"in {len(self.class_names):,} classes"

    def encode(self, targets: jax.Array) -> jax.Array:
        return jax.nn.one_hot(targets, len(self.class_names), dtype=jnp.float32)

    as_scores = encode

    def training_examples(
        self, keys: jax.Array, inputs: jax.Array, targets: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array | float]:
        inputs, targets = mixed(keys, inputs, self.encode(targets), mask, self.recipe)
        weights: jax.Array | float = 1.0
        if set(self.recipe.class_weights) - {1.0}:
            # A loss is linear in its targets, so this weighs each class of a mixed example apart.
            weighted = targets * np.array(self.recipe.class_weights, np.float32)
            weights = weighted.sum(-1)
            targets = weighted / weighted.sum(-1, keepdims=True)
        if smoothing := self.recipe.label_smoothing:
            targets = (1 - smoothing) * targets + smoothing / len(self.class_names)
        return inputs, jnp.clip(targets, 0, 1), weights  # Rounding may overshoot.

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return -jnp.sum(targets * jax.nn.log_softmax(outputs), -1, where=targets > 0)

    def distilled(self, losses: jax.Array, scores: jax.Array, taught: jax.Array) -> jax.Array:
        """``losses``, blended with Hinton's T² · KL(teacher ‖ student) of the softened scores."""
        share, temperature = self.recipe.teacher_weight, self.recipe.teacher_temperature

        def softened(scores: jax.Array) -> jax.Array:
            logits = jnp.log(jnp.maximum(scores.astype(jnp.float32), _LEAST_SCORE))
            return jax.nn.log_softmax(logits / temperature)

        teacher = softened(taught)
        divergence = jnp.sum(jnp.exp(teacher) * (teacher - softened(scores)), -1)
        return (1 - share) * losses + share * temperature**2 * divergence

    def hits(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        return scores.argmax(-1) == targets

    def scores(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs)

    def metrics(self, scores: np.ndarray, targets: np.ndarray) -> Figures:
        correct, totals = counts(scores, targets)
        ranks = [
            np.count_nonzero(row[:label] >= row[label])  # Of equals, the first wins.
            + np.count_nonzero(row[label:] > row[label])
            for row, label in zip(_without_nan(scores), targets.tolist(), strict=True)
        ]
        return {
            "accuracy": correct.sum() / len(targets),
            "balanced_accuracy": np.nanmean(shares(correct, totals)),
            "top5_accuracy": np.mean(np.less(ranks, _TOP)),
        }

    def breakdown(self, scores: np.ndarray, targets: np.ndarray) -> Breakdown:
        correct, totals = counts(scores, targets)
        return by_name(self.class_names, examples=totals, accuracy=shares(correct, totals))

    def caution(self, scores: np.ndarray, targets: np.ndarray) -> str:
        correct, totals = counts(scores, targets)
        classes, lead = np.count_nonzero(totals), correct.sum() - totals.max()
        if classes < 2:
            return ""
        luck = 2 * math.sqrt(totals.max() * (1 - totals.max() / totals.sum()))
        accuracy, balanced = correct.sum() / len(targets), np.nanmean(shares(correct, totals))
        if lead > 0 and (lead > luck or balanced > 1.25 / classes):
            return ""
        return (
            f"An accuracy of {accuracy:.2%} is {'hardly' if lead > 0 else 'no'} better than "
            f"always naming the commonest class, {self.class_names[totals.argmax()]!r}. Balanced "
            f"accuracy is {balanced:.2%}, where that gets {1 / classes:.2%}."
        )

    def predictions(self, scores: np.ndarray) -> list[str]:
        return [self.class_names[best] for best in scores.argmax(-1)]

    def rows(self, scores: np.ndarray, top: int) -> list[list[str]]:
        return [[each["class"], f"{each['score']:.3f}"] for each in self.record(scores, top)["top"]]

    def record(self, scores: np.ndarray, top: int) -> dict[str, Any]:
        best = np.argsort(-scores, kind="stable")[:top]
        ranked = [{"class": self.class_names[i], "score": float(scores[i])} for i in best]
        return ranked[0] | {"top": ranked}


def counts(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the examples that were found, and all."""
    found, classes = labels[scores.argmax(-1) == labels], scores.shape[-1]
    return np.bincount(found, minlength=classes), np.bincount(labels, minlength=classes)


def _without_nan(scores: np.ndarray) -> np.ndarray:
    return np.nan_to_num(scores) if np.isnan(scores.sum()) else scores
