"""A grid of runs: every combination of some config values, with each of several seeds."""

import dataclasses
import functools
import itertools
import logging
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hyperjax import data
from hyperjax.errors import UserError
from hyperjax.training import changes, model_fields, old_results, opening, same_training, transfer
from hyperjax.training.building import named_class
from hyperjax.training.optimisation import OwnOptax
from hyperjax.training.preflight import require_trainable
from hyperjax.training.run import train
from hyperjax.training.settings import Settings, resolve, with_absolute_sources
from hyperjax.training.workdir import WorkFolder

log = logging.getLogger("hyperjax")
_LONGEST_NAME = 120


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a grid."""

    settings: Settings
    folder: WorkFolder
    data_has_moved: bool = False

    def is_finished(self) -> bool:
        return self.folder.read_result() is not None

    def is_begun(self) -> bool:
        return self.folder.has_run() and self.folder.has_progress()

    def data_options(self) -> data.Options:
        if self.is_begun():
            return self.folder.read_run().data_options(self.settings)
        return data.Options(**self.settings["data"] | transfer.inherited_options(self.settings))


@dataclasses.dataclass(frozen=True)
class Variant:
    """One value for each varied key, and a trial for each seed."""

    overrides: dict[str, Any]
    trials: list[Trial]


def plan(
    config: str,
    fixed: Mapping[str, Any],
    varied: Mapping[str, Sequence[Any]],
    seeds: int,
    workdir: Path,
) -> list[Variant]:
    """Checks every combination, and gives each of its trials a folder. Nothing is written.

    A run is known by its settings, not by its folder's name. So it is found again when a key
    that was fixed comes to be varied.
    """
    if seeds < 1:
        raise UserError(f"--seeds is how many seeds to run, 1 or more; got {seeds}.")
    if workdir.is_file() or WorkFolder(workdir).has_run():
        raise UserError(f"{workdir} holds something other than a grid. Give another --workdir.")
    begun = _begun_trials(workdir)
    variants = []
    for overrides, settings in combinations(config, fixed, varied):
        folder, first = workdir / _folder_name(overrides), settings["seed"]
        trials = [
            _place(settings | {"seed": seed}, folder / f"seed={seed}", begun)
            for seed in range(first, first + seeds)
        ]
        variants.append(Variant(overrides, trials))
    return variants


def combinations(
    config: str, fixed: Mapping[str, Any], varied: Mapping[str, Sequence[Any]]
) -> list[tuple[dict[str, Any], Settings]]:
    """Every choice of one value for each varied key, with its checked settings."""
    _check_axes(fixed, varied)
    found: list[tuple[dict[str, Any], Settings]] = []
    for values in itertools.product(*varied.values()):
        overrides = dict(zip(varied, values, strict=True))
        settings = _resolve(config, fixed, overrides)
        for other, its_settings in found:
            if not changes.differences(_with_defaults(its_settings), _with_defaults(settings)):
                raise UserError(
                    f"--vary gives the same run twice: {label(other)} and {label(overrides)}. "
                    "Leave one out."
                )
        found.append((overrides, settings))
    return found


def check_data(variants: Sequence[Variant], needs_validation: bool) -> None:
    """Opens the data of every unfinished variant, so that none fails hours into the grid."""
    by_data: dict[data.Options, list[Trial]] = {}
    for trial in itertools.chain.from_iterable(variant.trials for variant in variants):
        if trial.is_begun():
            _require_same_training(trial)
        if not trial.is_finished():
            by_data.setdefault(trial.data_options(), []).append(trial)
    for options, trials in by_data.items():
        check = functools.partial(_check_models, trials)
        dataset = data.open_dataset(options.source, options, check=check)
        if needs_validation and dataset.validation is None:
            raise UserError(
                "--validation-only needs a validation split. "
                "Raise --config.data.validation_fraction."
            )


def _require_same_training(trial: Trial) -> None:
    """A table must not mix runs from before an edit with runs from after it."""
    folder, kind = trial.folder, named_class(trial.settings)
    run = folder.read_run()
    same_training.require_same(folder, run, kind, OwnOptax())
    if trial.data_has_moved or same_training.lacks_probe(folder, kind):
        settings = model_fields.as_begun(trial.settings, kind, run.config, ())
        opening.begun_run(folder, run, settings, None, kind, OwnOptax())


def _with_defaults(settings: Settings) -> Settings:
    return model_fields.with_defaults(settings, named_class(settings))


def _check_models(trials: Sequence[Trial], shape: tuple[int, ...], num_classes: int) -> None:
    for _, same in itertools.groupby(trials, lambda trial: trial.settings | {"seed": 0}):
        trial = next(same)
        kind = named_class(trial.settings)
        require_trainable(trial.settings, shape, num_classes, kind, OwnOptax(), trial.is_begun())


def train_all(variants: Sequence[Variant]) -> list[Trial]:
    """Trains what is unfinished, and returns the trials that failed.

    It goes seed by seed, so that a grid cut short has tried every variant. A run that diverges
    does not hold up the rest.
    """
    trials = list(itertools.chain(*zip(*(variant.trials for variant in variants), strict=True)))
    failed = []
    for number, trial in enumerate(trials, 1):
        if not trial.is_finished() or old_results.may_count_seen(trial.folder):
            log.info("Run %d of %d.", number, len(trials))
            try:
                train(trial.settings, workdir=trial.folder.path)
            except UserError as error:
                if trial.is_finished():  # The table would show its old result.
                    raise
                log.error("Run %d failed. %s", number, error)
                failed.append(trial)
    return failed


def run_folders(workdir: Path) -> list[WorkFolder]:
    """The work folders in a grid's folder."""
    return [WorkFolder(path.parent) for path in sorted(workdir.glob("*/seed=*/run.json"))]


def label(overrides: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_flag(value)}" for key, value in overrides.items())


def as_flag(value: Any) -> str:
    """A value as it is typed after ``--config.KEY=``."""
    return repr(tuple(value)).replace(", ", ",") if isinstance(value, list | tuple) else str(value)


def _check_axes(fixed: Mapping[str, Any], varied: Mapping[str, Any]) -> None:
    if "seed" in varied:
        raise UserError("Give --seeds=N in place of --vary seed. The first seed is --config.seed.")
    for key in sorted(varied.keys() & fixed.keys()):
        raise UserError(f"{key} is given by both --config.{key} and --vary. Leave one out.")


def _resolve(config: str, fixed: Mapping[str, Any], overrides: dict[str, Any]) -> Settings:
    try:
        settings = resolve(config, {**fixed, **overrides})
        OwnOptax().check(settings)
    except UserError as error:
        raise UserError(f"With {label(overrides)}: {error}" if overrides else error) from None
    return with_absolute_sources(settings)


def _begun_trials(workdir: Path) -> list[Trial]:
    return [
        Trial(folder.read_run().config, folder)
        for folder in run_folders(workdir)
        if folder.has_progress()
    ]


def _place(settings: Settings, path: Path, begun: Sequence[Trial]) -> Trial:
    kind = named_class(settings)

    def differences(trial: Trial) -> dict[str, tuple[Any, Any]]:
        # An edited default is one, since the seeds that are still to come would have the new value.
        now = model_fields.as_begun(settings, kind, trial.settings, defaulted=())
        return changes.differences(trial.settings, now)

    for trial in begun:
        if not differences(trial):
            return Trial(settings, trial.folder)
    for trial in begun:
        if trial.folder.path == path:
            changed = differences(trial)
            if changes.is_move(changed):
                return Trial(settings, trial.folder, data_has_moved=True)
            raise UserError(
                f"{path} holds a run with another config: {changes.describe(changed)}.\n"
                "Use the old values, --vary them, or give another --workdir."
            )
    return Trial(settings, WorkFolder(path))


def _folder_name(overrides: Mapping[str, Any]) -> str:
    name = ",".join(f"{key}={as_flag(overrides[key])}" for key in sorted(overrides)) or "base"
    safe = re.sub(r"[^\w=,.+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    # Two names may be the same once they are made safe.
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"
