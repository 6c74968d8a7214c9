"""Finds a run's `Lineage`: as it is stored or, for an earlier format, from its config and data."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from hyperjax import data
from hyperjax.data import SourceLike, tfds
from hyperjax.errors import UserError
from hyperjax.training import shipped
from hyperjax.training.lineage import Lineage, mark_of
from hyperjax.training.roster import Roster
from hyperjax.training.settings import Settings
from hyperjax.training.workdir import PARENTS, Run, WorkFolder
from hyperjax.weights import hub


def of_parents(
    settings: Settings, source: SourceLike | None, visited: Collection[Path] = ()
) -> Lineage:
    """What a run knows before it trains. ``source`` may be what an ancestor trained on."""
    names = {settings[key] for key in PARENTS if settings[key]}
    paths = [Path(name) for name in sorted(names) if not name.startswith(hub.PREFIX)]
    return Lineage.from_parents(_of_path(p, source, visited) for p in paths if p not in visited)


def of_run(
    run: Run, roster: Roster | None, source: SourceLike | None, visited: Collection[Path] = ()
) -> Lineage:
    """For a run that stores none. Nothing is downloaded for this but ``source``."""
    lineage, own = of_parents(run.config, source, visited), run.config["data"]["source"]
    is_at_hand = not (run.source_is_arrays or own.startswith(tfds.PREFIX))
    for candidate in (own if is_at_hand else None, source):
        if roster is None and candidate is not None:
            with contextlib.suppress(UserError):
                roster = rebuilt_roster(run, run.open_dataset(candidate, lineage))
    if roster is None:
        return lineage._replace(unrecorded=(*lineage.unrecorded, mark_of(own)))
    return lineage.with_own(roster, run.preprocessing)


def rebuilt_roster(run: Run, dataset: data.Dataset) -> Roster | None:
    """A run without a roster knows its training split only by a fingerprint of the whole."""
    return Roster.of(dataset) if dataset.train.fingerprint() == run.data_fingerprint else None


def _of_path(path: Path, source: SourceLike | None, visited: Collection[Path]) -> Lineage:
    folder, visited = WorkFolder(path), {*visited, path}
    if not path.exists():
        return Lineage(unrecorded=(mark_of(""),))
    if folder.has_run():
        stored = folder.read_lineage()
        return stored or of_run(folder.read_run(), folder.read_roster(), source, visited)
    if stored := shipped.lineage_of(path):
        return stored
    run = shipped.run_of(path)
    return of_run(run, None, source, visited) if run else Lineage()
