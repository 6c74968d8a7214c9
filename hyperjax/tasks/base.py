"""The questions that the trainer, evaluation, prediction and reports put to a task."""

import copy
import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from hyperjax import data
from hyperjax.data.examples import REGRESSION, SEGMENTATION
from hyperjax.models import classifier
from hyperjax.models.classifier import Batch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Figures = dict[str, float]
Breakdown = dict[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The config keys of these names, which change the targets of training alone."""

    class_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    teacher_weight: float = 0.5
    teacher_temperature: float = 2.0


class Task:
    """What a model is to learn: how targets are read, the loss, the metrics and a prediction.

    Subclass this, or the nearest of `hyperjax.tasks`, and pass an instance as ``task=``. Only
    `loss` must be written. As it stands, this class reads a row of numbers for each example, and
    leaves them in their own units.

    Attributes:
        reads: The built-in task whose targets this one takes.
        minimise: The metrics for which lower is better.
        maximise: Those for which higher is. `metrics` must give all of both.
        monitor: The one that chooses the best epoch, unless the config names another.
        recipe_keys: Which of ``class_weights``, ``label_smoothing``, ``mixup``, ``cutmix`` and
            ``teacher`` it takes. The others are refused.
        class_names: The names of the data's classes or values. The trainer sets this, ``targets``
            and ``recipe`` on its own copy.
        targets: What the data's targets are like.

    >>> class Median(hj.Task):
    ...     minimise = ("mae",)
    ...
    ...     def loss(self, outputs, targets):
    ...         return jnp.abs(outputs - targets).mean(-1)
    ...
    ...     def metrics(self, scores, targets):
    ...         return {"mae": np.abs(scores - targets).mean()}
    >>> Median().loss(jnp.array([[1.0], [5.0]]), jnp.array([[2.0], [2.0]])).tolist()
    [1.0, 3.0]
    """

    reads: ClassVar[str] = REGRESSION
    minimise: tuple[str, ...] = ()
    maximise: tuple[str, ...] = ()
    monitor: str = "loss"
    recipe_keys: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    targets: data.Targets = data.Targets(REGRESSION)
    recipe: Recipe = Recipe()

    noun: ClassVar[str] = "target"
    """What one of the ``class_names`` is."""
    counted: ClassVar[str] = ""
    """The metric that the share of `hits` in training is recorded as."""
    gives: ClassVar[str] = "the task's own scores"
    """What `scores` are, for an export's metadata."""
    ranks: ClassVar[bool] = False
    """Whether the best of its scores is an example's class."""
    columns: ClassVar[tuple[str, ...]] = ("Prediction",)
    """The headings of `rows`."""

    # Training.

    @property
    def num_outputs(self) -> int:
        """What a model gets as ``num_classes``: by default one for each of ``class_names``."""
        return len(self.class_names)

    def augment(
        self, keys: jax.Array, inputs: jax.Array, targets: jax.Array, options: data.Options
    ) -> tuple[jax.Array, jax.Array]:
        """`data.augment` of the inputs, and the stored targets that then hold."""
        if self.targets.are_dense:
            are_masks = self.reads == SEGMENTATION
            targets = data.augment_targets(keys, targets, options, are_masks=are_masks)
        return data.augment(keys, inputs, options), targets

    def encode(self, targets: jax.Array) -> jax.Array:
        """A batch of stored targets, as `loss` is to get them."""
        return targets.astype(jnp.float32)

    def training_examples(
        self, keys: jax.Array, inputs: jax.Array, targets: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array | float]:
        """The inputs, the encoded targets and the weight of each loss, under the ``recipe``.

        ``keys`` holds a key for each example. Those where ``mask`` is false must come last.
        """
        return inputs, self.encode(targets), 1.0

    def loss(self, outputs: Any, targets: jax.Array) -> jax.Array:
        """One loss an example, from whatever the model returns and the encoded targets."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(outputs, targets).")

    def distilled(self, losses: jax.Array, scores: jax.Array, taught: jax.Array) -> jax.Array:
        """``losses``, blended with the distance from a teacher's scores."""
        raise NotImplementedError(f"{type(self).__name__} has no method distilled.")

    def hits(self, scores: jax.Array, targets: jax.Array) -> jax.Array:
        """Which examples of a training batch are right. See ``counted``."""
        return jnp.zeros(len(targets), bool)

    def class_counts(self, split: data.Split) -> np.ndarray:
        """How much of the split each class has, for ``class_weights=balanced``."""
        return np.bincount(split.labels, minlength=len(self.class_names))

    @property
    def purpose(self) -> str:
        """The end of "Training a model on some images ..."."""
        count = len(self.class_names)
        return f"for {self.reads}, with {count:,} output{'s' * (count > 1)}"

    # Evaluation.

    def scores(self, outputs: Any) -> jax.Array:
        """What the model's outputs say, in the data's own units. An export computes these."""
        return outputs

    def as_scores(self, targets: jax.Array) -> jax.Array:
        """Stored targets as the scores that would be perfect."""
        return targets.astype(jnp.float32)

    def keep(self, scores: jax.Array, truth: jax.Array) -> jax.Array:
        """What `metrics` needs of each example, given `as_scores` of its target.

        Scores for every pixel of a split would not fit in memory, so those tasks keep sums.
        """
        return scores

    def metrics(self, scores: np.ndarray, targets: np.ndarray) -> Figures:
        """A split's figures, from all that was kept and from `data.Split.targets`."""
        return {}

    def breakdown(self, scores: np.ndarray, targets: np.ndarray) -> Breakdown:
        """Figures for each of the ``class_names``."""
        return {}

    def caution(self, scores: np.ndarray, targets: np.ndarray) -> str:
        """A warning if a constant would do about as well, or else empty."""
        return ""

    @property
    def declared(self) -> tuple[str, ...]:
        """The metrics that every evaluation has, and that can choose the best epoch."""
        return tuple(dict.fromkeys([*self.minimise, *self.maximise, "loss"]))

    @property
    def shown(self) -> tuple[str, ...]:
        """The metrics that a result is stated in. The first is its headline."""
        return self.minimise + self.maximise or ("loss",)

    @property
    def recorded(self) -> tuple[str, ...]:
        """The metrics of each epoch, and of each run in a comparison."""
        return self.shown

    # Prediction, and pictures.

    def predictions(self, scores: np.ndarray) -> Any:
        """What `predict` gives for a batch of scores: a list, or an array."""
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def show(self, scores: np.ndarray) -> str | np.ndarray:
        """One example's scores, or its truth, as text or as a picture in uint8."""
        values = [f"{value:.4g}" for value in scores.ravel().tolist()]
        if len(values) != len(self.class_names) or len(values) == 1:
            return ", ".join(values)
        return ", ".join(map("{} {}".format, self.class_names, values))

    def draw(self, figure: "Figure", scores: np.ndarray, targets: np.ndarray) -> None:
        """Draws any chart of a whole split, for its report."""

    def rows(self, scores: np.ndarray, top: int) -> list[list[str]]:
        """What ``hyperjax predict`` prints for one example."""
        return [[str(self.show(scores))]]

    def record(self, scores: np.ndarray, top: int) -> dict[str, Any]:
        """Likewise, with ``--json``."""
        (prediction,) = self.predictions(scores[None])
        return {"prediction": np.asarray(prediction).tolist(), "scores": scores.tolist()}

    # The way to a model. A subclass leaves these alone.

    def fitted(
        self,
        class_names: Sequence[str],
        targets: data.Targets | None = None,
        recipe: Recipe | None = None,
    ) -> Self:
        """A copy that knows its data."""
        task, targets = copy.copy(self), targets or data.Targets(self.reads)
        vars(task).update(
            class_names=tuple(class_names), targets=targets, recipe=recipe or Recipe()
        )
        return task

    def scores_of(
        self, model: nn.Module, images: jax.Array, lengths: jax.Array | None = None
    ) -> jax.Array:
        """For the ``method`` of a bound model. One that brings its own ``scores`` keeps them."""
        if classifier.brings(model, "scores"):
            return classifier.own_scores(model, images, lengths)
        return self.scores(
            self._checked(classifier.outputs_of(model, images, False, lengths), images)
        )

    def losses_of(self, model: nn.Module, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        """Likewise, each example's loss and the scores."""
        if classifier.brings(model, "losses"):
            return model.losses(batch, train)
        outputs = classifier.outputs_of(model, batch.images, train, batch.lengths, batch.mask)
        outputs = self._checked(outputs, batch.images)
        assert batch.targets is not None
        return self.loss(outputs, batch.targets), self.scores(outputs)

    def apply_scores(
        self, model: nn.Module, variables: Any, images: jax.Array, lengths: jax.Array | None = None
    ) -> Any:
        """`scores_of`, with the random streams of evaluation."""
        streams = classifier.streams()
        return model.apply(variables, images, lengths, method=self.scores_of, rngs=streams)

    def apply_losses(
        self,
        model: nn.Module,
        variables: Any,
        batch: Batch,
        train: bool,
        key: jax.Array | None = None,
    ) -> Any:
        """``((losses, scores), state)``. In training, ``state`` is all but "params"."""
        mutable = [name for name in variables if train and name != "params"]
        streams = classifier.streams(key)
        return model.apply(
            variables, batch, train, method=self.losses_of, rngs=streams, mutable=mutable
        )

    def overrides(self, method: str) -> bool:
        """Whether a user's subclass has written that method."""
        return not getattr(type(self), method).__module__.startswith("hyperjax.")

    def _checked(self, outputs: Any, images: jax.Array) -> Any:
        """Broadcasting would hide a wrong shape from a loss. A user's own may take anything."""
        if self.overrides("loss"):
            return outputs
        sides = images.shape[1:-1] if self.targets.are_dense else ()
        wanted = (images.shape[0], *sides, self.num_outputs)
        if (found := getattr(outputs, "shape", type(outputs).__name__)) != wanted:
            raise ValueError(
                f"For {self.reads}, a model must return logits or values. They must be "
                f"{wanted}; got {found}."
            )
        return outputs

    def __init_subclass__(cls) -> None:
        # Compiled code is looked up by its task, so a dataclass must not compare its fields alone.
        cls.__eq__, cls.__hash__ = Task.__eq__, Task.__hash__  # type: ignore[method-assign]

    def __eq__(self, other: object) -> bool:
        if type(self) is not type(other) or vars(self).keys() != vars(other).keys():
            return False
        pairs = ((value, vars(other)[name]) for name, value in vars(self).items())
        # An array is unhashable, and counts as equal only to itself.
        return all(
            a is b or (type(a) is type(b) and isinstance(a, Hashable) and a == b) for a, b in pairs
        )

    def __hash__(self) -> int:
        return hash((type(self), self.class_names))


def shares(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """NaN where the whole is 0."""
    with np.errstate(invalid="ignore"):
        return parts / wholes


def mean_of_known(values: np.ndarray) -> float:
    return float(np.nanmean(values)) if np.isfinite(values).any() else 0.0


def by_name(names: Sequence[str], **columns: np.ndarray) -> Breakdown:
    """As JSON values. NaN is None."""
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return {
        name: {key: x if np.isfinite(x) else None for key, x in zip(columns, row, strict=True)}
        for name, row in zip(names, rows, strict=True)
    }
