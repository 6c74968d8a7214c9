"""Config files: the packaged ones, and a user's."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hyperjax.data import user_path
from hyperjax.errors import UserError, located, suggestion


def packaged_configs() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def run_config_file(name: str) -> ConfigDict | Mapping[str, Any]:
    packaged = packaged_configs()
    path = user_path(name) if user_path(name).is_file() else packaged.get(name)
    if path is None:
        advice = suggestion(Path(name).stem, packaged, f"The packaged are {', '.join(packaged)}.")
        raise UserError(f"No config file or packaged config is called {name!r}. {advice}")
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:  # It is the user's code, and may raise anything.
        raise UserError(
            f"{located(error, str(path))}\n"
            "A config is a Python file whose get_config() returns a ConfigDict."
        ) from None
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{path}: get_config() must return a ConfigDict; got {config!r}.")
    return config
