"""Opens a run's data, so that what it holds out is new to the model. Nothing is written."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from jax.typing import ArrayLike

from hyperjax import data
from hyperjax.data import TEST, VALIDATION
from hyperjax.errors import UserError
from hyperjax.models import own
from hyperjax.training import ancestry, model_fields, notices, resuming, same_training, transfer
from hyperjax.training.held_out import Selection
from hyperjax.training.lineage import Lineage
from hyperjax.training.loop import epoch_steps
from hyperjax.training.optimisation import OwnOptax
from hyperjax.training.preflight import require_trainable
from hyperjax.training.settings import Settings
from hyperjax.training.workdir import Run, WorkFolder

Arrays = Mapping[str, ArrayLike]


class Opened(NamedTuple):
    run: Run
    dataset: data.Dataset
    lineage: Lineage


def new_run(
    given: Settings,
    arrays: Arrays | None,
    kind: own.ModelClass | None,
    own_optax: OwnOptax,
) -> Opened:
    settings = model_fields.with_defaults(given, kind)
    inherited = transfer.inherited_options(settings)
    options = data.Options(**settings["data"] | inherited)
    source = options.source if arrays is None else arrays
    lineage = ancestry.of_parents(settings, source)
    check = functools.partial(require_trainable, settings, kind=kind, own_optax=own_optax)
    dataset = data.open_dataset(source, options, check=check, ancestors=lineage.ancestors)
    drawn = [split for split in (dataset.validation, dataset.test) if split]
    if lineage.may_hide_seen(source) and any(s.is_drawn_with(dataset.train) for s in drawn):
        raise UserError(
            f"An earlier run of this model trained on {source}, which has changed since, and that "
            "run does not record its images. So none can be held out.\nPut that data back as it "
            "was and the new data in another place, or give it validation and test splits of new "
            "images."
        )
    run = Run(
        settings,
        dataset.class_names,
        dataset.preprocessing,
        dataset.train.fingerprint(),
        arrays is not None,
        inherited,
        defaulted_fields=tuple(sorted(settings["model"].keys() - given["model"].keys())),
        parent_checksums=same_training.parent_checksums(settings),
    )
    total_steps = settings["epochs"] * epoch_steps(settings, dataset)
    probe = same_training.optimiser_probe(run, kind, own_optax, total_steps)
    return Opened(dataclasses.replace(run, optimiser_probe=probe), dataset, lineage)


def begun_run(
    folder: WorkFolder,
    earlier: Run,
    settings: Settings,
    arrays: Arrays | None,
    kind: own.ModelClass | None,
    own_optax: OwnOptax,
) -> Opened:
    """The data must be what it was."""
    source = settings["data"]["source"] if arrays is None else arrays
    lineage = folder.read_lineage() or ancestry.of_parents(earlier.config, source)
    kept = model_fields.without_removed(settings, kind)
    check = functools.partial(
        require_trainable, kept, kind=kind, own_optax=own_optax, is_begun=True
    )
    dataset = earlier.open_dataset(
        source, lineage, settings, None if folder.read_result() else check
    )
    resuming.require_same_data(folder, settings, dataset)
    dataset = dataclasses.replace(dataset, preprocessing=earlier.preprocessing)
    if same_training.lacks_probe(folder, kind):
        same_training.require_recorded_loss(folder, earlier, kind, dataset)
    fixed = {"fixed_statistics": earlier.config["data"]["fixed_statistics"]}
    config = settings | {"data": settings["data"] | fixed}
    run = dataclasses.replace(earlier, config=config, source_is_arrays=arrays is not None)
    return Opened(run, dataset, lineage)


def held_out(run: Run, dataset: data.Dataset, lineage: Lineage) -> tuple[data.Dataset, Selection]:
    """The data with only unseen images to validate on, and what is to be tested."""
    if dataset.validation and run.keeps_out_seen:
        validation = Selection.of(dataset.validation, lineage, VALIDATION, is_benchmark=False)
        notices.tell_of_seen(VALIDATION, validation, run.class_names)
        dataset = dataclasses.replace(dataset, validation=validation.unseen() or None)
    if run.config["patience"] and dataset.validation is None:
        raise UserError(
            "--config.patience needs validation images that nothing has trained on. Raise "
            "--config.data.validation_fraction, or add images."
        )
    test = Selection.of(dataset.test, lineage, TEST, is_benchmark=True)
    notices.tell_of_seen(TEST, test, run.class_names)
    return dataset, test
