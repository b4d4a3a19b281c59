"""What a `trace` Record holds in its `details`, and the `trace.json` that goes with it."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from seatrial.core.record import Record
from seatrial.core.text import printable
from seatrial.core.timeline import DEVICE, HOST, Gap, KernelTime, Sketch, Span, Timeline

FORMAT = 1


class Traced(msgspec.Struct, kw_only=True, omit_defaults=True):
    source: str
    kernel_times: list[KernelTime] = []
    gaps: list[Gap] = []
    """The longest."""
    timeline: Sketch | None = None
    notes: list[str] = []
    trace_file: str | None = None
    gputrace: str | None = None


def traced(record: Record) -> Traced | None:
    """Records are foreign input: details of another shape count as none."""
    try:
        return msgspec.convert(record.details, Traced) if record.kind == "trace" else None
    except msgspec.ValidationError:
        return None


def holds_data(path: Path) -> bool:
    """A `.gputrace` is a folder."""
    return any(file.is_file() and file.stat().st_size for file in (path, *path.rglob("*")))


def free_path(folder: Path, stem: str, suffix: str) -> Path:
    names = (f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}" for number in count(1))
    return next(path for name in names if not (path := folder / name).exists())


def write_trace(folder: Path, timeline: Timeline, device: str, about: dict[str, Any]) -> str:
    """Writes Chrome's Trace Event Format, which Perfetto reads, under the first free name. Returns that name."""
    # Perfetto drops an event whose time is negative, and a device's clock can put a kernel before its call.
    origin_us = min([0.0, *(span.start_us for span in (*timeline.host, *timeline.kernels))])
    events = [
        *_process(1, HOST, timeline.host, origin_us, nest=True),
        *_process(2, f"{DEVICE}: {device}", timeline.kernels, origin_us),
    ]
    other = {"format": FORMAT, **about, "notes": timeline.notes}
    text = msgspec.json.encode({"displayTimeUnit": "ns", "otherData": other, "traceEvents": events})
    path = free_path(folder, "trace", ".json")
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path.name


def _process(pid: int, title: str, spans: list[Span], origin_us: float, nest: bool = False) -> Iterator[dict[str, Any]]:
    """To Perfetto, spans of a thread that overlap without nesting are an error, so the later gets a new thread."""
    if spans:
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": printable(title)}}
    threads: dict[tuple[str, int], tuple[int, list[int]]] = {}
    for span in sorted(spans, key=lambda span: (span.start_us, -span.duration_us if nest else span.duration_us)):
        start_ns, end_ns = round((span.start_us - origin_us) * 1e3), round((span.end_us - origin_us) * 1e3)
        for spill in count():
            if (span.lane, spill) not in threads:
                threads[span.lane, spill] = (tid := 1000 * pid + len(threads), [])
                name = span.lane or ("main thread" if nest else "kernels")
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
            tid, open_until = threads[span.lane, spill]
            while open_until and open_until[-1] <= start_ns:
                open_until.pop()
            if not open_until or (nest and end_ns <= open_until[-1]):
                break
        open_until.append(end_ns)
        yield {
            "ph": "X",
            "name": printable(span.name),
            "cat": HOST if nest else "kernel",
            "pid": pid,
            "tid": tid,
            "ts": start_ns / 1e3,
            "dur": (end_ns - start_ns) / 1e3,
            "args": {"note": printable(span.note)} if span.note else {},
        }
