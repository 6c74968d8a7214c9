"""Refuses stored weights in a model of the user's that no longer computes what it did."""

from pathlib import Path

from hyperjax.errors import UserError
from hyperjax.layers.rules import CopiedRuleError
from hyperjax.models import own
from hyperjax.training.building import create_model, require_model_fits
from hyperjax.training.checkpoints import Checkpoint, require_same_shapes
from hyperjax.training.probes import ModelProbe
from hyperjax.training.steps import eval_step
from hyperjax.training.workdir import Run


def require_same_model(
    run: Run, checkpoint: Checkpoint, kind: own.ModelClass | None, place: Path, *, trains: bool
) -> None:
    """Unless it ``trains``, an edit of the loss, or of what only training does, is no change."""
    if kind is None:
        return
    forget_compiled_code()
    if not (checkpoint.probe or trains):  # Nothing would show what a lost field did.
        create_model(run.config, len(run.class_names), kind)
    model, variables = run.model(kind), checkpoint.variables()
    try:
        require_same_shapes(variables, require_model_fits(model, run.preprocessing.shape))
    except UserError as error:
        # Format 2 stored such copies. They still apply, though no `init` makes them.
        if trains or not isinstance(error.__cause__, CopiedRuleError):
            raise
    probe = ModelProbe(model, run.preprocessing, len(run.class_names))
    if checkpoint.probe and (what := probe.change(checkpoint.probe, variables, trains=trains)):
        raise changed_model(run, what, place)


def changed_model(run: Run, what: str, place: Path) -> UserError:
    name = own.class_name(run.config["model"]["name"])
    return UserError(
        f"{name} has changed since it trained in {place}: with the same weights, it gives other "
        f"{what}.\nRestore its code, or give another --workdir. To start there from these weights, "
        f"add --config.init_from={place}."
    )


def forget_compiled_code() -> None:
    """Scoring is compiled once for a class, but a function that it calls may be edited since."""
    eval_step.clear_cache()  # type: ignore[attr-defined]
