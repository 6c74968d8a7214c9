"""A number, or several, for each example."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from hyperjax.tasks.base import Breakdown, Figures, Task, by_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS, _MOST_POINTS = 4, 2000


class Regression(Task):
    """The mean squared error of targets that are standardised on the training split.

    Scores and metrics are in the targets' own units. With several targets, each metric is the mean
    of theirs, and the standardised loss chooses the best epoch, since it weighs them alike.

    >>> targets = hj.data.Targets("regression", offset=(100.0,), scale=(10.0,))
    >>> hj.tasks.Regression().fitted(["height"], targets).scores(jnp.array([[0.5]])).tolist()
    [[105.0]]
    """

    minimise, maximise = ("mae", "rmse"), ("r2",)
    gives = "a value for each of class_names, in its own units"

    def encode(self, targets: jax.Array) -> jax.Array:
        return (targets - jnp.float32(self.targets.offset)) / jnp.float32(self.targets.scale)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.square(outputs - targets).mean(-1)

    def scores(self, outputs: jax.Array) -> jax.Array:
        return jnp.float32(self.targets.offset) + jnp.float32(self.targets.scale) * outputs

    def metrics(self, scores: np.ndarray, targets: np.ndarray) -> Figures:
        return {name: values.mean() for name, values in _errors(scores, targets).items()}

    def breakdown(self, scores: np.ndarray, targets: np.ndarray) -> Breakdown:
        return by_name(self.class_names, **_errors(scores, targets)) if len(scores) else {}

    def caution(self, scores: np.ndarray, targets: np.ndarray) -> str:
        r2 = _errors(scores, targets)["r2"].mean()
        if r2 > 0 or not np.ptp(targets, axis=0).any():
            return ""
        return f"An R² of {r2:.3g} is no better than always predicting the mean."

    def draw(self, figure: "Figure", scores: np.ndarray, targets: np.ndarray) -> None:
        """Predicted against true values."""
        names, step = self.class_names[:_MOST_PANELS], -(-len(scores) // _MOST_POINTS)
        figure.set_size_inches(3.4 * len(names), 3.3)
        for index, axes in enumerate(figure.subplots(1, len(names), squeeze=False)[0]):
            truth = targets[::step, index]
            axes.plot(truth, scores[::step, index], ".", markersize=3, alpha=0.5, rasterized=True)
            axes.plot(*2 * [(truth.min(), truth.max())], color="grey", linewidth=1)
            axes.set(xlabel="True", ylabel="Predicted")
            axes.set_title(names[index], parse_math=False)


def _errors(scores: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
    """For each target. R² of a constant is 1 if it is met exactly, and otherwise 0."""
    targets = targets.astype(np.float64)
    squares, varies = np.square(scores - targets).mean(0), np.ptp(targets, axis=0) > 0
    r2 = np.where(varies, 1 - squares / np.where(varies, targets.var(0), 1), squares == 0)
    return {"mae": np.abs(scores - targets).mean(0), "rmse": np.sqrt(squares), "r2": r2}
