"""A whole run: check everything, resume or start, train, and score the test split once."""

import contextlib
import dataclasses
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
from jax.typing import ArrayLike

from hyperjax import data
from hyperjax.errors import UserError, remedy_if_exhausted
from hyperjax.models import own
from hyperjax.native import library
from hyperjax.training import (
    building,
    changes,
    devices,
    interruption,
    resuming,
    teachers,
    transfer,
    tuned_paths,
)
from hyperjax.training.checkpoints import Checkpoints, History
from hyperjax.training.files import write_files
from hyperjax.training.loop import Loop
from hyperjax.training.optimisation import OptimiserLike, OwnOptax
from hyperjax.training.pictures import sheets
from hyperjax.training.preflight import require_trainable
from hyperjax.training.roster import Roster, noting_seen
from hyperjax.training.settings import ConfigLike, Settings, resolve, with_absolute_sources
from hyperjax.training.trained import TrainedModel, load
from hyperjax.training.workdir import Run, WorkFolder

log = logging.getLogger("hyperjax")
Arrays = Mapping[str, ArrayLike]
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

    >>> arrays = {"x": np.zeros((20, 9, 9), np.uint8), "y": ["cat", "dog"] * 10}
    >>> model = hj.train("quickstart", arrays, overrides={"epochs": 1, "model.width": 4})
    >>> model.class_names, model.result["accuracy"]
    (('cat', 'dog'), 0.5)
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
    settings: Settings,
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
            earlier = resuming.earlier_run(folder, settings)
        is_finished = earlier is not None and folder.read_result() is not None
        has_moved = earlier is not None and bool(changes.differences(earlier.config, settings))
        if is_finished and arrays is None and not has_moved:
            return _finished(folder, kind)

        devices.warn_of_unused_gpu()
        teaching = None if is_finished else teachers.named(settings, kind)
        inherited = earlier.inherited if earlier else transfer.inherited_options(settings)
        options = data.Options(**settings["data"] | inherited)
        if earlier:
            options = earlier.data_options(settings)
        check = functools.partial(require_trainable, settings, kind=kind, own_optax=own_optax)
        source = options.source if arrays is None else arrays
        dataset = data.open_dataset(source, options, check=None if is_finished else check)
        if earlier:
            resuming.require_same_data(folder, settings, dataset)
            dataset = dataclasses.replace(dataset, preprocessing=earlier.preprocessing)
            settings["data"]["fixed_statistics"] = earlier.config["data"]["fixed_statistics"]
        if is_finished:
            return _finished(folder, kind)

        if settings["patience"] and dataset.validation is None:
            raise UserError("--config.patience needs a --config.data.validation_fraction above 0.")
        shape, class_names = dataset.preprocessing.shape, dataset.class_names
        teacher = teachers.for_data(teaching, dataset) if teaching else None
        weights = {} if earlier else transfer.starting_weights(settings, kind, shape, class_names)
        if inherited and not earlier:
            log.info("Its preprocessing carries over, but for the data keys that are set.")

        fingerprint, roster = dataset.train.fingerprint(), Roster.of(dataset)
        run = Run(
            settings, class_names, dataset.preprocessing, fingerprint, bool(arrays), inherited
        )
        with devices.all_or_none():
            if not existed:
                _lock(folder, held)
                if folder.has_run() and devices.is_leader():
                    raise UserError(f"Another process has begun in {folder.path}. Run this again.")
        start = resuming.starting_point(folder, is_begun=earlier is not None)
        with devices.all_or_none():
            if devices.is_leader():
                folder.write_roster(roster)
                if has_moved or not earlier:
                    folder.write_run(run)
        model = building.create_model(settings, len(class_names), kind)
        log.info(
            "Training %s on %s images of %s in %d classes, with %d × %s, in %s.",
            *(settings["model"]["name"], f"{len(dataset.train):,}"),
            *("×".join(map(str, dataset.preprocessing.shape)), len(dataset.class_names)),
            *(jax.device_count(), jax.devices()[0].device_kind, folder.path),
        )
        if jax.devices()[0].platform == "cpu" and not library.in_use():
            log.info("Taking the slower JAX paths, because %s.", library.why_absent())
        held.enter_context(tuned_paths.recording(folder.path))
        history = Loop(
            settings, options, model, own_optax, dataset, folder, start or weights, teacher
        ).run()
        devices.wait_for_leader()
        test = noting_seen(dataset.test, roster.seen("test", dataset.test))
        return _score(folder, run, kind, history, test)


def _lock(folder: WorkFolder, held: contextlib.ExitStack) -> None:
    if devices.is_leader():
        held.enter_context(folder.lock())


def _finished(folder: WorkFolder, kind: own.ModelClass | None) -> TrainedModel:
    log.info("%s is already finished. To train again, give another --workdir.", folder.path)
    return load(folder.path, model=kind)


def _score(
    folder: WorkFolder, run: Run, kind: own.ModelClass | None, history: History, test: data.Split
) -> TrainedModel:
    checkpoints = Checkpoints(folder.checkpoints)
    best = checkpoints.agreed(lambda: checkpoints.best(history))
    assert best is not None
    trained = TrainedModel(run, best, history, folder.path, kind)
    scored = trained.evaluate(test)
    if caution := scored.caution():
        weigh = " or, if classes are rare, set class_weights=balanced"
        log.warning(
            "%s\nTrain for longer%s.", caution, "" if run.config["class_weights"] else weigh
        )
    pictures = sheets(trained, test) if devices.is_leader() else {}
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
