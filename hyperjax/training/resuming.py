"""Whether a work folder's run may go on with these settings and this data, and from where."""

import logging

import numpy as np

from hyperjax import data
from hyperjax.errors import UserError
from hyperjax.models import own
from hyperjax.training import changes, devices, model_fields
from hyperjax.training.checkpoints import Checkpoint, Checkpoints
from hyperjax.training.roster import Roster
from hyperjax.training.settings import Settings
from hyperjax.training.workdir import Run, WorkFolder

log = logging.getLogger("hyperjax")


def earlier_run(folder: WorkFolder) -> Run | None:
    """The run to resume. One that never reached a checkpoint has nothing to lose, and restarts."""
    if not folder.has_run():
        if folder.path.is_file() or folder.checkpoints.exists() or folder.has_progress():
            raise UserError(f"{folder.path} holds something else. Give another --workdir.")
        return None
    earlier = folder.read_run()
    if not folder.has_progress():
        return None
    folder.require_checkpoint()
    return earlier


def settings_to_resume(
    folder: WorkFolder, earlier: Run, given: Settings, kind: own.ModelClass | None
) -> Settings:
    """The ``given`` settings, with the defaults that the run's own model began with."""
    settings = model_fields.as_begun(given, kind, earlier.config, earlier.defaulted_fields)
    changed = changes.differences(earlier.config, settings)
    if changed and not changes.is_move(changed):
        raise UserError(
            f"{folder.path} holds a run with another config: {changes.describe(changed)}.\n"
            "Use the old values to resume it, or give another --workdir."
        )
    for name, now in model_fields.with_defaults(given, kind)["model"].items():
        if (then := settings["model"].get(name, now)) != now:
            log.warning(
                "The run keeps model.%s=%r, the default that it began with. To train with %r, "
                "give another --workdir.",
                *(name, then, now),
            )
    return settings


def require_same_data(folder: WorkFolder, settings: Settings, dataset: data.Dataset) -> None:
    """The data may be anywhere, and in any format, if it gives the same examples in order."""
    earlier = folder.read_run()
    moves = changes.differences(earlier.config, settings)
    if fault := _change(earlier, folder.read_roster(), dataset, has_moved=bool(moves)):
        where = f" ({changes.describe(moves)})" if moves else ""
        raise UserError(
            f"The {fault} changed since {folder.path} began{where}.\n"
            "Use the old data to resume, or give another --workdir."
        )


def _change(earlier: Run, then: Roster | None, dataset: data.Dataset, has_moved: bool) -> str:
    if dataset.class_names != earlier.class_names:
        names = sorted(set(dataset.class_names) ^ set(earlier.class_names))
        return f"classes ({', '.join(map(repr, names[:4])) or 'their order'}) have"
    if then is None:
        is_same = dataset.train.fingerprint() == earlier.data_fingerprint
        return "" if is_same else "training data has"
    for split, old, new in zip(Roster._fields, then, Roster.of(dataset), strict=True):
        # Training does not depend on the test split, so that may be mended where it is.
        if (split != "test" or has_moved) and not np.array_equal(old, new):
            return f"{split} data has"
    return ""


def starting_point(folder: WorkFolder, is_begun: bool) -> Checkpoint | None:
    """The newest whole checkpoint, the same in every process, with the folder set back to it."""
    checkpoints = Checkpoints(folder.checkpoints)
    start = checkpoints.agreed(lambda: checkpoints.latest() if is_begun else None)
    with devices.all_or_none():
        if devices.is_leader():
            if start:
                checkpoints.set_aside_after(start.step)
                checkpoints.prune(start.history)
            folder.write_history(start.history if start else [])
    if start:
        log.info("Resuming from step %d.", start.step)
    return start
