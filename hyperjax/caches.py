"""Where hyperjax keeps what it can make again."""

import contextlib
import dataclasses
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger("hyperjax")


def cache_folder() -> Path:
    """``$XDG_CACHE_HOME/hyperjax`` on any system, or else the system's own place for caches."""
    import platformdirs

    # Unlike Path.expanduser, this does not fail for a user who has no home.
    home = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "")))  # noqa: PTH111
    # XDG's specification ignores a relative path, and so a URL.
    return home / "hyperjax" if home.is_absolute() else platformdirs.user_cache_path("hyperjax")


@dataclasses.dataclass(frozen=True)
class DiskCache:
    """Bytes by key, in the subfolder ``name`` of `cache_folder`. Processes may share it.

    It takes at most ``size_limit`` bytes: the least recently used entries make room. A cache
    that is damaged or read-only costs time, but raises nothing.
    """

    name: str
    size_limit: int

    def get(self, key: str) -> bytes | None:
        """What `set` stored, or None if that is missing or fails its checksum."""
        try:
            with self._open() as cache:
                value, checksum = cache.get(key, tag=True)
        except OSError:
            return None
        return value if isinstance(value, bytes) and checksum == zlib.crc32(value) else None

    def set(self, key: str, value: bytes) -> None:
        """Stores ``value``, unless it alone is over the limit."""
        if len(value) > self.size_limit:
            return
        try:
            with self._open() as cache:
                cache.set(key, value, tag=zlib.crc32(value))
                while cache.volume() > self.size_limit and len(cache):
                    cache.set("", b"")  # Each write evicts one entry, where `cull` evicts ten.
        except OSError as error:
            log.warning(
                "Cannot cache in %s: %s. Delete that folder, or set XDG_CACHE_HOME.",
                cache_folder() / self.name,
                error,
            )

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """The `diskcache.Cache`. Every failure of its own is an `OSError`."""
        import sqlite3

        import diskcache

        class NoPickles(diskcache.Disk):
            """Unpickling runs code, and others may be able to write to the folder."""

            def fetch(self, mode: int, *entry: Any) -> Any:
                return None if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, *entry)

        folder = str(cache_folder() / self.name)
        if "$" in folder:  # diskcache expands variables in its path, and has no escape.
            os.environ["HYPERJAX_DOLLAR"] = "$"
        try:
            with diskcache.Cache(
                folder.replace("$", "${HYPERJAX_DOLLAR}"),
                disk=NoPickles,
                size_limit=self.size_limit,
                eviction_policy="least-recently-used",
                cull_limit=1,
                # A write-ahead log and a memory map do not work in a home folder on the network.
                sqlite_journal_mode="truncate",
                sqlite_mmap_size=0,
                sqlite_synchronous=0,  # Opening writes many times. The checksum finds any loss.
            ) as cache:
                yield cache
        except (sqlite3.Error, diskcache.Timeout) as error:
            raise OSError(error) from error
