"""The one validator of config values: a field's annotation says what it may be."""

import collections.abc
import contextlib
import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np

from hyperjax.errors import UserError


class Must(NamedTuple):
    """A condition for `typing.Annotated`. ``be`` ends the sentence "The key must be ..."."""

    be: str
    holds: Callable[[Any], object] = lambda _: True


Count = Annotated[int, Must("a whole number, 0 or more", lambda x: 0 <= x < 2**31)]
PositiveCount = Annotated[int, Must("a whole number, 1 or more", lambda x: 1 <= x < 2**31)]
Positive = Annotated[float, Must("a positive number", lambda x: x > 0)]
NotNegative = Annotated[float, Must("a number, 0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Must("at least 0 and below 1", lambda x: 0 <= x < 1)]
Factor = Annotated[float, Must("above 0 and at most 1", lambda x: 0 < x <= 1)]

_UNIONS = (typing.Union, types.UnionType)
_SEQUENCES = (tuple, list, collections.abc.Sequence)
_NOUNS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    types.NoneType: "None",
}


@dataclasses.dataclass(frozen=True)
class Section:
    """A node of the config. Its keys are converted to their types and checked as it is made.

    ``prefix`` leads to it from the root, as in ``"data."``. A field that takes no part in
    comparisons is no key: it holds code, which cannot be stored.
    """

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, hint in keys_of(type(self)).items():
            object.__setattr__(self, name, checked(self.prefix + name, getattr(self, name), hint))


def keys_of(section: type[Section]) -> dict[str, Any]:
    """The annotation of each key."""
    hints = typing.get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section) if field.compare}


def checked(key: str, value: Any, hint: Any) -> Any:
    """`converted`, with an error that names the dotted ``key``."""
    try:
        return converted(value, hint)
    except TypeError:
        raise UserError(f"--config.{key} must be {described(hint)}; got {value!r}.") from None


def converted(value: Any, hint: Any) -> Any:
    """``value`` as the type ``hint``, or `TypeError`. A type that JSON lacks takes any value.

    Sequences become tuples, and one item stands for a tuple of one.
    """
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if kind is Annotated:
        value = converted(value, parts[0])
        if all(part.holds(value) for part in parts if isinstance(part, Must)):
            return value
    elif kind in _UNIONS:
        for part in sorted(parts, key=lambda part: part is not type(value)):
            with contextlib.suppress(TypeError):
                return converted(value, part)
    elif kind in _SEQUENCES:
        is_many = isinstance(value, Iterable) and not isinstance(value, str)
        items = list(value) if is_many else [value]
        if kind is not tuple or not parts or parts[-1] is ...:
            parts = (parts[0] if parts else Any,) * len(items)
        if len(parts) == len(items):
            return tuple(map(converted, items, parts))
    elif kind is Literal:
        if value in parts:
            return value
    elif kind in _NOUNS:
        return _scalar(value, kind)
    elif kind is not collections.abc.Callable:
        return converted(value, tuple) if isinstance(value, list) else value
    raise TypeError(value)


def _scalar(value: Any, kind: type) -> Any:
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if kind is str:  # A class or a column may be named by a number.
        return str(value) if is_number else os.fspath(value)
    if kind is bool and value in (True, False):
        return bool(value)
    if kind in (int, float) and is_number and not isinstance(value, bool) and kind(value) == value:
        return kind(value)
    if kind is types.NoneType and value is None:
        return None
    raise TypeError(value)


def described(hint: Any) -> str:
    """What a value of the type ``hint`` must be, in words."""
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Annotated:
        return next((p.be for p in reversed(parts) if isinstance(p, Must)), described(parts[0]))
    if kind is Literal:
        return " or ".join(str(part) for part in parts if part != "")
    if kind in _UNIONS:
        return ", or ".join(map(described, parts))
    if kind in _SEQUENCES and parts and (kind is not tuple or parts[-1] is ...):
        return f"a tuple, each item {described(parts[0])}"
    return _NOUNS.get(hint) or str(hint)
