"""The paths that ``method="tuned"`` chose for a run, kept in its work folder.

Timings differ from start to start, and paths round differently. With this record, a resumed run and
all its processes compute the same. A choice holds only for the kind of device that made it: a path
that is accurate on one may not be on another, under TF32.
"""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

import jax

from hyperjax.errors import UserError
from hyperjax.ops import tuning
from hyperjax.ops.plan import default_device
from hyperjax.training import devices
from hyperjax.training.files import write_json

_NAME = "tuned.json"
_POLL_SECONDS = 0.2
# For each kind of device, each layer's method by its description.
Choices = dict[str, dict[str, str]]


def _device_kind() -> str:
    """That of the run's first device, on which all its processes agree."""
    return str(jax.devices(default_device().platform)[0].device_kind)


def read(workdir: Path) -> Choices:
    path = workdir / _NAME
    try:
        stored = dict(json.loads(path.read_bytes()))
        # A record that names no device is followed on a CPU alone, where every path is accurate.
        if any(isinstance(value, str) for value in stored.values()):
            return {"cpu": stored}
        return {kind: dict(methods) for kind, methods in stored.items()}
    except FileNotFoundError:
        return {}
    except (TypeError, ValueError):
        raise UserError(f"{path} is damaged. Delete it, and the layers are timed again.") from None


def recording(workdir: Path) -> contextlib.AbstractContextManager[None]:
    """The first process measures and writes. The others trace the same layers, and wait for it."""

    def decide(layer: str, measure: Callable[[], str]) -> str:
        kind = _device_kind()
        while layer not in (methods := (choices := read(workdir)).get(kind, {})):
            if devices.is_leader():
                write_json(workdir / _NAME, choices | {kind: methods | {layer: measure()}})
            else:
                time.sleep(_POLL_SECONDS)
        return methods[layer]

    return tuning.decided_by(decide)


def following(choices: Choices) -> contextlib.AbstractContextManager[None]:
    """For a trained model, which should not keep its user waiting for new timings."""
    return tuning.decided_by(lambda layer, _: choices.get(_device_kind(), {}).get(layer, "auto"))
