"""Where a user's path leads, and where Seatrial keeps what only saves time."""

import os
from pathlib import Path


def path_of(name: str) -> Path:
    """As a shell reads it: the `~` of a user who does not exist stays, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial"
