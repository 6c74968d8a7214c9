"""A run's settings: a config with its defaults and overrides, checked, as plain JSON values."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from hyperjax import data
from hyperjax.data import affnist, user_path, with_own_statistics
from hyperjax.errors import UserError
from hyperjax.models import own
from hyperjax.training import keys
from hyperjax.training.building import create_model, named_class
from hyperjax.training.config_files import run_config_file
from hyperjax.weights import hub

Settings = dict[str, Any]
ConfigLike: TypeAlias = str | os.PathLike[str] | ConfigDict | Mapping[str, Any]


def resolve(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    model: own.ModelLike | None = None,
) -> Settings:
    """Checks a config, given as a file, a packaged name or its values, under dotted overrides.

    This runs a config file, and imports the model that it names, unless ``model`` takes its place.
    """
    if isinstance(config, str | os.PathLike):
        config = run_config_file(os.fspath(config))
    if model is not None:
        overrides = {**(overrides or {}), "model.name": own.name_of(model)}
    settings = completed(config.to_dict() if isinstance(config, ConfigDict) else config, overrides)
    create_model(settings, num_classes=2, kind=named_class(settings, model))
    return settings


def completed(config: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Settings:
    """`resolve` for values that may come from anyone: it runs no code that they name."""
    overrides = keys.flat(overrides or {})
    given = keys.defaults() | keys.flat(config) | overrides
    values = {key: _plain(key, value) for key, value in given.items()}
    for key in ("freeze", "optimiser.no_decay"):
        if isinstance(values[key], str):
            values[key] = [values[key]]
    keys.check(values)
    settings = unflatten_dict(values, sep=".")
    if own.is_own(values["model.name"]):
        settings["model"] = {k: v for k, v in settings["model"].items() if v is not None}
    overridden = [key.removeprefix("data.") for key in overrides]
    options = with_own_statistics(data.Options(**settings["data"]), overridden)
    settings["data"] = _plain("data", dataclasses.asdict(options))
    return settings


def with_absolute_sources(settings: Settings) -> Settings:
    """The same settings, with paths that lead to the data and the weights from any other folder."""

    def absolute(source: str) -> str:
        if source.startswith(affnist.PREFIX):
            return affnist.PREFIX + absolute(source.removeprefix(affnist.PREFIX))
        is_path = source not in ("", "sample", "arrays") and user_path(source).exists()
        return str(user_path(source).resolve()) if is_path else source

    paths = {key: absolute(settings["data"][key]) for key in ("source", "test_source")}
    # Whether they exist or not, since a run that resumes or is finished may no longer need them.
    weights = {
        key: str(user_path(settings[key]).resolve())
        for key in ("init_from", "teacher")
        if settings[key] and not settings[key].startswith(hub.PREFIX)
    }
    return settings | weights | {"data": settings["data"] | paths}


def _plain(key: str, value: Any) -> Any:
    """``value`` as a work folder gives it back."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        return np.dtype(item).name if key.endswith("dtype") else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=convert))
    except TypeError:
        raise UserError(
            f"--config.{key} must be text, numbers or a tuple, so that a work folder can store "
            f"it; got {value!r}."
        ) from None
