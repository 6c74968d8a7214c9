"""A whole run: check everything, resume or start, train, and score the test split once."""

import contextlib
import functools
import io
import logging
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import optax

from hyperjax.errors import UserError, remedy_if_exhausted
from hyperjax.models import own
from hyperjax.training import (
    building,
    changes,
    devices,
    interruption,
    notices,
    old_results,
    opening,
    resuming,
    same_training,
    teachers,
    transfer,
    tuned_paths,
)
from hyperjax.training.checkpoints import Checkpoints, History
from hyperjax.training.files import write_files
from hyperjax.training.held_out import Selection
from hyperjax.training.loop import Loop
from hyperjax.training.opening import Arrays
from hyperjax.training.optimisation import OptimiserLike, OwnOptax
from hyperjax.training.own_code import forget_compiled_code
from hyperjax.training.pictures import sheets
from hyperjax.training.probes import ModelProbe
from hyperjax.training.roster import Roster
from hyperjax.training.settings import ConfigLike, Settings, resolve, with_absolute_sources
from hyperjax.training.trained import TrainedModel, load, score_unseen
from hyperjax.training.workdir import Run, WorkFolder

log = logging.getLogger("hyperjax")
_TO_SAVE_MEMORY = (
    "Raise --config.accumulate, lower --config.batch_size or --config.data.image_size, or set "
    "--config.model.remat. If the data is what does not fit, set --config.data.stream."
)


def train(
    config: ConfigLike,
    source: str | os.PathLike[str] | Arrays | None = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: own.ModelLike | None = None,
    optimiser: OptimiserLike | None = None,
    schedule: optax.Schedule | None = None,
) -> TrainedModel:
    """Trains a model, or resumes its training, and returns the best epoch by validation.

    Args:
        config: A packaged config's name, a config file, a ``ConfigDict`` or a nested dict.
        source: Takes the place of ``data.source``. It may also be arrays, under the keys of an
            ``.npz`` file: ``x`` and ``y``, or ``x_train``, ``y_train``, ``x_test`` and ``y_test``.
        workdir: The work folder. Without one, a temporary one is used, and deleted once the run
            has finished. Either way, decoded image files and TFDS data stay in their caches.
        overrides: Values by dotted key, as after ``--config.`` on the command line.
        model: Your own Flax module's class, in place of ``model.name``.
        optimiser: One of Optax's or, to keep the schedule, a function of it such as ``optax.lion``.
            Of the ``optimiser.`` keys, only ``learning_rate`` and ``clip_norm`` then count.
        schedule: A function from the step to the learning rate, in place of the config's.

    >>> arrays = {"x": np.random.default_rng(0).random((20, 9, 9)), "y": ["cat", "dog"] * 10}
    >>> model = hj.train("quickstart", arrays, overrides={"epochs": 1, "model.width": 4})
    >>> model.class_names, model.result["examples"]
    (('cat', 'dog'), 4)
    """
    arrays = source if isinstance(source, Mapping) else None
    if source is not None:
        overrides = {**(overrides or {}), "data.source": source if arrays is None else "arrays"}
    own_optax = OwnOptax(optimiser, schedule)
    overrides = {**(overrides or {}), **own_optax.overrides()}
    settings = with_absolute_sources(resolve(config, overrides, model))
    own_optax.check(settings)
    kind = building.named_class(settings, model)
    if jax.distributed.is_initialized():
        interruption.reclaim_sigterm()
    if workdir is not None:
        return _train_in(WorkFolder(workdir), settings, arrays, kind, own_optax)
    if jax.process_count() > 1:
        raise UserError("Several processes need a workdir that they all can read.")
    with _temporary_folder() as folder:
        trained = _train_in(folder, settings, arrays, kind, own_optax)
    trained.workdir = None
    return trained


@contextlib.contextmanager
def _temporary_folder() -> Iterator[WorkFolder]:
    """It outlasts a run that is stopped or fails, if it holds any training."""
    folder = WorkFolder(tempfile.mkdtemp(prefix="hyperjax-"))
    try:
        yield folder
    except BaseException as error:
        if folder.has_progress():
            advice = f"The run is kept. To resume it, add workdir={str(folder.path)!r}."
            log.warning(advice)
            error.add_note(advice)
        else:
            shutil.rmtree(folder.path)
        raise
    shutil.rmtree(folder.path)


@remedy_if_exhausted(_TO_SAVE_MEMORY)
def _train_in(
    folder: WorkFolder,
    given: Settings,
    arrays: Arrays | None,
    kind: own.ModelClass | None,
    own_optax: OwnOptax,
) -> TrainedModel:
    with contextlib.ExitStack() as held:
        # A folder in use is refused before the data is read; a new one is made only after that.
        existed = folder.has_run()
        with devices.all_or_none():
            if existed:
                _lock(folder, held)
            if earlier := resuming.earlier_run(folder):
                settings = resuming.settings_to_resume(folder, earlier, given, kind)
                same_training.require_same(folder, earlier, kind, own_optax)
        if earlier and folder.read_result():
            return _finished(folder, earlier, settings, arrays, kind, own_optax)

        devices.warn_of_unused_gpu()
        teaching = teachers.named(given, kind)
        if earlier:
            run, dataset, lineage = opening.begun_run(
                folder, earlier, settings, arrays, kind, own_optax
            )
        else:
            run, dataset, lineage = opening.new_run(given, arrays, kind, own_optax)
        settings, roster = run.config, Roster.of(dataset)
        lineage = lineage.with_own(roster, run.preprocessing)
        dataset, test = opening.held_out(run, dataset, lineage)
        teacher = teachers.for_data(teaching, dataset) if teaching else None
        shape, class_names = run.preprocessing.shape, run.class_names
        weights = {} if earlier else transfer.starting_weights(settings, kind, shape, class_names)
        if run.inherited and not earlier:
            log.info("Its preprocessing carries over, but for the data keys that are set.")

        with devices.all_or_none():
            if not existed:
                _lock(folder, held)
                if folder.has_run() and devices.is_leader():
                    raise UserError(f"Another process has begun in {folder.path}. Run this again.")
        start = resuming.starting_point(folder, is_begun=earlier is not None)
        with devices.all_or_none():
            if devices.is_leader():
                folder.write_examples(roster, lineage)
                if not earlier or changes.differences(earlier.config, settings):
                    folder.write_run(run)
        notices.announce(settings, dataset, folder.path)
        model, probe = run.model(kind), None
        if kind:
            forget_compiled_code()
            probe = ModelProbe(model, run.preprocessing, len(class_names))
        options = run.data_options()
        held.enter_context(tuned_paths.recording(folder.path))
        history = Loop(
            settings, options, model, own_optax, dataset, folder, start or weights, teacher, probe
        ).run()
        devices.wait_for_leader()
        return _score(folder, run, kind, history, test)


def _lock(folder: WorkFolder, held: contextlib.ExitStack) -> None:
    if devices.is_leader():
        held.enter_context(folder.lock())


def _finished(
    folder: WorkFolder,
    run: Run,
    settings: Settings,
    arrays: Arrays | None,
    kind: own.ModelClass | None,
    own_optax: OwnOptax,
) -> TrainedModel:
    reopened = functools.cache(
        lambda: opening.begun_run(folder, run, settings, arrays, kind, own_optax)
    )
    has_moved = bool(changes.differences(run.config, settings))
    if arrays is not None or has_moved or same_training.lacks_probe(folder, kind):
        reopened()
    log.info("%s is already finished. To train again, give another --workdir.", folder.path)
    trained = load(folder.path, model=kind)
    if old_results.may_count_seen(folder):
        old_results.rescore(folder, trained, reopened)
    return trained


def _score(
    folder: WorkFolder, run: Run, kind: own.ModelClass | None, history: History, test: Selection
) -> TrainedModel:
    checkpoints = Checkpoints(folder.checkpoints)
    best = checkpoints.agreed(lambda: checkpoints.best(history))
    assert best is not None
    trained = TrainedModel(run, best, history, folder.path, kind)
    scored = score_unseen(trained, test)
    if caution := scored.caution():
        log.warning("%s\n%s", caution, notices.advice(run.config))
    pictures = sheets(trained, scored.split or test.split) if devices.is_leader() else {}
    trained.result = scored.summary() | {
        "pictures": list(pictures),
        "step": best.step,
        "epoch": len(best.history),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(trained.variables["params"])),
        "images_per_second": statistics.median(epoch["images_per_second"] for epoch in history),
    }
    if devices.is_leader():
        for name, sheet in pictures.items():
            picture = io.BytesIO()
            sheet.save(picture, "PNG")
            write_files({folder.path / f"{name}.png": picture.getvalue()})
        folder.write_result(trained.result)
    return trained
