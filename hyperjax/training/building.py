"""From a run's settings to its model, and whether that model can be trained."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from hyperjax import models
from hyperjax.errors import UserError, located
from hyperjax.models import classifier, own
from hyperjax.models.phm_copy import phm_copy

Shape = tuple[int, ...]


def named_class(
    settings: Mapping[str, Any], model: own.ModelLike | None = None
) -> own.ModelClass | None:
    """The user's class, or None for one of ours. Never give it the settings of a work folder."""
    name = settings["model"]["name"]
    return own.find(model or name) if own.is_own(name) else None


def create_model(
    settings: Mapping[str, Any], num_classes: int, kind: own.ModelClass | None = None
) -> nn.Module:
    """``kind`` is the class of a user's own model. Nothing is imported here."""
    model = _as_named(settings, num_classes, kind)
    return phm_copy(model, settings["phm"], num_classes) if settings["phm"] else model


def _as_named(
    settings: Mapping[str, Any], num_classes: int, kind: own.ModelClass | None
) -> nn.Module:
    values = {key: value for key, value in settings["model"].items() if value is not None}
    name, dtype = values.pop("name"), settings["dtype"]
    if kind is None:
        overrides = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        try:
            return models.create(name, num_classes, **{"dtype": dtype} | overrides)
        except ValueError as error:
            raise UserError(f"--config.model: {error}") from None
    if dtype != "float32":
        if "dtype" not in own.fields(kind):
            raise UserError(f"--config.dtype={dtype} needs a field dtype in {kind.__name__}.")
        values["dtype"] = dtype
    return own.create(kind, num_classes, values)


def require_model_fits(model: nn.Module, shape: Shape) -> Any:
    """The shapes of the model's variables, for examples of ``shape``."""
    initialise = functools.partial(classifier.initial_variables, model, shape=shape)
    try:
        return jax.eval_shape(initialise, jax.random.key(0))
    except Exception as error:  # A user's model may raise anything.
        sizes = "×".join(map(str, shape))
        if not is_ours(model):
            raise _failure(model, f"on inputs of {sizes}", error) from error
        if not isinstance(error, ValueError):
            raise
        if len(shape) == 2:
            raise UserError(f"The model cannot be built for series of {sizes}. {error}") from None
        raise UserError(
            f"The model cannot be built for images of {sizes}. {error}\n"
            "Change that --config.model option, or resize with --config.data.image_size=N."
        ) from None


def is_ours(model: nn.Module) -> bool:
    return type(model).__module__.startswith("hyperjax.")


def require_contract(
    model: nn.Module, variables: Any, shape: Shape, num_classes: int, has_soft_targets: bool
) -> None:
    """Runs a user's model on shapes alone, in each way that a run will, to find its faults now."""
    name, count = type(model).__name__, 3
    if "params" not in variables:
        raise UserError(f"{name} has no parameters to train.")
    if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(variables)):
        raise UserError(
            f"{name} keeps a random key as a variable, which no checkpoint can hold. "
            "Call self.make_rng, or keep jax.random.key_data of it."
        )

    def use(targets: jax.Array, variables: Any) -> Any:
        batch = classifier.blank_batch(shape, count)._replace(targets=targets)
        apply = functools.partial(model.apply, variables, rngs=classifier.streams())
        state = [collection for collection in variables if collection != "params"]
        (losses, scores), _ = apply(batch, True, method=classifier.losses_of, mutable=state)
        alone = apply(batch.images, method=classifier.scores_of)
        return losses, scores, alone, apply(batch, method=classifier.pictures_of)

    targets = jax.ShapeDtypeStruct((count, num_classes), jnp.float32)
    try:
        program, outputs = jax.make_jaxpr(use, return_shape=True)(targets, variables)
    except Exception as error:  # It is the user's code, and may raise anything.
        raise _failure(model, f"on a batch of {count} in {num_classes} classes", error) from error
    losses, scores, alone, pictures = outputs
    wanted = [
        ("losses", losses, (count,)),
        ("scores", scores, targets.shape),
        ("scores", alone, targets.shape),
        *((f"picture {title!r}", picture, (count, *shape)) for title, picture in pictures.items()),
    ]
    for what, found, sizes in wanted:
        if (given := getattr(found, "shape", None)) != sizes:
            raise UserError(f"For {count} examples, {name}'s {what} must be {sizes}; got {given}.")
    if not all(title.isidentifier() for title in pictures):
        raise UserError(f"{name}'s pictures become files, so name them as Python's variables are.")
    read = (value for equation in program.eqns for value in equation.invars)
    if has_soft_targets and not any(value is program.jaxpr.invars[0] for value in read):
        raise UserError(
            f"{name}.losses does not read batch.targets, which label smoothing, mixup and CutMix "
            "need.\nUse them in place of batch.labels, or set those keys to 0."
        )


def _failure(model: nn.Module, when: str, error: Exception) -> UserError:
    kind = type(model)
    return UserError(f"{kind.__name__} fails {when}. {located(error, own.file_of(kind))}")
