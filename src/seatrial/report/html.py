"""Writes the report: one HTML file that needs no network."""

import base64
import hashlib
import shlex
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import SpooledTemporaryFile

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup

from seatrial.core import units
from seatrial.core.record import Status
from seatrial.core.text import printable
from seatrial.report import charts, evidence, timeline
from seatrial.report.destination import replacing
from seatrial.report.digest import Digest
from seatrial.report.rows import Rows
from seatrial.report.sections import Sections
from seatrial.report.speed import Speed
from seatrial.report.support import Support
from seatrial.results.compare import kernels, measures
from seatrial.results.folder import Run

_PAGE = Path(__file__).parent / "page"
_FILTER_LIMIT = 200
_TONES = {Status.PASS: "good", Status.WARNING: "warn", Status.UNKNOWN: "unsure"}


def write_html(runs: Sequence[Run], path: Path) -> None:
    digest, support, speed, sections = Digest(runs), Support(), Speed(), Sections()
    choices: dict[str, set[str | None]] = {"backends": set(), "ops": set(), "kinds": set()}
    with SpooledTemporaryFile(4 << 20, "w+", encoding="utf-8") as spool:
        rows = Rows(spool)
        for run in runs:
            for record in run.records():
                digest.add(run, record)
                sections.add(record, run)
                for collector in (support, speed, rows):
                    collector.add(record)
                choices["backends"].add(record.backend)
                choices["ops"].add(record.op or record.model)
                choices["kinds"].add(record.kind)
        script = (_PAGE / "report.js").read_text("utf-8")
        page = _templates().get_template("report.jinja")
        pieces = page.generate(
            digest=digest,
            support=support,
            speed=speed,
            sections=sections,
            row_count=rows.count,
            rows_json=map(Markup, rows.json()),
            **{name: sorted(filter(None, values))[:_FILTER_LIMIT] for name, values in choices.items()},
            attachment=partial(evidence.attachment, path),
            style=Markup((_PAGE / "report.css").read_text("utf-8")),
            script=Markup(script),
            script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        )
        with replacing(path) as file:
            file.writelines(pieces)


def _shown(value: object) -> object:
    """Every value on the page passes through here before it is escaped."""
    if isinstance(value, Markup | int | float):
        return value
    return "" if value is None else printable(str(value)[: 32 << 10])


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_PAGE), autoescape=True, finalize=_shown, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {
        "tone": lambda status: "bad" if status.failed else _TONES.get(status, "none"),
        "number": "{:,}".format,
        "plural": units.plural,
        "duration": units.duration,
        "words": lambda name: str(name).replace("_", " "),
        "quantity": measures.quantity,
        "signed": measures.signed,
        "command": shlex.join,
        "passage": evidence.passage,
        "points": lambda points: " ".join(f"{x},{y}" for x, y in points),
    }
    templates.globals |= {
        "Status": Status,
        "geometry": charts,
        "spell": measures.spell,
        "timeline": timeline,
        "kernel_changes": kernels.kernel_changes,
        "changes_in": measures.changes_in,
        "error_map": evidence.error_map,
    }
    return templates
