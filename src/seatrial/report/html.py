"""Writes the report: one HTML file that needs no network."""

import os
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from seatrial.report.digest import Digest
from seatrial.results.folder import Run


def write_html(runs: Sequence[Run], path: Path) -> None:
    digest = Digest(runs)
    for run in runs:
        for record in run.records():
            digest.add(run, record)
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent / "page"), autoescape=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(pages.get_template("report.jinja").render(digest=digest), "utf-8", "backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
