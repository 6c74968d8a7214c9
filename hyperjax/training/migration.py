"""Brings the ``run.json`` of an earlier format up to the current one."""

from typing import Any


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format_version"] < 2:
        stored = stored | {"preprocessing": {"pixel_ranges": ()} | stored["preprocessing"]}
    return stored
