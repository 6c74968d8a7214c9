"""Lets a run save before SIGTERM or Ctrl-C ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals received, in place of acting on them. A second Ctrl-C acts."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            stop(number)
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ()
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def stop(number: int) -> NoReturn:
    """Ends the program as the signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def reclaim_sigterm() -> None:
    """`jax.distributed.initialize` takes SIGTERM behind Python's back, and then ignores it."""
    if _is_main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _is_main_thread() -> bool:
    """Python lets no other handle signals."""
    return threading.current_thread() is threading.main_thread()
