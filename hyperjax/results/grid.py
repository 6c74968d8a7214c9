"""A grid of runs: every combination of some config values, with each of several seeds and folds."""

import dataclasses
import functools
import itertools
import logging
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hyperjax import data
from hyperjax.errors import UserError
from hyperjax.models.custom import ModelLike
from hyperjax.training import config as configs
from hyperjax.training import run, transfer
from hyperjax.training.config import Config, ConfigLike, TaskLike
from hyperjax.training.optimisation import require_usable
from hyperjax.training.validate import require_trainable, require_unmixed
from hyperjax.training.workdir import Run, WorkFolder

log = logging.getLogger("hyperjax")
DEFAULT_SEEDS = 3
_LONGEST_NAME = 120


@dataclasses.dataclass(frozen=True)
class Request:
    """What all the runs share: a config, the overrides that are ``fixed``, and any custom code."""

    config: ConfigLike
    fixed: Mapping[str, Any]
    model: ModelLike | None = None
    task: TaskLike | None = None

    @property
    def name(self) -> str:
        return Path(self.config).stem if isinstance(self.config, str | os.PathLike) else "config"

    def resolve(self, overrides: Mapping[str, Any]) -> Config:
        try:
            given = {**self.fixed, **overrides}
            resolved = configs.resolve(self.config, given, self.model, task=self.task)
            require_usable(resolved)
        except UserError as error:
            raise UserError(f"With {label(overrides)}: {error}" if overrides else error) from None
        return resolved


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a grid."""

    config: Config
    folder: WorkFolder

    def is_finished(self) -> bool:
        return self.folder.read_result() is not None


@dataclasses.dataclass(frozen=True)
class Variant:
    """One value for each varied key, and a trial for each seed and fold."""

    overrides: dict[str, Any]
    trials: list[Trial]


def plan(
    request: Request, varied: Mapping[str, Sequence[Any]], seeds: int | None, workdir: Path
) -> list[Variant]:
    """Checks every combination, and gives each of its trials a folder. Nothing is written.

    A run is known by its config, not by its folder's name. So it is found again when a key
    that was fixed comes to be varied.
    """
    if seeds is not None and seeds < 1:
        raise UserError(f"--seeds is how many seeds to run, 1 or more; got {seeds}.")
    if workdir.is_file() or WorkFolder(workdir).has_run():
        raise UserError(f"{workdir} holds something other than a grid. Give another --workdir.")
    begun = {f.path: f.read_run() for f in run_folders(workdir) if f.has_progress()}
    variants = []
    for overrides, resolved in combinations(request, varied):
        folder, trials = workdir / _folder_name(overrides), []
        is_one_fold = not resolved.data.folds or "data.fold" in {*request.fixed, *varied}
        count = seeds or (DEFAULT_SEEDS if is_one_fold else 1)
        for seed in range(resolved.seed, resolved.seed + count):
            for fold in [resolved.data.fold] if is_one_fold else range(resolved.data.folds):
                name = f"seed={seed}" + f",fold={fold}" * bool(resolved.data.folds)
                config = resolved.replace({"seed": seed, "data.fold": fold})
                trials.append(_trial(config, folder / name, begun))
        variants.append(Variant(overrides, trials))
    return variants


def combinations(
    request: Request, varied: Mapping[str, Sequence[Any]]
) -> list[tuple[dict[str, Any], Config]]:
    """Every choice of one value for each varied key, with its checked config."""
    _check_axes(request, varied)
    found: list[tuple[dict[str, Any], Config]] = []
    for values in itertools.product(*varied.values()):
        overrides = dict(zip(varied, values, strict=True))
        resolved = request.resolve(overrides)
        for other, earlier in found:
            if not configs.differences(_with_defaults(earlier), _with_defaults(resolved)):
                raise UserError(
                    f"--vary gives the same run twice: {label(other)} and {label(overrides)}. "
                    "Leave one out."
                )
        found.append((overrides, resolved))
    return found


def check_data(
    variants: Sequence[Variant], arrays: run.Arrays | None, needs_validation: bool
) -> None:
    """Opens the data of every unfinished variant, so that none fails hours into the grid."""

    def require_validation(dataset: data.Dataset) -> None:
        if needs_validation and dataset.validation is None:
            raise UserError(
                "--validation-only needs a validation split. "
                "Raise --config.data.validation_fraction."
            )

    new: dict[tuple[data.Options, data.Targets], list[Config]] = {}
    for variant in variants:
        for trial in variant.trials:
            # This refuses a table that would mix runs from before an edit with runs from after it.
            begun = run.begun_run(trial.folder, trial.config)
            if begun and not trial.is_finished():
                require_validation(run.resume(trial.folder, begun, arrays).dataset)
            elif begun and (arrays is not None or run.needs_data_check(trial.folder, begun)):
                run.resume(trial.folder, begun, arrays)
        waiting = {t.config.data: t.config for t in variant.trials if not t.folder.has_progress()}
        for config in waiting.values():  # One seed of each fold.
            options = dataclasses.replace(config.data, **transfer.inherited_options(config))
            new.setdefault((options, run.wanted_targets(config)), []).append(config)
    for (options, targets), sharing in new.items():
        check = functools.partial(_require_trainable, sharing)
        source = options.source if arrays is None else arrays
        dataset = data.open_dataset(source, options, check=check, targets=targets)
        require_validation(dataset)
        for config in sharing:
            require_unmixed(config, dataset.preprocessing)


def _require_trainable(waiting: Sequence[Config], shape: tuple[int, ...], num_classes: int) -> None:
    for config in waiting:
        require_trainable(config, shape, num_classes)


def _with_defaults(config: Config) -> configs.Flat:
    return config.flat() | config.model_defaults()


def train_all(variants: Sequence[Variant], arrays: run.Arrays | None) -> list[Trial]:
    """Trains what is unfinished, and returns the trials that failed.

    It goes seed by seed, so that a grid cut short has tried every variant. A run that diverges
    does not hold up the rest.
    """
    rounds = itertools.zip_longest(*(variant.trials for variant in variants))
    trials = list(filter(None, itertools.chain(*rounds)))
    failed = []
    for number, trial in enumerate(trials, 1):
        if not trial.is_finished() or run.may_count_seen(trial.folder):
            log.info("Run %d of %d.", number, len(trials))
            try:
                run.train_in(trial.folder, trial.config, arrays)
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


def _check_axes(request: Request, varied: Mapping[str, Any]) -> None:
    if "seed" in varied:
        raise UserError("Give --seeds=N in place of --vary seed. The first seed is --config.seed.")
    code = [key for key, given in (("model.name", request.model), ("task", request.task)) if given]
    for key in sorted(varied.keys() & {*request.fixed, *code}):
        raise UserError(f"{key} is given by both --config.{key} and --vary. Leave one out.")
    for key, values in varied.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise UserError(f"vary needs a list of values for {key}; got {values!r}.")


def _trial(config: Config, path: Path, begun: Mapping[Path, Run]) -> Trial:
    # An edited default is a change, since the seeds still to come would have the new value.
    changes = {at: found.changes(config, keeps_defaults=False) for at, found in begun.items()}
    path = next((at for at in begun if not changes[at]), path)
    if changes.get(path) and not configs.is_move(changes[path]):
        raise UserError(
            f"{path} holds a run with another config: {configs.describe(changes[path])}.\n"
            "Use the old values, --vary them, or give another --workdir."
        )
    return Trial(config, WorkFolder(path))


def _folder_name(overrides: Mapping[str, Any]) -> str:
    name = ",".join(f"{key}={as_flag(overrides[key])}" for key in sorted(overrides)) or "base"
    safe = re.sub(r"[^\w=,.+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    # Two names may be the same once they are made safe.
    return name if safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"
