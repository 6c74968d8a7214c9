"""How the settings of two runs differ."""

import json
from collections.abc import Mapping
from typing import Any

from hyperjax.models import own
from hyperjax.training.keys import flat
from hyperjax.training.settings import Settings

# These do not change a run's results, so they may change when it resumes.
_INCIDENTAL = {
    "checkpoint_seconds",
    "steps_per_call",
    "teacher_model",  # The teacher is known by its weights, and by what it computes.
    "data.workers",
    "data.tfds_dir",
    "data.tfds_mirror",
    "data.fixed_statistics",  # A run that resumes keeps its own.
}
# These say where the data is. They may change if the data is the same.
_PLACES = {"data.source", "data.test_source"}


def differences(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """The keys that matter to the result and differ, with both values."""
    before, after = flat(old), flat(new)
    keys = (before.keys() | after.keys()) - _INCIDENTAL
    if own.short_name(before["model.name"]) == own.short_name(after["model.name"]):
        keys.remove("model.name")
    pairs = {key: (before.get(key), after.get(key)) for key in sorted(keys)}
    return {key: (then, now) for key, (then, now) in pairs.items() if then != now}


def is_move(changed: Mapping[str, tuple[Any, Any]]) -> bool:
    """Whether `differences` only give the data another place."""
    if not changed.keys() & _PLACES:
        return False
    return changed.keys() <= _PLACES | {"data.statistics_of"}  # A recipe sets that to the source.


def describe(changed: Mapping[str, tuple[Any, Any]]) -> str:
    """`differences` in words."""
    return "; ".join(
        f"{key} was {json.dumps(old)}, now {json.dumps(new)}" for key, (old, new) in changed.items()
    )
