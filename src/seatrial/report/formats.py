"""`seatrial report`: writes runs in the format that was asked for."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

from seatrial.core.errors import UsageError, unknown_name
from seatrial.core.text import printable
from seatrial.report.destination import replacing
from seatrial.report.html import write_html
from seatrial.report.markdown import write_markdown
from seatrial.results.exports.csv import write_csv
from seatrial.results.exports.hud import write_hud
from seatrial.results.exports.junit import write_junit
from seatrial.results.folder import Run
from seatrial.results.merge import find_runs

EXPORTS: dict[str, Callable[[Sequence[Run], TextIO], None]] = {
    "md": write_markdown,
    "csv": write_csv,
    "junit": write_junit,
    "hud": write_hud,
}
_BY_SUFFIX = {".md": "md", ".csv": "csv", ".xml": "junit", ".json": "hud"}


def write_report(paths: Sequence[Path], name: str | None, out: Path | None) -> None:
    name = name or _BY_SUFFIX.get(out.suffix.lower() if out else "", "html")
    if name not in ("html", *EXPORTS):
        raise unknown_name("format", name, ["html", *EXPORTS])
    runs = find_runs(paths)
    if name != "html" and out is None:
        _print(EXPORTS[name], runs)
        return
    out = out or Path("report.html")
    if out.name in ("run.json", "results.jsonl") and out.exists():
        raise UsageError(f"{out} is part of a run. Choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if name == "html":
            write_html(runs, out)
        else:
            with replacing(out) as file:
                EXPORTS[name](runs, file)
    except OSError as error:
        raise UsageError(f"cannot write the report to {out}: {error.strerror}.") from error
    print(printable(f"Report: {out}"), file=sys.stdout if name == "html" else sys.stderr)


def _print(export: Callable[[Sequence[Run], TextIO], None], runs: Sequence[Run]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        export(runs, sys.stdout)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes once more at exit, and that must not fail as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write the report: {error.strerror}.") from error
