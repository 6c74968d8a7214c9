"""Takes the seen images out of the result of a finished run of format 1 or 2."""

import numpy as np

from hyperjax.data.examples import TEST
from hyperjax.training import devices
from hyperjax.training.held_out import Selection
from hyperjax.training.opening import Opened
from hyperjax.training.roster import Roster, entries
from hyperjax.training.trained import TrainedModel, score_unseen
from hyperjax.training.workdir import PARENTS, WorkFolder


def may_count_seen(folder: WorkFolder) -> bool:
    """As far as the folder shows, with no data opened."""
    run, result = folder.read_run(), folder.read_result()
    if run.keeps_out_seen or result is None or "whole_split" in result:
        return False
    roster = folder.read_roster()
    if roster is None or any(run.config[key] for key in PARENTS):
        return True
    used = np.concatenate([roster.training, roster.validation])
    return bool(np.isin(roster.test[:, 0], used[:, 0]).any())


def rescore(folder: WorkFolder, trained: TrainedModel, opened: Opened) -> None:
    """The old figures become those of the ``whole_split``, so none is lost."""
    run, dataset, lineage = opened
    roster = folder.read_roster() or Roster.of(dataset)
    test = Selection.of(dataset.test, lineage.with_own(roster, run.preprocessing), TEST, True)
    is_same = np.array_equal(roster.test, entries(dataset.test))
    if trained.result and is_same and test.seen.any():
        summary = score_unseen(trained, test).summary()
        old = {key: trained.result.get(key, now) for key, now in summary["whole_split"].items()}
        trained.result |= summary | {"whole_split": old}
        if devices.is_leader():
            folder.write_result(trained.result)
