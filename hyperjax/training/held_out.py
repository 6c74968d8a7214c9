"""Opens data to score a run on, so that what it trained on never passes for held out."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hyperjax import data
from hyperjax.data import TEST, VALIDATION, SourceLike, affnist, is_seen, open_undivided, user_path
from hyperjax.errors import UserError
from hyperjax.training import ancestry
from hyperjax.training.lineage import Lineage
from hyperjax.training.roster import Roster, entries
from hyperjax.training.workdir import Run

log = logging.getLogger("hyperjax")
_REMEDY = "Name the data to score with --data."
INCLUDE_SEEN = "To score them all the same, add --include-seen, or include_seen=True in Python."


class Selection(NamedTuple):
    """A split, and which of its images the model or an ancestor has ``seen``.

    ``is_benchmark`` says that others quote a figure for the whole split. ``is_certain`` is false
    where some run does not record its images.
    """

    split: data.Split
    seen: np.ndarray
    is_benchmark: bool
    is_certain: bool

    @classmethod
    def of(cls, split: data.Split, lineage: Lineage, role: str, is_benchmark: bool) -> "Selection":
        return cls(split, is_seen(split, lineage.seen, role), is_benchmark, not lineage.unrecorded)

    def unseen(self) -> data.Split:
        note = f", less {self.seen.sum():,} images that were used in training"
        return self._described(~self.seen, note)

    def whole(self) -> data.Split:
        count = "all" if self.seen.all() else f"{self.seen.sum():,}"
        note = f"; {count} of these images were used in training"
        return self._described(np.ones_like(self.seen), note)

    def _described(self, which: np.ndarray, note: str) -> data.Split:
        description = self.split.description + (note if self.seen.any() else "")
        if not self.is_certain:
            description += "; a run does not record whether it trained on these images"
        return self.split.take(which, description)


class HeldOut:
    """A run of an earlier format may lack its ``roster`` or its ``lineage``."""

    def __init__(self, run: Run, roster: Roster | None, lineage: Lineage | None) -> None:
        self._run, self._roster, self._lineage = run, roster, lineage
        self._options = run.data_options()

    def lineage(self, source: SourceLike | None = None) -> Lineage:
        """``source`` may be what the run trained on."""
        found = self._lineage or ancestry.of_run(self._run, self._roster, source)
        if not found.unrecorded:
            self._lineage = found
        return found

    def own(self, role: str) -> Selection:
        """The run's own split. Where the data has changed, what is still held out of it."""
        run, source = self._run, self._options.source
        if run.source_is_arrays:
            raise UserError(f"This model was trained on arrays. {_REMEDY}")
        lineage = self.lineage(source)
        try:
            dataset = run.open_dataset(source, lineage)
        except UserError as error:
            raise UserError(f"{str(error).splitlines()[0]}\n{_REMEDY}") from None
        return Selection.of(self._found_again(dataset, role), lineage, role, role == TEST)

    def other(self, source: SourceLike | data.Split, include_seen: bool) -> Selection:
        """A split, or `open_evaluation` of a source."""
        if isinstance(source, data.Split):
            return Selection.of(source, self.lineage(), TEST, source.is_published)
        run, name = self._run, None
        split = data.open_evaluation(source, run.class_names, run.preprocessing, self._options)
        if not isinstance(source, Mapping):
            source = name = os.fspath(source).removeprefix(affnist.PREFIX)
            name = str(user_path(name).resolve()) if user_path(name).exists() else name
        lineage = self.lineage(source)
        if lineage.may_hide_seen(name) and not (split.is_published or include_seen):
            raise UserError(
                f"The images of {source} have changed since training, and the run does not record "
                f"which ones it trained on. Put them back, or name other data.\n{INCLUDE_SEEN}"
            )
        return Selection.of(split, lineage, TEST, split.is_published)

    def _found_again(self, dataset: data.Dataset, role: str) -> data.Split:
        run, options = self._run, self._options
        split = dataset.validation if role == VALIDATION else dataset.test
        if split is None:
            raise UserError(f"The run has no validation split. {_REMEDY}")
        changed = UserError(
            f"The classes or images of {options.source} have changed since training, so its {role} "
            "split cannot be found again. Put them back, or name other data with --data."
        )
        if dataset.class_names != run.class_names:
            raise changed

        roster = self._roster or ancestry.rebuilt_roster(run, dataset)
        if roster and np.array_equal(entries(split), getattr(roster, role)):
            return split
        if role == TEST and options.test_source.startswith(affnist.PREFIX):
            raise changed  # The roster has the transformed images, which depend on their rows.
        if not split.is_drawn_with(dataset.train):
            measured = {k: getattr(run.preprocessing, k) for k in ("mean", "std", "value_ranges")}
            if run.preprocessing != dataclasses.replace(dataset.preprocessing, **measured):
                raise changed
            if roster:
                log.warning("The images of %s have changed since training.", split.description)
            return split
        if roster is None:
            raise changed

        whole = open_undivided(options.source, run.class_names, run.preprocessing, options)
        members, count = roster.members(role, whole), len(getattr(roster, role))
        if not members.any():
            raise changed
        log.warning(
            "%s has changed since training. It still has %d of the run's %d %s images.",
            *(options.source, members.sum(), count, role),
        )
        return whole.take(members, split.description)
