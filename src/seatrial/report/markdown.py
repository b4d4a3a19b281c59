"""The report as Markdown, short enough for a comment on a pull request."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from seatrial.core.record import Record, Status
from seatrial.core.text import printable
from seatrial.core.units import plural
from seatrial.report.digest import Digest, Groups
from seatrial.report.sections import Sections, Shortlist
from seatrial.results.compare.measures import changes_in, measured, signed, spell
from seatrial.results.folder import Run

# GitHub takes 65,536 characters in a comment. Seven tables of this size and the frame stay under that.
TABLE_CHARACTERS = 8000
_CELL_CHARACTERS = 300
_MARKS = {"good": "✅", "bad": "❌", "unsure": "⚠️"}
# An underscore between two letters or digits cannot start emphasis, so names such as rms_norm stay as they are.
_MARKUP = re.compile(r"[\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])")
_LINKS = re.compile(r"@|#(?=\d)|:(?=//)|(?<=www)(?=\.)|(?<=GH)(?=-\d)", re.IGNORECASE)


def text(value: object) -> str:
    """Foreign text that makes no markup, no link and no mention. A word joiner, which is invisible, breaks those."""
    line = " ".join(printable("" if value is None else str(value)[:_CELL_CHARACTERS]).split())
    line = _LINKS.sub("\\g<0>\u2060", line)
    return _MARKUP.sub(r"\\\g<0>", html.escape(line, quote=False)).replace("|", "&#124;")


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], total: int) -> Iterator[str]:
    if not total:
        return
    yield from ("", f"### {title}", "", f"| {' | '.join(map(text, header))} |", "|" + "---|" * len(header))
    room = TABLE_CHARACTERS
    for row in rows:
        line = f"| {' | '.join(map(text, row))} |"
        if (room := room - len(line)) < 0:
            break
        total -= 1
        yield line
    if total:
        yield from ("", f"The HTML report has {total:,} more.")


def _groups(title: str, groups: Groups) -> Iterator[str]:
    # Comparisons have their own table.
    shown = [group for group in groups if group.first.kind != "compare"]
    rows = ((g.first.status, g.title, g.count, g.first.case, g.first.message) for g in shown)
    return _table(title, ("Status", "What", "Count", "First case", "Why"), rows, len(shown) + groups.left_out)


def _name(record: Record) -> str:
    return " ".join(filter(None, (record.model, record.case, record.target and f"as {record.target}")))


def _comparison(record: Record) -> Sequence[object]:
    start = (record.status, record.backend, _name(record))
    if not (changes := changes_in(record)):
        return (*start, "", "", record.message)
    change = changes[0]
    values = (spell(change.metric, change.baseline), spell(change.metric, change.candidate))
    plain = f"{change.metric} {signed(change.percent)} ({change.interval})"
    return (*start, *values, record.message if "sides have" in record.message else plain)


def _timing(record: Record) -> Sequence[object]:
    names = [*measured(record)[:3], *(name for name in ("tflop_s", "gb_s") if name in record.metrics)]
    figures = ", ".join(f"{name} {spell(name, record.metrics[name])}" for name in names)
    return (record.backend, record.device, _name(record), figures, record.details.get("clock"))


def write_markdown(runs: Sequence[Run], out: TextIO) -> None:
    digest, sections, timings = Digest(runs), Sections(), Shortlist()
    for run in runs:
        for record in run.records():
            digest.add(run, record)
            sections.add(record)
            if measured(record):
                timings.add(record, weight=record.kind == "llm")
    counts = [f"{digest.tally.statuses[status]:,} {status}" for status in Status if digest.tally.statuses[status]]
    commits = [commit[:12] for commit in dict.fromkeys(run.info.commit for run in runs) if commit]
    lines = [f"## {_MARKS[digest.verdict.tone]} Seatrial: {digest.verdict.headline}", ""]
    lines += [f"{plural(len(runs), 'run')}{' at ' * bool(commits)}{text(', '.join(commits))}: "]
    lines[-1] += f"{', '.join(counts) or 'no results'}."
    if digest.gaps:
        lines += ["", f"**Incomplete.** {text(' '.join(digest.gaps))}"]
    lines += _groups("Failures", digest.failures)
    header = ("Status", "Backend", "Case", "Baseline", "Candidate", "Change (interval)")
    lines += _table("Comparison", header, map(_comparison, sections.comparisons), sections.comparisons.total)
    trends = ((trend.status, trend.backend, trend.device, _name(trend), trend.message) for trend in sections.trends)
    lines += _table("Trends", ("Status", "Backend", "Device", "Case", "Trend"), trends, sections.trends.total)
    lines += _groups("Warnings", digest.warnings)
    lines += _groups("Known failures", digest.known_failures)
    lines += _groups("Not judged", digest.not_judged)
    lines += _table("Timings", ("Backend", "Device", "Case", "Figures", "Clock"), map(_timing, timings), timings.total)
    out.write("\n".join(lines) + "\n")
