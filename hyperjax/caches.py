"""Where hyperjax keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    # Unlike Path.expanduser, this does not fail for a user who has no home.
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", ""))  # noqa: PTH111
    if not Path(home).is_absolute():  # XDG's specification ignores such a value, a URL too.
        home = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "hyperjax")
