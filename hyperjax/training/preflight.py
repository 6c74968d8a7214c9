"""Refuses a run that cannot work, once the shape of its data is known and before that is loaded."""

from typing import Any

import jax
import optax

from hyperjax.data import first_line
from hyperjax.errors import UserError
from hyperjax.models.own import ModelClass
from hyperjax.training import building, memory, optimisation
from hyperjax.training.optimisation import OwnOptax
from hyperjax.training.settings import Settings
from hyperjax.weights import freezing, patterns


def require_trainable(
    settings: Settings,
    shape: tuple[int, ...],
    num_classes: int,
    kind: ModelClass | None,
    own_optax: OwnOptax,
    is_begun: bool = False,
) -> None:
    """The model must suit the examples, the recipe, the trainer and the machine."""
    model = building.create_model(settings, num_classes, kind)
    variables = building.require_model_fits(model, shape)
    if kind:
        is_soft = any(settings[key] for key in ("label_smoothing", "mixup", "cutmix"))
        # A run that has begun cannot change those keys.
        building.require_contract(model, variables, shape, num_classes, is_soft and not is_begun)
    if getattr(model, "axis_name", None) is not None and "batch_stats" in variables:
        raise UserError(
            "--config.model.axis_name is for your own code under jax.pmap. Leave it out: in "
            "training, batch norm already spans every device."
        )
    params, weights = variables["params"], settings["class_weights"]
    patterns.require_matches("freeze", settings["freeze"], params)
    patterns.require_matches("optimiser.no_decay", settings["optimiser"]["no_decay"], params)
    if not freezing.trainable(params, settings["freeze"]):
        raise UserError("--config.freeze matches every parameter, which leaves none to train.")
    if isinstance(weights, list) and len(weights) != num_classes:
        raise UserError(
            f"--config.class_weights has {len(weights)} numbers for {num_classes} classes."
        )
    if own_optax.optimiser is not None or own_optax.schedule is not None:
        _require_updates(settings, freezing.trainable(params, settings["freeze"]), own_optax)
    memory.require_room(settings, variables, shape, own_optax)


def _require_updates(settings: Settings, params: Any, own_optax: OwnOptax) -> None:
    """Takes a step of the user's optimiser on shapes alone."""

    def loss_of(params: Any) -> jax.Array:
        return optax.tree.norm(params).astype("float32")

    def step(params: Any) -> Any:
        optimiser = optimisation.make_optimiser(settings, 1, own_optax)
        state, loss = optimiser.init(params), loss_of(params)
        updates, state = optimisation.update(optimiser, params, state, params, loss, loss_of)
        return optimisation.evaluation_params(optax.apply_updates(params, updates), state)

    try:
        jax.eval_shape(step, params)
    except UserError:
        raise
    except Exception as error:  # It is the user's code, and may raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"The optimiser or its schedule cannot take a step. {cause}.") from error
