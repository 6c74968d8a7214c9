import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from hyperjax import schema
from hyperjax.errors import UserError


@pytest.mark.parametrize(
    ("hint", "given", "wanted"),
    [
        (int, 1e3, 1000),
        (int, np.int64(3), 3),
        (float, 1, 1.0),
        (bool, 0, False),
        (str, Path("a"), "a"),
        (tuple[str, ...], "a,b", ("a,b",)),
        (tuple[str, ...], [1, "b"], ("1", "b")),
        (tuple[int, ...], np.array([2, 3]), (2, 3)),
        (tuple[int, float], [1, 2], (1, 2.0)),
        (float | int, 2, 2),
        (schema.Count | None, None, None),
        (object, [1, [2]], (1, (2,))),
    ],
)
def test_value_takes_its_type(hint, given, wanted):
    assert repr(schema.converted(given, hint)) == repr(wanted)


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        (int, 1.5),
        (int, True),
        (int, "1"),
        (float, float("nan")),
        (bool, 2),
        (bool, "no"),
        (str, None),
        (tuple[int, int], [1]),
        (tuple[schema.Positive, ...], [1, 0]),
        (Literal["a"], "b"),
        (schema.Fraction, 1),
        (Callable[[], int], "relu"),
    ],
)
def test_other_value_is_refused(hint, given):
    with pytest.raises(TypeError):
        schema.converted(given, hint)


def test_section_names_the_key_and_what_it_takes():
    @dataclasses.dataclass(frozen=True)
    class Part(schema.Section):
        prefix = "part."
        size: schema.PositiveCount = 1

    assert Part(2.0) == Part(2)
    with pytest.raises(UserError, match=r"^--config.part.size must be a whole .*1 or more; got 0"):
        Part(0)
