"""The training state and the jitted steps. They run on as many devices as their inputs span."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import unflatten_dict
from jax import lax

from hyperjax import data
from hyperjax.models import classifier
from hyperjax.models.classifier import Batch
from hyperjax.training import optimisation
from hyperjax.training.recipe import Recipe, distilled, examples
from hyperjax.weights import freezing

_PURPOSES = ("parameters", "augmentation", "mixing", "model")  # Stored runs depend on the order.
_AVERAGED = ("params", "batch_stats")


class RawBatch(NamedTuple):
    """A split's examples, their labels, and their rows in it. A negative row only pads."""

    images: jax.Array
    labels: jax.Array
    rows: jax.Array


class Totals(NamedTuple):
    """Sums over examples."""

    loss: jax.Array
    correct: jax.Array
    examples: jax.Array

    @classmethod
    def zeros(cls) -> "Totals":
        return cls(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


class State(NamedTuple):
    """All that a step changes. The totals of the epoch so far are here so that they resume too.

    ``average`` holds that of some of the variables, or nothing in a run without ``ema``.
    """

    step: jax.Array
    variables: dict[str, Any]
    optimiser: optax.OptState
    totals: Totals
    average: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """A trained model. It is an argument of the step, so that its weights are not compiled in."""

    variables: dict[str, Any]
    model: nn.Module = dataclasses.field(metadata={"static": True})
    preprocessing: data.Preprocessing = dataclasses.field(metadata={"static": True})

    def scores(self, values: jax.Array) -> Any:
        inputs, rngs = self.preprocessing.normalise(values), classifier.streams()
        return self.model.apply(self.variables, inputs, method=classifier.scores_of, rngs=rngs)


def variables_to_use(
    variables: dict[str, Any], optimiser: Any, average: dict[str, Any]
) -> dict[str, Any]:
    """What is scored and shipped: any moving average, or else the optimiser's iterate."""
    iterate = optimisation.evaluation_params(variables["params"], optimiser)
    variables = variables | {"params": freezing.overlaid(variables["params"], iterate)}
    latest = {name: variables[name] for name in average}
    return variables | jax.tree.map(lambda mean, x: mean.astype(x.dtype), average, latest)


def initial_state(
    model: nn.Module,
    optimiser: optax.GradientTransformation,
    recipe: Recipe,
    shape: tuple[int, ...],
    seed: Any,
    given: dict[str, Any] | None = None,
) -> State:
    """The state before the first step, for examples of ``shape``, with any ``given`` variables."""
    variables = classifier.initial_variables(model, _key(seed, "parameters"), shape)
    variables = freezing.overlaid(variables, given or {})
    optimiser_state = optimiser.init(freezing.trainable(variables["params"], recipe.freeze))
    averaged = {name: variables[name] for name in _AVERAGED if recipe.ema and name in variables}
    # In 16 bits, a small share of a small change would round to nothing.
    average = jax.tree.map(lambda x: jnp.array(x, jnp.promote_types(x.dtype, "float32")), averaged)
    return State(jnp.zeros((), jnp.int32), variables, optimiser_state, Totals.zeros(), average)


def _key(seed: Any, purpose: str) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), _PURPOSES.index(purpose))


def _averaged(state: State, variables: dict[str, Any], decay: float) -> dict[str, Any]:
    """The mean of the steps so far, each weighing ``decay`` times the next. The start has none."""
    if not decay:
        return {}
    rate = (1 - decay) / -jnp.expm1((state.step + 1) * math.log(decay))
    latest = {name: variables[name] for name in state.average}
    return jax.tree.map(lambda mean, x: mean - rate * (mean - x), state.average, latest)


def make_train_step(
    model: nn.Module,
    optimiser: optax.GradientTransformation,
    recipe: Recipe,
    preprocessing: data.Preprocessing,
    options: data.Options,
) -> jax.stages.Wrapped:
    """``(state, raw, seed, teacher=None) → (state, mean loss)``, with the state donated.

    The arrays of ``raw`` are ``(parts, examples, ...)``. Gradients are summed over the parts.
    """

    def part_totals(
        variables: Any, raw: RawBatch, keys: dict[str, Any], teacher: Teacher | None
    ) -> tuple[Any, Totals]:
        """The variables other than the parameters, as the part leaves them, and its sums."""

        def for_each_row(purpose: str) -> jax.Array:
            # This makes what is drawn independent of how the batch is laid out.
            return jax.vmap(functools.partial(jax.random.fold_in, keys[purpose]))(raw.rows)

        mask = raw.rows >= 0
        values = preprocessing.as_values(raw.images)
        values = data.augment(for_each_row("augmentation"), values, options)
        values, targets, weights = examples(
            recipe, for_each_row("mixing"), values, raw.labels, mask
        )
        batch = _batch(preprocessing, raw, values, targets)
        frozen = freezing.frozen_statistics(variables, recipe.freeze)
        with freezing.using_statistics(frozen):
            (losses, scores), others = model.apply(
                variables,
                batch,
                True,
                method=classifier.losses_of,
                rngs=classifier.streams(jax.random.fold_in(keys["model"], raw.rows[0])),
                mutable=[name for name in variables if name != "params"],
            )
        others = freezing.overlaid(others, {"batch_stats": unflatten_dict(frozen)})
        losses = losses.astype(jnp.float32)
        if teacher:
            losses = distilled(recipe, losses, scores, teacher.scores(values))
        loss = jnp.sum(weights * losses, where=mask)
        correct = mask & (scores.argmax(-1) == raw.labels)
        return others, Totals(loss, correct.sum(dtype="int32"), mask.sum(dtype="int32"))

    def step(
        state: State, raw: RawBatch, seed: Any, teacher: Teacher | None = None
    ) -> tuple[State, jax.Array]:
        before = dict(state.variables)
        params = before.pop("params")
        trainable = freezing.trainable(params, recipe.freeze)
        keys = {name: jax.random.fold_in(_key(seed, name), state.step) for name in _PURPOSES}
        count = jnp.sum(raw.rows >= 0)

        def part_loss(trainable: Any, others: Any, part: RawBatch) -> tuple[jax.Array, Any]:
            variables = {"params": freezing.overlaid(params, trainable), **others}
            others, totals = part_totals(variables, part, keys, teacher)
            return totals.loss / count, (others, totals)

        def one_part(others: Any, part: RawBatch) -> tuple[Any, tuple[Any, Totals]]:
            gradients, (others, totals) = jax.grad(part_loss, has_aux=True)(trainable, others, part)
            return others, (gradients, totals)

        def add_part(carry: Any, part: RawBatch) -> tuple[Any, None]:
            others, more = one_part(carry[0], part)
            return (others, optax.tree.add(carry[1], more)), None

        def loss_of(trainable: Any) -> jax.Array:
            parts = map(RawBatch, *raw)
            return jnp.stack([part_loss(trainable, before, part)[0] for part in parts]).sum()

        first = RawBatch(*(x[0] for x in raw))
        if len(raw.rows) == 1:
            # Inside any scan, XLA's CPU convolution takes 15 times as long for a kernel's gradient.
            others, (gradients, totals) = one_part(before, first)
        else:
            start = before, (optax.tree.zeros_like(trainable), Totals.zeros())
            (others, (gradients, totals)), _ = lax.scan(add_part, start, raw)
        loss = totals.loss / count
        updates, optimiser_state = optimisation.update(
            optimiser, gradients, state.optimiser, trainable, loss, loss_of
        )
        trained = optax.apply_updates(trainable, updates)
        variables = {"params": freezing.overlaid(params, trained), **others}
        iterate = optimisation.evaluation_params(trained, optimiser_state)
        if iterate and "batch_stats" in others:
            # Running statistics must be those of the weights that are scored.
            _, (at_iterate, _) = part_loss(freezing.overlaid(trained, iterate), before, first)
            variables["batch_stats"] = at_iterate["batch_stats"]
        epoch_totals = optax.tree.add(state.totals, totals)
        average = _averaged(state, variables_to_use(variables, optimiser_state, {}), recipe.ema)
        state = State(state.step + 1, variables, optimiser_state, epoch_totals, average)
        return state, loss

    return jax.jit(step, donate_argnums=0)


def several_a_call(step: jax.stages.Wrapped, parts: int) -> jax.stages.Wrapped:
    """``step`` for each ``parts`` rows of ``raw`` in turn, giving a loss for each."""

    def steps(state: State, raw: RawBatch, *constants: Any) -> tuple[State, jax.Array]:
        batches = RawBatch(*(x.reshape(-1, parts, *x.shape[1:]) for x in raw))
        return lax.scan(lambda *given: step(*given, *constants), state, batches)

    return jax.jit(steps, donate_argnums=0)


@functools.partial(jax.jit, static_argnames=("model", "preprocessing", "classes"))
def eval_step(
    model: nn.Module, preprocessing: data.Preprocessing, classes: int, variables: Any, raw: RawBatch
) -> Any:
    """Each example's loss and scores. The arrays of ``raw`` are ``(1, examples, ...)``."""
    batch = scored_batch(preprocessing, classes, RawBatch(*(x[0] for x in raw)))
    rngs = classifier.streams()
    results = model.apply(variables, batch, False, method=classifier.losses_of, rngs=rngs)
    return optax.tree.cast(results, jnp.float32)


def scored_batch(preprocessing: data.Preprocessing, classes: int, raw: RawBatch) -> Batch:
    """Examples as evaluation gives them to a model."""
    targets = nn.one_hot(raw.labels, classes, dtype=jnp.float32)
    return _batch(preprocessing, raw, preprocessing.as_values(raw.images), targets)


def _batch(
    preprocessing: data.Preprocessing, raw: RawBatch, values: jax.Array, targets: jax.Array
) -> Batch:
    inputs, pixels = preprocessing.normalise(values), preprocessing.as_pixels(values)
    return Batch(inputs, raw.labels, pixels, raw.rows >= 0, targets)
