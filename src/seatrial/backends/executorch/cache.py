"""Keeps exported programs on disk, as exporting takes seconds and running takes microseconds."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from seatrial.core.folders import cache_root

FORMAT = 1
LIMIT_BYTES = 2 << 30


class Export(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    program: bytes
    """The `.pte`. It is empty if the delegate took none of the work."""
    delegated: dict[str, int]
    """How many nodes of each op the delegate took."""
    left: dict[str, int]
    """And how many it left to ExecuTorch's own kernels."""


def default_folder() -> Path:
    return cache_root() / "executorch"


class ExportCache:
    """One file an export, behind its checksum. Whatever goes wrong with one only costs exporting again."""

    def __init__(self, folder: Path, limit_bytes: int = LIMIT_BYTES) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def get(self, key: str) -> Export | None:
        path = self._folder / f"{key}.export"
        try:
            raw = path.read_bytes()
            if hashlib.sha256(raw[32:]).digest() != raw[:32]:
                return None
            export = msgspec.msgpack.decode(raw[32:], type=Export)
        except (OSError, msgspec.DecodeError):
            return None
        with suppress(OSError):
            path.touch()
        return export if export.format == FORMAT else None

    def put(self, key: str, export: Export) -> None:
        if len(export.program) > self._limit_bytes // 2:
            return
        body = msgspec.msgpack.encode(export)
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            # A piece left by a killed worker has the same suffix, so it is evicted in its turn.
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".export", delete=False) as file:
                file.write(hashlib.sha256(body).digest() + body)
            Path(file.name).replace(self._folder / f"{key}.export")
            self._evict()

    def _evict(self) -> None:
        """Drops the least recently used exports that are over the limit."""
        entries = [(path.stat(), path) for path in self._folder.glob("*.export")]
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += stat.st_size
            if total > self._limit_bytes:
                path.unlink(missing_ok=True)
