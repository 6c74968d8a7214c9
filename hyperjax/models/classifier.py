"""The seam between a model and all that trains or uses it.

A `Classifier` says what its loss, scores and pictures are. Any other module returns logits. The
functions here treat both alike: `scores_of` and `losses_of` as the ``method`` of a bound model, and
the ``apply_`` ones given its variables.
"""

import dataclasses
import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from flax.typing import Dtype, PrecisionLike

from hyperjax import walk
from hyperjax.checks import checked_one_hot, nan_unless
from hyperjax.layers.rules import unboxed


class Batch(NamedTuple):
    """Examples, ready for a model.

    Attributes:
        images: The input, normalised.
        labels: Class numbers. For a mixed example, the class with the larger share.
        pixels: The input in [0, 1], which a decoder should give back.
        mask: False for examples that only pad the batch; None where there are none.
        targets: ``(batch, classes)``: each class's share, after mixing and label smoothing.

    The trainer fills in every field.

    >>> images = jnp.ones((2, 8, 8, 3))
    >>> hj.Batch(images, jnp.array([0, 1]), images).mask is None
    True
    """

    images: jax.Array
    labels: jax.Array
    pixels: jax.Array
    mask: jax.Array | None = None
    targets: jax.Array | None = None


class Classifier(nn.Module):
    """A model that may bring its own loss, scores and pictures.

    A method that is not overridden takes ``self(x, train=...)`` for logits. It is up to a subclass
    to pass the attributes on to its layers.

    Attributes:
        num_classes: How many classes there are.
        dtype: The type of the activations. Statistics, routing and the loss stay in float32.
        param_dtype: The type of the parameters.
        precision: The precision of every product, as in `jax.lax`. "highest" keeps a GPU from
            rounding float32 to TF32.
        axis_name: The mapped axis that batch norm spans, under `jax.pmap` or `jax.vmap`.
        method: "auto", or the backend that every layer is to take.
        remat: Whether to recompute activations in the backward pass, to save memory.

    >>> import flax.linen as nn
    >>> class Squares(hj.Classifier):
    ...     @nn.compact
    ...     def scores(self, images):
    ...         return nn.sigmoid(nn.Dense(self.num_classes)(images.mean((1, 2))))
    ...
    ...     def losses(self, batch, train):
    ...         scores = self.scores(batch.images)
    ...         return jnp.square(scores - batch.targets).sum(-1), scores
    >>> images = jnp.ones((2, 8, 8, 1))
    >>> Squares(3).init_with_output(jax.random.key(0), images, method="scores")[0].shape
    (2, 3)
    """

    num_classes: int
    _: dataclasses.KW_ONLY
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    axis_name: str | None = None
    method: str = "auto"
    remat: bool = False

    def scores(self, images: jax.Array) -> jax.Array:
        """``(batch, classes)`` in [0, 1]; the highest is the prediction."""
        return nn.softmax(_logits(self, images, False))

    def losses(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        """One loss an example, and the scores."""
        return cross_entropy(self, _logits(self, batch.images, train), batch)

    def pictures(self, batch: Batch) -> dict[str, jax.Array]:
        """Arrays like ``batch.pixels``, by name. A run and its report show them beside those."""
        return {}


def scores_of(model: nn.Module, images: jax.Array) -> jax.Array:
    if isinstance(model, Classifier):
        return model.scores(images)
    return nn.softmax(_logits(model, images, False))


def losses_of(model: nn.Module, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
    if isinstance(model, Classifier):
        return model.losses(batch, train)
    return cross_entropy(model, _logits(model, batch.images, train), batch)


def cross_entropy(model: nn.Module, logits: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Each example's loss, and the probabilities."""
    logits, name = logits.astype(jnp.float32), type(model).__name__
    present, valid = checked_one_hot(name, batch.labels, logits.shape[-1])
    targets = present if batch.targets is None else batch.targets
    if targets.shape != logits.shape:
        raise ValueError(f"The logits must be {targets.shape}; got {logits.shape}.")
    losses = -jnp.sum(targets * nn.log_softmax(logits), -1, where=targets > 0)
    return nan_unless(valid, losses), nn.softmax(logits)


def streams(key: jax.Array | None = None) -> dict[str, jax.Array]:
    """A model's random streams; without a key, the fixed ones of evaluation.

    Flax draws a stream of any other name from "params".
    """
    key = jax.random.key(0) if key is None else key
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def apply_scores(model: nn.Module, variables: Any, images: jax.Array) -> Any:
    """`scores_of`, with the random streams of evaluation."""
    return model.apply(variables, images, method=scores_of, rngs=streams())


def apply_losses(
    model: nn.Module, variables: Any, batch: Batch, train: bool, key: jax.Array | None = None
) -> Any:
    """``((losses, scores), state)``. In training, ``state`` is every collection but "params"."""
    mutable = [name for name in variables if train and name != "params"]
    return model.apply(
        variables, batch, train, method=losses_of, rngs=streams(key), mutable=mutable
    )


def apply_pictures(model: nn.Module, variables: Any, batch: Batch) -> Any:
    if not isinstance(model, Classifier):
        return {}
    return model.apply(variables, batch, method="pictures", rngs=streams())


def blank_batch(shape: tuple[int, ...], count: int = 1) -> Batch:
    images = jnp.zeros((count, *shape), jnp.float32)
    return Batch(images, jnp.zeros(count, jnp.int32), images, jnp.ones(count, bool))


def example_batch(model: nn.Module, shape: tuple[int, ...]) -> Batch:
    """One blank example, with all that the loss of ``model`` may read."""
    batch = blank_batch(shape)
    if isinstance(model, Classifier):
        return batch._replace(targets=nn.one_hot(batch.labels, model.num_classes))
    return batch


def initial_variables(
    model: nn.Module, key: jax.Array, shape: tuple[int, ...], train: bool = False
) -> dict[str, Any]:
    """The variables that a run carries from step to step, for examples of ``shape``."""
    batch = example_batch(model, shape)
    variables = unboxed(model.init(streams(key), batch, train, method=losses_of))
    # What `sow` collects is a tuple that grows with every call: an output, and no state.
    kept = {
        name: collection
        for name, collection in variables.items()
        if not any(isinstance(value, tuple) for value in flatten_dict(collection).values())
    }
    # A checkpoint keeps no weak types.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), kept)


def walk_classifier(model: nn.Module, shape: tuple[int, ...], train: bool = False) -> walk.Walk:
    """The modules and the variables' shapes, for one example of ``shape``."""
    return walk.of_linen(lambda key: initial_variables(model, key, shape, train))


def _logits(model: Any, images: jax.Array, train: bool) -> jax.Array:
    takes_only_images = len(inspect.signature(model.__call__).parameters) == 1
    logits = model(images) if takes_only_images else model(images, train=train)
    if not isinstance(logits, jax.Array) or logits.ndim != 2:
        found = getattr(logits, "shape", type(logits).__name__)
        raise ValueError(f"A model must return logits (batch, classes); got {found}.")
    return logits.astype(jnp.float32)
