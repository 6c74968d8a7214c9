"""An export gets passed on, so its paths lead from the file, and name no folder above that."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict

from hyperjax.data import affnist
from hyperjax.models import own
from hyperjax.training.keys import flat
from hyperjax.training.settings import Settings

PATH_KEYS = ("data.source", "data.test_source", "data.statistics_of", "init_from", "teacher")
MODEL_KEYS = ("model.name", "teacher_model")
MACHINE_KEYS = ("data.tfds_dir", "data.tfds_mirror")
Result = dict[str, Any] | None


def relative(config: Settings, result: Result, folder: Path) -> tuple[Settings, Result]:
    """For a file in ``folder``. A path that would have to leave the home folder is cut short."""

    def convert(path: str) -> str:
        if not Path(path).is_absolute():
            return path
        shared = Path(os.path.commonpath([path, folder]))
        is_private = shared in Path.home().parents or shared == shared.parent
        return f"./{Path(path).name if is_private else os.path.relpath(path, folder)}"

    values = flat(config) | dict.fromkeys(MACHINE_KEYS, "")
    values |= {key: Path(values[key]).name for key in MODEL_KEYS if own.is_own(values[key])}
    return _converted(values, result, convert)


def absolute(config: Settings, folder: Path) -> Settings:
    """The inverse of `relative`, wherever the file now is."""

    def convert(path: str) -> str:
        return os.path.normpath(folder / path) if path.startswith("./") else path

    return _converted(flat(config), None, convert)[0]


def _converted(
    values: dict[str, Any], result: Result, convert: Callable[[str], str]
) -> tuple[Settings, Result]:
    paths = {values[key].removeprefix(affnist.PREFIX) for key in PATH_KEYS}
    changed = {path: convert(path) for path in sorted(paths, key=len, reverse=True) if path}

    def described(figures: dict[str, Any]) -> dict[str, Any]:
        text = figures["data"]
        for old, new in changed.items():
            text = text.replace(old, new)
        whole = figures.get("whole_split")
        return figures | {"data": text} | ({"whole_split": described(whole)} if whole else {})

    for key in PATH_KEYS:
        path = values[key].removeprefix(affnist.PREFIX)
        values[key] = values[key].removesuffix(path) + changed.get(path, path)
    return unflatten_dict(values, sep="."), result and described(result)
