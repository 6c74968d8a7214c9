"""A report gets passed on, so it names files and folders without the folders above them."""

import collections
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from hyperjax.data import affnist, tfds, user_path
from hyperjax.weights import hub

# In any other key, a slash may be a path's. That covers the fields of a user's own model.
_NOT_PATHS = ("freeze", "optimiser.no_decay", "data.class_names", "data.exclude_classes")


def config(flat: Mapping[str, Any]) -> dict[str, Any]:
    """``flat`` has dotted keys."""
    return {key: value if key in _NOT_PATHS else _value(value) for key, value in flat.items()}


def description(text: str, sources: Sequence[str]) -> str:
    """A split's description, which names one of ``sources`` as it was given."""
    for source in sorted(sources, key=len, reverse=True):
        path = source.removeprefix(affnist.PREFIX)
        text = text.replace(path, _value(path))
    return text


def example(name: str, sources: Sequence[str]) -> str:
    """A file from its source folder down, or else by its own name."""
    if name.startswith(affnist.PREFIX):
        return affnist.PREFIX + example(name.removeprefix(affnist.PREFIX), sources)
    file = PurePath(os.path.normpath(name))
    for source in filter(None, sources):
        folder = user_path(source.removeprefix(affnist.PREFIX))
        if file.is_relative_to(folder):
            return (folder.name / file.relative_to(folder)).as_posix()
    return _value(name)


def run_names(folders: Sequence[Path], flat_configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Runs that would have the same name are numbered."""
    names = [_run_name(folder, flat) for folder, flat in zip(folders, flat_configs, strict=True)]
    counts = collections.Counter(names)
    return [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names, 1)]


def _run_name(folder: Path, flat: Mapping[str, Any]) -> str:
    if not folder.name.startswith("seed="):
        return folder.name
    # A grid spells the varied values, paths too, in the name of the folder above its seeds.
    variant, shown = folder.parent.name, config(flat)
    varied = [key for key in sorted(flat) if f",{key}=" in f",{variant}"]
    if any(shown[key] != flat[key] for key in varied):
        variant = ",".join(f"{key}={shown[key]}" for key in varied)
    return f"{variant}/{folder.name}"


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [_value(item) for item in value]
    if isinstance(value, dict):
        return {_value(key): _value(item) for key, item in value.items()}
    if not isinstance(value, str) or value.startswith((hub.PREFIX, tfds.PREFIX)):
        return value
    if value.startswith(affnist.PREFIX):
        return affnist.PREFIX + _value(value.removeprefix(affnist.PREFIX))
    return PurePath(value).name or value
