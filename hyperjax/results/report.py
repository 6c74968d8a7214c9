"""One self-contained HTML page about some runs. ``templates/`` lays it out."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from flax.traverse_util import flatten_dict

from hyperjax.data import Preprocessing, as_picture
from hyperjax.errors import UserError
from hyperjax.models import CapsuleNet, custom
from hyperjax.results import mistakes, pictures, redaction
from hyperjax.results.grid import as_flag, run_folders
from hyperjax.training.checkpoints import best_epoch
from hyperjax.training.evaluation import Evaluation
from hyperjax.training.trained import Overrides, TrainedModel, load, sheets
from hyperjax.training.validate import parameter_count
from hyperjax.training.workdir import Run, WorkFolder

log = logging.getLogger("hyperjax")

_MISTAKES, _CONFUSIONS = 24, 10
# With more classes than this, the confusion matrix is a picture and not a table.
_MOST_CLASSES_IN_A_TABLE = 30
_MOST_ROWS_IN_A_PICTURE = 1000
_CHARTS = {"loss": "Loss", "accuracy": "Accuracy", "learning_rate": "Learning rate"}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What to score: another ``source``, or the run's own data."""

    source: str | None = None
    validation_only: bool = False
    include_seen: bool = False
    overrides: Overrides = None


def find_runs(paths: Sequence[str]) -> list[WorkFolder]:
    """The work folders given, a grid's folder standing for all its runs."""
    found: dict[Path, WorkFolder] = {}
    for path in paths:
        given = WorkFolder(path)
        for folder in run_folders(given.path) or [given]:
            folder.read_run()  # Refuses what is no run before any is scored.
            found.setdefault(folder.path.resolve(), folder)
    return list(found.values())


def render(folders: Sequence[WorkFolder], scoring: Scoring, models: Sequence[str] = ()) -> str:
    """``models`` names custom ones, for the runs that have one."""
    stored = [folder.read_run() for folder in folders]
    kinds = [_model_class(run, models) for run in stored]
    configs = [run.config.flat() for run in stored]
    keys = dict.fromkeys(key for config in configs for key in config)
    configs = [keys | config for config in configs]  # A user's model has keys of its own.
    names = redaction.run_names([folder.path.resolve() for folder in folders], configs)
    runs: list[dict[str, Any]] = [
        {
            "name": names[index],
            "colour": pictures.colour(index),
            "config": {key: as_flag(x) for key, x in redaction.config(configs[index]).items()},
        }
        | _describe(folder, kinds[index], scoring)
        for index, folder in enumerate(folders)
    ]
    histories = [run["history"] for run in runs]
    logged = {key.removeprefix("train_") for epochs in histories for e in epochs for key in e}
    charts = {metric: title for metric, title in _CHARTS.items() if metric in logged}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hyperjax.results"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": "{:.2%}".format,
        "whole": "{:,.0f}".format,
        "thumbnail": pictures.thumbnail,
    }
    return environment.get_template("report.html").render(
        runs=runs,
        varied=[key for key in keys if any(config[key] != configs[0][key] for config in configs)],
        charts={title: pictures.curves(histories, metric) for metric, title in charts.items()},
        nudges=pictures.NUDGES,
    )


def _model_class(run: Run, models: Sequence[str]) -> custom.ModelClass | None:
    """Of the user's ``models``, the one in the run's file if there is one, or else of its class."""
    name = run.config.model.name
    if not custom.is_custom(name):
        return None

    def likeness(other: str) -> tuple[bool, bool]:
        is_same_class = custom.class_name(other) == custom.class_name(name)
        return is_same_class, custom.short_name(other) == custom.short_name(name)

    return run.with_model(max(models, key=likeness, default=None)).config.code.model


def _describe(
    folder: WorkFolder, kind: custom.ModelClass | None, scoring: Scoring
) -> dict[str, Any]:
    """All that can be said of a run, and a note of why if that is not everything."""
    run, history, result = folder.read_run(), folder.read_history(), folder.read_result()
    sources = [scoring.source or "", run.config.data.source, run.config.data.test_source]
    facts = {
        "history": history,
        "is_finished": result is not None,
        "validation_accuracy": best_epoch(history).get("validation_accuracy"),
        "test_accuracy": result["accuracy"] if result and not scoring.validation_only else None,
        "speed": np.median([e["images_per_second"] for e in history]) if history else None,
    }
    if not folder.checkpoints.steps():
        lack = "'s checkpoints are gone" if folder.has_progress() else " has no checkpoint yet"
        return facts | {"note": f"This run{lack}."}
    trained = load(folder.path, model=kind)
    params = trained.variables["params"]
    facts |= {
        "epoch": 1 + sum(epoch["step"] < trained.step for epoch in history),
        "parameters": parameter_count(trained.variables),
        "rules": {
            "/".join(path): np.asarray(array, np.float32)
            for (*path, name), array in flatten_dict(params).items()
            if name == "rule" and array.ndim == 3
        },
    }
    log.info("Scoring %s.", folder.path)
    if scoring.source is not None:
        scored = trained.evaluate(
            scoring.source, include_seen=scoring.include_seen, overrides=scoring.overrides
        )
    else:
        try:
            if result is not None and not scoring.validation_only:
                scored = trained.evaluate(include_seen=scoring.include_seen)
                if scored.whole:  # A result of format 2 may count seen images.
                    facts["test_accuracy"] = scored.accuracy
            else:
                scored = trained.evaluate_validation()
        except UserError as error:  # The curves are worth having without the data.
            log.warning("%s is shown without pictures. %s", folder.path, error)
            # The error stays off the page, since it may name any file.
            source = redaction.description(run.config.data.source, sources)
            return facts | {"note": f"No held-out images of {source} could be scored."}
    facts |= _mistakes(scored, trained.preprocessing, sources)
    drawn = sheets(trained, scored.split)
    facts["pictures"] = {name: pictures.data_url(sheet) for name, sheet in drawn.items()}
    return facts | (_capsules(trained, scored) if isinstance(trained.model, CapsuleNet) else {})


def _mistakes(
    scored: Evaluation, preprocessing: Preprocessing, sources: Sequence[str]
) -> dict[str, Any]:
    classes = len(scored.class_names)
    counts = mistakes.pooled_confusion(scored, _MOST_ROWS_IN_A_PICTURE)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    is_small = classes <= _MOST_CLASSES_IN_A_TABLE
    worst = mistakes.worst_mistakes(scored, _MISTAKES)
    return {
        "scored": scored,
        "data": redaction.description(scored.split.description, sources),
        "examples": np.bincount(scored.split.labels, minlength=classes),
        "counts": counts,
        "shares": shares,
        "heat_map": None if is_small else pictures.heat_map(shares),
        "confusions": mistakes.commonest_confusions(scored, _CONFUSIONS),
        "mistakes": [
            m._replace(
                name=redaction.example(m.name, sources), pixels=as_picture(m.pixels, preprocessing)
            )
            for m in worst
        ],
    }


def _capsules(trained: TrainedModel, scored: Evaluation) -> dict[str, Any]:
    split = scored.split
    clearest = scored.scores[np.arange(len(split)), split.labels].argmax()
    ((pixels,),) = split.batches(np.array([[clearest]]))
    return {
        "example": {
            "pixels": as_picture(pixels, trained.preprocessing),
            "guess": scored.class_names[scored.predictions[clearest]],
        },
        "dimensions": pictures.capsule_dimensions(trained, pixels),
    }
