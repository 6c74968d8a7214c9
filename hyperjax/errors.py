"""The error for a user's mistake, and the advice that goes with it."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator

_LEAST_LIKENESS = 0.66  # One wrong letter in three.


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; commands show no traceback."""


@contextlib.contextmanager
def remedy_if_exhausted(remedy: str) -> Iterator[None]:
    """Turns running out of memory, on the host or a device, into a `UserError`."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        signs = ("RESOURCE_EXHAUSTED", "Out of memory", "std::bad_alloc")
        is_exhausted = isinstance(error, MemoryError) or any(sign in cause for sign in signs)
        if isinstance(error, UserError) or not is_exhausted:
            raise
        raise UserError(f"Out of memory. {cause[:200]}\n{remedy}") from error


def located(error: Exception, file: str) -> str:
    """An error in a user's code, with the last line of ``file`` that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == file]
    where = f"{file}, line {lines[-1]}" if lines else file
    return f"{where}: {type(error).__name__}: {error}"


def root_cause(error: BaseException) -> str:
    """The innermost error, in one line. A network library wraps it in several of its own."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")


def suggestion(given: str, known: Iterable[str], otherwise: str) -> str:
    """Offers the name that ``given`` is a slip for, if any. Of dotted ones, the last part tells."""

    def likeness(name: str) -> tuple[float, float]:
        last_parts = given.rpartition(".")[2], name.rpartition(".")[2]
        return _ratio(*last_parts), _ratio(given, name)

    nearest = max(known, key=likeness)
    return f"Did you mean {nearest!r}?" if likeness(nearest)[0] >= _LEAST_LIKENESS else otherwise


def _ratio(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio()
