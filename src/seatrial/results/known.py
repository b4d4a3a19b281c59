"""The known-failures file, which lets a team gate on new faults alone."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from seatrial.core.errors import UsageError
from seatrial.core.record import Record, Status
from seatrial.core.text import read_versioned_toml

FORMAT = 1


class Entry(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """All but `status` and `reason` are shell patterns. Without `status`, any failure matches."""

    backend: str = "*"
    device: str = "*"
    model: str = "*"
    target: str = "*"
    case: str
    status: Status | None = None
    reason: str = ""

    def covers(self, record: Record) -> bool:
        names = ("backend", "device", "model", "target", "case")
        pairs = ((getattr(record, name), getattr(self, name)) for name in names)
        return all(value == pattern or fnmatchcase(value or "", pattern) for value, pattern in pairs)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    failure: list[Entry] = []


class KnownFailures:
    def __init__(self, path: Path | None) -> None:
        entries = read_versioned_toml(path, _File, FORMAT, "known-failures file").failure if path else []
        self._patterns = [entry for entry in entries if set(entry.case) & set("*?[")]
        self._exact: dict[str, list[Entry]] = {}
        for entry in set(entries) - set(self._patterns):
            self._exact.setdefault(entry.case, []).append(entry)
        self._entries = entries
        self._passed: set[Entry] = set()
        self._failed: set[Entry] = set()

    def mark(self, record: Record) -> Record:
        """Notes on a listed failure that it is known. Its status stays what it is."""
        if record.case is None:
            return record
        for entry in (*self._exact.get(record.case, ()), *self._patterns):
            if not entry.covers(record):
                continue
            if record.status.failed:
                self._failed.add(entry)
                if entry.status in (None, record.status):
                    record.details["known_failure"] = entry.reason or "listed as known"
            elif record.status.judged:
                self._passed.add(entry)
        return record

    def now_passing(self) -> list[Entry]:
        """The entries that covered a pass in this run, and no failure."""
        fixed = self._passed - self._failed
        return [entry for entry in self._entries if entry in fixed]


def save_known_failures(records: Iterable[Record], path: Path) -> int:
    """Lists each failed case in a new file, and returns how many there are."""
    entries = [
        Entry(
            backend=record.backend or "*",
            # An op's case is the same whichever model implied it.
            model=(record.op is None and record.model) or "*",
            target=record.target or "*",
            case=record.case,
            status=record.status,
            reason=record.message,
        )
        for record in records
        if record.status.failed and record.case
    ]
    try:
        with path.open("xb") as file:
            file.write(msgspec.toml.encode(_File(FORMAT, entries)))
    except OSError as error:
        raise UsageError(f"cannot write the known-failures file {path}: {error.strerror}.") from error
    return len(entries)
