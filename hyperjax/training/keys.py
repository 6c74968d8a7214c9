"""The config's keys: their defaults, what they may be, and what they mean."""

import ast
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from hyperjax import data
from hyperjax.errors import UserError, suggestion
from hyperjax.models.catalogue import override_types
from hyperjax.models.own import is_own
from hyperjax.training.optimisation import OPTIMISERS, OWN, SCHEDULES


class _Check(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str


class Key(NamedTuple):
    default: Any
    check: _Check
    meaning: str


def _whole(least: int) -> _Check:
    return _Check(
        lambda x: type(x) is int and least <= x < 2**31, f"a whole number, {least} or more"
    )


def _number(allows: Callable[[float], bool], wanted: str) -> _Check:
    return _Check(lambda x: type(x) in (int, float) and math.isfinite(x) and allows(x), wanted)


def _one_of(*choices: str) -> _Check:
    return _Check(lambda x: x in choices, " or ".join(choices))


def _list_of(check: _Check, value: Any) -> bool:
    return type(value) is list and all(map(check.allows, value))


_TEXT = _Check(lambda x: type(x) is str, "text")
_FRACTION = _number(lambda x: 0 <= x < 1, "at least 0 and below 1")
_FACTOR = _number(lambda x: 0 < x <= 1, "above 0 and at most 1")
_POSITIVE = _number(lambda x: x > 0, "a positive number")
_NOT_NEGATIVE = _number(lambda x: x >= 0, "a number, 0 or more")
_PATTERNS = _Check(lambda x: _list_of(_TEXT, x), "patterns, like stem*,stage1*")
_WEIGHTS = _Check(
    lambda x: x in (None, "balanced") or (x and _list_of(_POSITIVE, x)),
    "balanced, or a positive number for each class",
)
_MODEL_CHECKS = {
    int: _whole(1),
    bool: _Check(lambda x: type(x) is bool, "True or False"),
    str: _TEXT._replace(wanted="a name"),
    tuple: _Check(lambda x: x and _list_of(_whole(1), x), "like (2,2,2,2)"),
}
# The trainer's own. `hyperjax.data` and the models declare and check theirs.
KEYS = {
    "seed": Key(0, _whole(0), "Seeds the weights, the order of the data and all that is random"),
    "epochs": Key(10, _whole(1), "Passes over the data. The schedule stretches with them"),
    "batch_size": Key(128, _whole(1), "Examples in a step, over all devices"),
    "accumulate": Key(1, _whole(1), "Computes a batch in this many parts, to save memory"),
    "steps_per_call": Key(0, _whole(0), "Steps in one call to an accelerator; 0 to suit it"),
    "dtype": Key("float32", _one_of("float32", "bfloat16"), "Of the activations; or bfloat16"),
    "checkpoint_seconds": Key(600.0, _NOT_NEGATIVE, "How often to save within an epoch"),
    "init_from": Key("", _TEXT, "A work folder, a weights file or hf:OWNER/NAME to start from"),
    "freeze": Key((), _PATTERNS, "Patterns of the parameters that stay as they are"),
    "phm": Key(0, _whole(0), "Makes the model's real layers PHM layers of this n; 0 for none"),
    "teacher": Key("", _TEXT, "The work folder of a model whose scores this one learns to match"),
    "teacher_model": Key("", _TEXT, "Its class, as net.py:Net, if it is your own and another"),
    "teacher_weight": Key(0.5, _FACTOR, "The teacher's share of the loss"),
    "teacher_temperature": Key(2.0, _POSITIVE, "Softens both models' scores before they meet"),
    "label_smoothing": Key(0.0, _FRACTION, "The share of a target that all classes divide"),
    "mixup": Key(0.0, _NOT_NEGATIVE, "The α of mixup, which blends two examples"),
    "cutmix": Key(0.0, _NOT_NEGATIVE, "The α of CutMix, which pastes in a part of another example"),
    "class_weights": Key(None, _WEIGHTS, "balanced, or a weight for each class"),
    "ema": Key(0.0, _FRACTION, "The decay of an average of the weights, which is then the model"),
    "patience": Key(0, _whole(0), "Stops after this many epochs with no better validation"),
    "optimiser.name": Key("adam", _one_of(*OPTIMISERS, OWN), f"One of {', '.join(OPTIMISERS)}"),
    "optimiser.learning_rate": Key(1e-3, _POSITIVE, "The peak"),
    "optimiser.momentum": Key(0.9, _FRACTION, "Nesterov's for SGD, and β₁ for Adam"),
    "optimiser.weight_decay": Key(0.0, _NOT_NEGATIVE, "Added to the gradient, except by adamw"),
    "optimiser.no_decay": Key((), _PATTERNS, "Patterns of the parameters that do not decay"),
    "optimiser.clip_norm": Key(0.0, _NOT_NEGATIVE, "The most that the gradient's norm may be"),
    "schedule.name": Key("cosine", _one_of(*SCHEDULES, OWN), f"One of {', '.join(SCHEDULES)}"),
    "schedule.warmup_fraction": Key(0.0, _FRACTION, "The share of steps in which the rate rises"),
    "schedule.least_warmup_steps": Key(0, _whole(0), "No warm-up is steeper than one this long"),
    "schedule.decay": Key(0.96, _FACTOR, "A staircase's factor"),
    "schedule.stairs": Key(50, _whole(1), "A staircase's steps in the whole run"),
    "schedule.floor": Key(0.0, _FRACTION, "The share of the peak at which a staircase stops"),
    "model.name": Key("qcn", _MODEL_CHECKS[str], "A model's name, or your own as net.py:Net"),
}


def defaults() -> dict[str, Any]:
    """By dotted key."""
    return {
        **{name: key.default for name, key in KEYS.items()},
        **{f"model.{name}": None for name in override_types()},
        **{f"data.{field.name}": field.default for field in dataclasses.fields(data.Options)},
    }


def default_config() -> ConfigDict:
    """Every key, with its default. A model's option that is None keeps the model's own value."""
    return ConfigDict(unflatten_dict(defaults(), sep="."), type_safe=False)


def flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return flatten_dict(dict(values), sep=".")


def is_model_field(key: str) -> bool:
    return key.startswith("model.") and key.count(".") == 1 and key not in KEYS


def check(values: Mapping[str, Any]) -> None:
    """Refuses unknown keys and bad values. A user's own model is checked when it is made."""
    checks = {name: key.check for name, key in KEYS.items()}
    has_own_model = is_own(values["model.name"])
    for name, kind in override_types().items():
        if not has_own_model and values[f"model.{name}"] is not None:
            checks[f"model.{name}"] = _MODEL_CHECKS[kind]
    known = defaults()
    for key, value in values.items():
        if not (has_own_model and is_model_field(key)):
            _require_known(key, known)
        if key in checks and not checks[key].allows(value):
            raise UserError(f"--config.{key} must be {checks[key].wanted}; got {value!r}.")
    if values["accumulate"] > values["batch_size"]:
        raise UserError("--config.accumulate cannot be more than --config.batch_size.")


def parse_value(key: str, text: str) -> Any:
    """The value of ``--config.KEY=text``: text where the key takes text, else a Python literal."""
    known = defaults()
    if not is_model_field(key):  # Which there are depends on the model.
        _require_known(key, known)
    if isinstance(known.get(key), str):
        return text
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text.split(",") if isinstance(known.get(key), tuple) else text


def _require_known(key: str, known: Mapping[str, Any]) -> None:
    if key not in known:
        advice = suggestion(key, known, "The manual lists the keys, and so does hyperjax list.")
        raise UserError(f"Unknown config key {key!r}. {advice}")
