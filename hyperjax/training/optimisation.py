"""Optimisers and learning-rate schedules, from ``config.optimiser`` and ``config.schedule``."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict

from hyperjax.errors import UserError
from hyperjax.weights.patterns import Place, matches, named_leaves

Options: TypeAlias = Mapping[str, Any]
Optimiser: TypeAlias = optax.GradientTransformation
_Whole: TypeAlias = Optimiser | optax.MultiSteps
OptimiserLike: TypeAlias = _Whole | Callable[[optax.Schedule], _Whole]
OWN = "own"  # The name that a work folder stores for what a Python caller brought.


def _decaying(options: Options) -> Callable[[Any], Any] | None:
    def decays(place: Any, _: jax.Array) -> bool:
        return not matches(place, options["no_decay"])

    return functools.partial(path_aware_map, decays) if options["no_decay"] else None


def _after_decay(options: Options, update: Optimiser) -> Optimiser:
    """The papers' weight decay, which is added to the gradient."""
    decay = optax.add_decayed_weights(options["weight_decay"], _decaying(options))
    return optax.chain(decay, update)


def _adam(rate: optax.Schedule, options: Options) -> Optimiser:
    return _after_decay(options, optax.adam(rate, b1=options["momentum"]))


def _adamw(rate: optax.Schedule, options: Options) -> Optimiser:
    decay, mask = options["weight_decay"], _decaying(options)
    return optax.adamw(rate, b1=options["momentum"], weight_decay=decay, mask=mask)


def _sgd(rate: optax.Schedule, options: Options) -> Optimiser:
    return _after_decay(options, optax.sgd(rate, options["momentum"], nesterov=True))


def _staircase(peak: float, steps: float, options: Options) -> optax.Schedule:
    def rate(step: Any) -> jax.Array:
        # Half a step keeps rounding from moving the edge of a stair.
        share = options["decay"] ** jnp.floor((step + 0.5) * (options["stairs"] / steps))
        return peak * jnp.maximum(share, options["floor"])

    return rate


OPTIMISERS = {"adam": _adam, "adamw": _adamw, "sgd": _sgd}
# What follows the warm-up, from the peak, the steps that are left and `config.schedule`.
SCHEDULES: dict[str, Callable[[float, Any, Options], optax.Schedule]] = {
    "cosine": lambda peak, steps, _: optax.cosine_decay_schedule(peak, steps),
    "staircase": _staircase,
    "linear": lambda peak, steps, _: optax.linear_schedule(peak, 0, steps),
    "constant": lambda peak, steps, _: optax.constant_schedule(peak),
}


class OwnOptax(NamedTuple):
    """What a Python caller brings in place of a row of either table."""

    optimiser: OptimiserLike | None = None
    schedule: optax.Schedule | None = None

    def overrides(self) -> dict[str, str]:
        return {f"{key}.name": OWN for key, value in self._asdict().items() if value is not None}

    def check(self, config: Options) -> None:
        for key, value in self._asdict().items():
            if value is None and config[key]["name"] == OWN:
                raise UserError(f"{key}.name={OWN} needs hj.train(..., {key}=...), in Python.")
        is_whole = isinstance(self.optimiser, _Whole)
        if not (is_whole or self.optimiser is None or callable(self.optimiser)):
            raise UserError(f"optimiser= takes one of Optax's; got {self.optimiser!r}.")
        if self.schedule is not None and not callable(self.schedule):
            raise UserError(f"schedule= takes a function of the step; got {self.schedule!r}.")
        if self.schedule is not None and is_whole:
            raise UserError(
                "That optimiser already has its learning rate. Give the schedule to it, or give a "
                "function of the schedule, as in optimiser=optax.lion."
            )


_NONE = OwnOptax()


def make_schedule(config: Options, total_steps: int, own: OwnOptax = _NONE) -> optax.Schedule:
    """A linear warm-up, then a decay. Both stretch with ``total_steps``.

    However short the run, a warm-up is no steeper than one of ``least_warmup_steps``.
    """
    if own.schedule is not None:
        return own.schedule
    peak, options = config["optimiser"]["learning_rate"], config["schedule"]
    # As floats, since a run that `patience` ends may be given more steps than int32 holds.
    warmup: Any = float(round(options["warmup_fraction"] * total_steps))
    decay = SCHEDULES[options["name"]](peak, max(total_steps - warmup, 1.0), options)

    def ramp(steps: float) -> optax.Schedule:
        return lambda step: peak * (step + 1) / max(steps, 1)

    stretched = optax.join_schedules([ramp(warmup), decay], [warmup])
    steepest = ramp(options["least_warmup_steps"] if options["warmup_fraction"] else 0)
    return lambda step: jnp.minimum(stretched(step), steepest(step))


def make_optimiser(config: Options, total_steps: int, own: OwnOptax = _NONE) -> Optimiser:
    options, schedule = config["optimiser"], make_schedule(config, total_steps, own)
    if own.optimiser is None:
        optimiser = OPTIMISERS[options["name"]](schedule, options)
    else:
        given = own.optimiser(schedule) if callable(own.optimiser) else own.optimiser
        if not isinstance(given, _Whole):
            raise UserError(f"optimiser= must return one of Optax's; got {given!r}.")
        is_wrapper = isinstance(given, optax.MultiSteps)
        optimiser = (
            optax.GradientTransformationExtraArgs(given.init, given.update) if is_wrapper else given
        )
    if not options["clip_norm"]:
        return optimiser  # Not in a chain, which would rename the state in a checkpoint.
    return optax.chain(optax.clip_by_global_norm(options["clip_norm"]), optimiser)


def update(
    optimiser: Optimiser,
    gradients: Any,
    state: optax.OptState,
    params: Any,
    loss: jax.Array,
    loss_of: Callable[[Any], jax.Array],
) -> tuple[Any, optax.OptState]:
    """``optimiser.update``. Some optimisers ask for the loss, or search along it."""

    def value_fn(params: Any, obj_fn: Any = None) -> jax.Array:
        return loss_of(params)  # A line search passes on the extras that it does not know.

    extras = {"value": loss, "grad": gradients, "value_fn": value_fn, "obj_fn": loss_of}
    step = functools.partial(
        optax.with_extra_args_support(optimiser).update, gradients, state, params
    )
    try:
        return step(**extras)
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
    # SAM alone takes no extras but its own, and nothing shows that it is inside a chain.
    return step(grad_fn=lambda params, _: jax.grad(loss_of)(params))


def evaluation_params(params: Any, state: Any) -> dict[str, Any]:
    """The part of ``params`` that is not where it should be scored, at where it should.

    A schedule-free optimiser trains beside its evaluation iterate, and SAM spends steps on an
    adversarial one. Any chain or partition may hold these. ``state`` may be a checkpoint's dicts,
    which `optax.contrib.schedule_free_eval_params` does not take.
    """
    leaves, trained, found = named_leaves(state), flatten_dict(params), {}

    def owners(field: str) -> list[Place]:
        return [place[:-1] for place in leaves if place[-1:] == (field,)]

    def like_params(*at: str) -> dict[Place, Any]:
        tree = {place[len(at) :]: x for place, x in leaves.items() if place[: len(at)] == at}
        if not tree.keys() <= trained.keys():
            raise UserError("A schedule-free optimiser or SAM must get the parameters as they are.")
        return tree

    for owner in set(owners("weight_sum")) & set(owners("b1")):
        b1 = leaves[*owner, "b1"]
        for place, z in like_params(*owner, "z").items():
            found[place] = ((trained[place] - (1 - b1) * z) / b1).astype(trained[place].dtype)
    for owner in owners("steps_since_sync"):
        is_adversarial = leaves[*owner, "steps_since_sync"] > 0
        for place, synced in like_params(*owner, "cache").items():
            found[place] = is_adversarial * synced + ~is_adversarial * trained[place]
    return unflatten_dict(found)
