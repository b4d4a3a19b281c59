"""What one traced call did and when, and the sums that are drawn from that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

HOST = "host"
DEVICE = "device"


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    """Kernels of one name are summed, so it holds nothing that differs between layers or runs."""
    start_us: float
    """From the start of the call."""
    duration_us: float
    lane: str = ""
    """The thread, stream or queue."""
    note: str = ""
    """What tells it from others of its name."""

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


class KernelTime(msgspec.Struct):
    name: str
    calls: int
    total_us: float
    typical_us: float | None = None
    """The median of `total_us` over all the calls that were traced."""


class Gap(msgspec.Struct):
    """A time in which no kernel ran. A side of None is the start or the end of the call."""

    start_us: float
    duration_us: float
    after: str | None
    before: str | None


@dataclass
class Timeline:
    """Host spans may nest. Kernels do not, but those of different lanes may overlap."""

    wall_us: float
    host: list[Span] = field(default_factory=list)
    kernels: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What a reader must know to trust it, in sentences."""

    def kernel_times(self) -> list[KernelTime]:
        """The longest first."""
        durations = defaultdict(list)
        for span in self.kernels:
            durations[span.name].append(span.duration_us)
        times = (KernelTime(name, len(each), round(sum(each), 3)) for name, each in durations.items())
        return sorted(times, key=lambda kernel: -kernel.total_us)

    def gaps(self) -> Iterator[Gap]:
        reached, last = 0.0, None
        for span in sorted(self.kernels, key=lambda span: span.start_us):
            if (idle := round(span.start_us - reached, 3)) > 0:
                yield Gap(round(reached, 3), idle, last, span.name)
            if span.end_us >= reached:
                reached, last = span.end_us, span.name
        if self.kernels and (idle := round(self.wall_us - reached, 3)) > 0:
            yield Gap(round(reached, 3), idle, last, None)

    @property
    def busy_us(self) -> float:
        """How long any kernel ran. Overlaps count once."""
        total, reached = 0.0, -float("inf")
        for span in sorted(self.kernels, key=lambda span: span.start_us):
            total += max(span.end_us - max(span.start_us, reached), 0)
            reached = max(reached, span.end_us)
        return total


def nested(spans: Iterable[Span]) -> Iterator[tuple[int, Span]]:
    """Each span with the number of those around it in its lane, outer ones first."""
    open_until: dict[str, list[float]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start_us, -span.duration_us)):
        ends = open_until[span.lane]
        # A nanosecond of slack, for the rounding in `end_us`.
        while ends and ends[-1] <= span.start_us + 1e-3:
            ends.pop()
        yield len(ends), span
        ends.append(span.end_us)


class Sketch(msgspec.Struct):
    """A timeline that is small enough for a Record, whose `details["timeline"]` it is."""

    wall_us: float
    rows: list[tuple[str, str, int]]
    """`host` or `device`, the lane, and the depth."""
    names: list[str]
    spans: list[tuple[int, int, float, float]]
    """Positions in `rows` and `names`, the start and the duration."""
    left_out: int = 0

    @classmethod
    def of(cls, timeline: Timeline, most_kernels: int = 3000, most_host_spans: int = 1000) -> "Sketch":
        """Keeps the longest spans of each side, and the outer three levels of the host's."""
        host = [(depth, span) for depth, span in nested(timeline.host) if depth < 3]
        device = [(0, span) for span in timeline.kernels]
        kept = [
            ((side, span.lane, depth), span)
            for side, spans, most in ((HOST, host, most_host_spans), (DEVICE, device, most_kernels))
            for depth, span in sorted(spans, key=lambda entry: -entry[1].duration_us)[:most]
        ]
        rows = sorted({row for row, _ in kept}, key=lambda row: (row[0] != HOST, row))
        names = {name: index for index, name in enumerate(dict.fromkeys(span.name for _, span in kept))}
        spans = [(rows.index(row), names[s.name], round(s.start_us, 2), round(s.duration_us, 2)) for row, s in kept]
        left_out = len(timeline.host) + len(timeline.kernels) - len(kept)
        return cls(round(timeline.wall_us, 2), rows, list(names), sorted(spans), left_out)
