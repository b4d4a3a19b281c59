"""Makes stored runs for the tests of everything that reads them, and runs the command line."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from seatrial.core.record import Record, Status
from seatrial.results.folder import Run, RunInfo, encode

CASE = "linear:m=8,n=8,k=8,dtype=f32"
HOSTILE = (
    "=cmd|' /C calc'!A0 </script><script>window.attacked=1</script><img src=x onerror=\"window.attacked=1\">"
    " ]]> <!-- {{ 7*7 }} [link](http://example.invalid) www.example.invalid @everyone #1 `code` **bold** \\| \n# title"
    " \x1b[31m\x00\u202e"
)


def store(path: Path, records: Iterable[Record], **info) -> Run:
    path.mkdir(parents=True)
    stamps = {"started": "2030-01-01T00:00:00.000+00:00", "finished": "2030-01-01T00:01:00.000+00:00"}
    (path / "run.json").write_bytes(msgspec.json.encode(RunInfo(**stamps | info)))
    with (path / "results.jsonl").open("wb") as file:
        file.writelines(map(encode, records))
    return Run(path)


def check(status: str = "pass", case: str = CASE, **fields) -> Record:
    defaults = {"kind": "check", "backend": "numpy", "device": "cpu", "op": case.partition(":")[0]}
    return Record(status=Status(status), case=case, **defaults | fields)


def bench(
    time_us: float,
    case: str = CASE,
    *,
    status: str = "pass",
    clock: str = "host",
    cache: str = "warm",
    metrics=None,
    **fields,
) -> Record:
    figures = {"device_us": time_us, "wall_us": time_us, **(metrics or {})}
    return check(status, case, kind="bench", metrics=figures, details={"clock": clock, "cache": cache}, **fields)


def hostile_records() -> list[Record]:
    """Hostile text in every field that any view shows."""
    names = dict.fromkeys(("backend", "device", "op", "model", "target", "phase", "cause", "message", "text"), HOSTILE)
    keys = ("fault", "where", "stack", "output", "log", "repro", "shrunk_case", "evidence", "advice", "clock", "basis")
    details = dict.fromkeys((*keys, "error_map", "changes", "features"), HOSTILE) | {"versions": {HOSTILE: HOSTILE}}
    metrics = {HOSTILE: 1, f"{HOSTILE}_tok_s": 2, "device_us": 3, "flops": 4, "moved_bytes": 5}
    records = [
        Record(kind=kind, status=status, case=f"{HOSTILE}:m={size}", metrics=metrics, details=details, **names)
        for kind in ("device", "check", "bench", "llm", "finding", "compare")
        for size, status in enumerate([Status.PASS, Status.PASS, Status.WARNING, Status.WRONG, Status.SKIPPED], 1)
    ]
    return [*records, Record(kind="compare", status=Status.PASS, details={"trend": HOSTILE}, **names)]


def seatrial(*arguments: object, cwd: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "seatrial", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=180)


def printed(done: subprocess.CompletedProcess[str]) -> list[Record]:
    return [msgspec.json.decode(line, type=Record) for line in done.stdout.splitlines()]
