"""The fields of a user's own model, whose class may be edited after its run has begun."""

import json
from collections.abc import Collection

from hyperjax.models import own
from hyperjax.training.settings import Settings


def with_defaults(settings: Settings, kind: own.ModelClass | None) -> Settings:
    """A run records the defaults, so that editing one later does not change it."""
    defaults = json.loads(json.dumps(own.plain_defaults(kind))) if kind else {}
    return settings | {"model": defaults | settings["model"]}


def as_begun(
    settings: Settings, kind: own.ModelClass | None, begun: Settings, defaulted: Collection[str]
) -> Settings:
    """`with_defaults` for a run that has ``begun``, and that left the ``defaulted`` fields open.

    A field that the class has gained or lost since is no difference. What it computes decides.
    """
    given, then = settings["model"], begun["model"]
    if kind is None or own.class_name(then["name"]) != own.class_name(given["name"]):
        return with_defaults(settings, kind)
    filled, fields = with_defaults(settings, kind)["model"], own.fields(kind)
    defaults = {name: value for name, value in filled.items() if name in then}
    kept = {name: value for name, value in then.items() if name in defaulted or name not in fields}
    return settings | {"model": defaults | kept | given}


def without_removed(settings: Settings, kind: own.ModelClass | None) -> Settings:
    """Without the fields that the class no longer has."""
    if kind is None:
        return settings
    known = {"name", *own.fields(kind)}
    return settings | {"model": {k: v for k, v in settings["model"].items() if k in known}}
