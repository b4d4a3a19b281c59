"""`jobs.jsonl` in a plan's run folder: one line for each job that has ended."""

from contextlib import suppress

import msgspec

from seatrial.results.folder import RunWriter

FORMAT = 1


class Line(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    job: str
    outcome: str
    """`done` if the job gave all its results, good or bad. Else the cause of the Record that says why not."""
    why: str = ""
    machine: str | None = None
    attempts: int = 0
    statuses: dict[str, int] = {}


class Ledger:
    def __init__(self, run: RunWriter) -> None:
        self._run, self._path = run, run.path / "jobs.jsonl"
        self.ended: set[str] = set()
        stored = self._path.read_bytes() if self._path.exists() else b""
        for text in stored.splitlines():
            # A line that was cut off in the writing is of a job that must run again.
            with suppress(msgspec.DecodeError):
                self.ended.add(msgspec.json.decode(text, type=Line).job)
        self._gap = b"\n" * (stored[-1:] not in (b"", b"\n"))

    def add(self, line: Line) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(self._gap + msgspec.json.encode(line) + b"\n")
        except OSError as error:
            raise self._run.write_error(error) from error
        self._gap = b""
