"""Process-wide settings, which a command may make and a library may not."""

import contextlib
import ctypes
import io
import logging
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from hyperjax.caches import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_COMPILED_BYTES = 2**30


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Call it before JAX starts its threads.

    On a CPU, XLA allocates a step's scratch memory anew at each call. glibc gives any block over
    32 MB back to the system, and then every page of it faults again in the next step.
    """
    if platform.libc_ver()[0] == "glibc" and not Path("/dev/nvidiactl").exists():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)  # Other arenas cannot hold a block over 64 MB.


def cache_compilations() -> None:
    """Turns JAX's persistent compilation cache on, unless the user has given it a folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # JAX drops the least recently used, but only in a folder that began with a limit.
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_compilation_cache_max_size", _MOST_COMPILED_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    folder = str(jax.config.values["jax_compilation_cache_dir"])
    if "://" not in folder and not _is_writable(Path(folder)):
        # On a GPU, XLA ends a compilation whose tuning results it cannot store there.
        jax.config.update("jax_enable_compilation_cache", False)
        logging.getLogger("hyperjax").warning(
            "Cannot write to %s, so nothing compiled is kept. Set JAX_COMPILATION_CACHE_DIR.",
            folder,
        )
    if not folder.isprintable():  # XLA keeps files of its own there, and takes only UTF-8 paths.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def disable_compilation_cache() -> None:
    """Several processes must do without it. Call it before anything is compiled.

    Only process 0 writes the cache. On GPUs, one that finds a program there leaves the others
    waiting for its share of the tuning, and no process can tell whether the rest see its folder.
    """
    jax.config.update("jax_enable_compilation_cache", False)


def disable_preallocation() -> None:
    """Has JAX take a GPU's memory as it needs it, and not 75% at the start."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def drop_unwanted_output() -> None:
    """Python would complain, as it exits, of what it cannot write to a closed pipe."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def escape_unencodable() -> None:
    """Escapes the characters that the terminal's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def messages_on_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("hyperjax"), logging.StreamHandler()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
