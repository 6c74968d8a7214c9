"""Whether what a config only names is still what a run began with: its code and its parents."""

import math
from typing import Any

from hyperjax import data
from hyperjax.errors import UserError
from hyperjax.models import own
from hyperjax.training import building, origins, probes
from hyperjax.training.checkpoints import Checkpoints
from hyperjax.training.optimisation import OwnOptax, make_optimiser
from hyperjax.training.own_code import changed_model, require_same_model
from hyperjax.training.settings import Settings
from hyperjax.training.trained import TrainedModel, score
from hyperjax.training.workdir import PARENTS, Run, WorkFolder
from hyperjax.weights import freezing

_LOSS_TOLERANCE = 2e-2  # It allows for 16 bits, and for another kind of device.


def parent_checksums(settings: Settings) -> dict[str, int]:
    found = {key: origins.checksum(settings[key]) for key in PARENTS}
    return {key: checksum for key, checksum in found.items() if checksum is not None}


def optimiser_probe(
    run: Run, kind: own.ModelClass | None, own_optax: OwnOptax, total_steps: int
) -> probes.Probe | None:
    """None unless the caller brings an optimiser or a schedule."""
    if not own_optax.overrides():
        return None
    model = run.model(kind)
    params = building.require_model_fits(model, run.preprocessing.shape)["params"]
    shapes = freezing.trainable(params, run.config["freeze"])
    optimiser = make_optimiser(run.config, total_steps, own_optax)
    updates = probes.optimiser_updates(optimiser, shapes, total_steps)
    return {"steps": total_steps, "updates": updates}


def require_same(
    folder: WorkFolder, run: Run, kind: own.ModelClass | None, own_optax: OwnOptax
) -> None:
    """A parent may be gone. One that is there is the one that the user means."""
    # A run that resumes has no more use for `init_from`, which may have trained on since.
    is_finished = folder.read_result() is not None
    for key, then in run.parent_checksums.items():
        matters = is_finished or key == "teacher"
        if matters and origins.checksum(run.config[key]) not in (None, then):
            raise UserError(
                f"The {key} {run.config[key]} has other weights than when {folder.path} began.\n"
                "Put the old ones back, or give another --workdir."
            )
    if kind and Checkpoints(folder.checkpoints).steps():
        latest = Checkpoints(folder.checkpoints).latest()
        require_same_model(run, latest, kind, folder.path, trains=True)
    if began := run.optimiser_probe:
        now: Any = optimiser_probe(run, kind, own_optax, began["steps"])
        if not probes.is_same_optimiser(began["updates"], now["updates"]):
            raise UserError(
                f"The optimiser or schedule takes other steps than when {folder.path} began.\n"
                "Give the old one, or another workdir."
            )


def lacks_probe(folder: WorkFolder, kind: own.ModelClass | None) -> bool:
    checkpoints = Checkpoints(folder.checkpoints)
    return bool(kind and checkpoints.steps() and not checkpoints.has_probe())


def require_recorded_loss(
    folder: WorkFolder, run: Run, kind: own.ModelClass | None, dataset: data.Dataset
) -> None:
    """A checkpoint of an earlier format has no probe, but its loss on the data is on record."""
    history, result = folder.read_history(), folder.read_result()
    best = folder.best_checkpoint()
    epoch = next((epoch for epoch in history if epoch["step"] == best.step), {})
    if dataset.validation and "validation_loss" in epoch:
        split, then = dataset.validation, epoch["validation_loss"]
    elif result and result["step"] == best.step:
        split, then = dataset.test, result.get("whole_split", result)["loss"]
    else:
        return
    now = score(TrainedModel(run, best, history, folder.path, kind), split).loss
    if not math.isclose(now, then, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-4):
        raise changed_model(run, "losses", folder.path)
