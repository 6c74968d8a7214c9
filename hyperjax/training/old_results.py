"""Takes the seen images out of the result of a finished run of format 1 or 2."""

import logging
from collections.abc import Callable

import numpy as np

from hyperjax.data import TEST
from hyperjax.errors import UserError
from hyperjax.training import ancestry, devices
from hyperjax.training.held_out import Selection
from hyperjax.training.opening import Opened
from hyperjax.training.roster import Roster, entries
from hyperjax.training.trained import TrainedModel, score_unseen
from hyperjax.training.workdir import PARENTS, WorkFolder

log = logging.getLogger("hyperjax")


def may_count_seen(folder: WorkFolder) -> bool:
    """As far as the folder shows, with no data opened."""
    run, result = folder.read_run(), folder.read_result()
    if run.keeps_out_seen or result is None or "whole_split" in result:
        return False
    has_parents = any(run.config[key] for key in PARENTS)
    return has_parents or folder.read_roster() is None or _counts_seen(folder)


def rescore(folder: WorkFolder, trained: TrainedModel, reopen: Callable[[], Opened]) -> None:
    """A finished run does not need its data, unless its result is known to be wrong."""
    try:
        _rescore(folder, trained, reopen())
    except UserError as error:
        cause = str(error).splitlines()[0]
        if _counts_seen(folder):
            raise UserError(
                f"The result of {folder.path} counts images that were used in training, and cannot "
                f"be scored again. {cause}\nPut the data back, or name other data with eval --data."
            ) from None
        log.warning("Its result may count images that were used in training. %s", cause)


def _counts_seen(folder: WorkFolder) -> bool:
    """Whether the records of the run and of its ancestors prove it."""
    roster = folder.read_roster()
    if roster is None:
        return False
    records = ancestry.of_run(folder.read_run(), roster, None).seen
    used = np.concatenate([part for seen in records for part in (seen.training, seen.validation)])
    return bool(np.isin(roster.test[:, 0], used).any())


def _rescore(folder: WorkFolder, trained: TrainedModel, opened: Opened) -> None:
    """The old figures become those of the ``whole_split``, so none is lost."""
    run, dataset, lineage = opened
    roster = folder.read_roster() or Roster.of(dataset)
    if not np.array_equal(roster.test, entries(dataset.test)):
        raise UserError("Its test images have changed.")
    test = Selection.of(dataset.test, lineage.with_own(roster, run.preprocessing), TEST, True)
    if trained.result and test.seen.any():
        summary = score_unseen(trained, test).summary()
        old = {key: trained.result.get(key, now) for key, now in summary["whole_split"].items()}
        trained.result |= summary | {"whole_split": old}
        if devices.is_leader():
            folder.write_result(trained.result)
