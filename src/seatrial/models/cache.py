"""Keeps converted models on disk. An entry is whole or absent, whenever its maker is killed."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from seatrial.core.errors import UsageError
from seatrial.core.folders import cache_root

Progress = Callable[[str], None]
"""Says what a long step is doing. Each call also restarts the deadline for converting."""

FORMAT = 1
LIMIT_BYTES = 20 << 30
_IN_USE_SECONDS = 24 * 3600
_SIZES = ".sizes"


def cache_folder() -> Path:
    return cache_root() / "models"


def cached(label: str, key: object, make: Callable[[Path], None], progress: Progress) -> Path:
    """The folder that `make` filled, now or earlier. `repr(key)` must hold all that the result depends on."""
    root = cache_folder()
    entry = root / f"{label}-{hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:20]}"
    partial, lock = entry.with_name(f"{entry.name}.partial"), FileLock(f"{entry}.lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=5)
            except Timeout:
                progress("waiting for another process that is converting the same model")
        if not _is_whole(entry):
            for folder in (entry, partial):
                shutil.rmtree(folder, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                _seal(partial)
                partial.replace(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        entry.touch()
    except OSError as error:
        place = Path(str(error.filename or root))
        if not (place.is_relative_to(root) or root.is_relative_to(place)):
            raise
        raise UsageError(f"cannot write in {root}: {error.strerror or error}. XDG_CACHE_HOME moves it.") from error
    finally:
        lock.release()
    with suppress(OSError):
        _evict(root)
    return entry


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _SIZES)


def _listing(folder: Path) -> str:
    return "".join(f"{path.stat().st_size} {path.relative_to(folder)}\n" for path in _files(folder))


def _seal(folder: Path) -> None:
    """Without the sync, a power cut could leave the entry's name on disk and not its bytes."""
    for path in _files(folder):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    (folder / _SIZES).write_text(_listing(folder))


def _is_whole(entry: Path) -> bool:
    return (entry / _SIZES).is_file() and (entry / _SIZES).read_text(errors="replace") == _listing(entry)


def _evict(root: Path) -> None:
    """Drops the least recently used entries that are over the limit, but none that a run may still be reading."""
    total = 0
    for entry in sorted((path for path in root.iterdir() if path.is_dir()), key=lambda path: -path.stat().st_mtime):
        total += sum(path.stat().st_size for path in _files(entry))
        stale = time.time() - entry.stat().st_mtime > _IN_USE_SECONDS
        if stale and (total > LIMIT_BYTES or entry.suffix == ".partial"):
            shutil.rmtree(entry, ignore_errors=True)
