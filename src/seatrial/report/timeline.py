"""The geometry and the words of a trace. The page's template draws it as SVG."""

import math
from collections import Counter
from dataclasses import dataclass, field

from seatrial.core.record import Record
from seatrial.core.timeline import DEVICE, Gap, Sketch
from seatrial.core.units import duration
from seatrial.results.traces import Traced

COLOURS = 9
"""So many kernels, the longest, have a colour of their own."""
_MOST_ROWS, _MOST_SPANS = 16, 4000
# A bar this wide, in percent, has room for some of its name.
_LABELLED = 2.5


def short(name: str, characters: int) -> str:
    """One line. C++ kernels' names run to a thousand characters."""
    line = " ".join(name[:2000].removeprefix("void ").split())
    return line if len(line) <= characters else f"{line[: characters - 3]}..."


def sides(gap: Gap, characters: int) -> tuple[str, str]:
    return short(gap.after or "(start of the call)", characters), short(gap.before or "(end of the call)", characters)


def summary(record: Record) -> str | None:
    """How far the kernels' times can be trusted, where the device has a clock that does not need tracing."""
    kernel_us, device_us = record.metrics.get("kernel_us"), record.metrics.get("device_us")
    if not (kernel_us and device_us):
        return None
    share = f"{kernel_us / device_us:.0%} of the untraced {duration(device_us)}"
    return f"The kernels add up to {duration(kernel_us)}, which is {share} on the device's clock."


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    """Both in percent of the call."""
    colour: int | None
    """None for the host."""
    label: str
    note: str


@dataclass
class Row:
    title: str
    bars: list[Bar] = field(default_factory=list)


@dataclass
class Drawing:
    rows: list[Row]
    ticks: list[tuple[float, str]]
    left_out: int


def draw(found: Traced) -> Drawing | None:
    sketch = found.timeline
    if sketch is None or not 1e-3 < sketch.wall_us < 1e15:
        return None
    colours = {kernel.name: index for index, kernel in enumerate(found.kernel_times[:COLOURS])}
    rows = {index: Row(title) for index, title in _titles(sketch).items()}
    for at, named, start_us, duration_us in sketch.spans[:_MOST_SPANS]:
        if at in rows and 0 <= named < len(sketch.names):
            name = sketch.names[named]
            x = min(max(100 * start_us / sketch.wall_us, 0), 100)
            width = min(max(100 * duration_us / sketch.wall_us, 0), 100 - x)
            colour = colours.get(name, COLOURS) if sketch.rows[at][0] == DEVICE else None
            note = f"{short(name, 120)}: {duration(duration_us)}, at {duration(start_us)}"
            rows[at].bars.append(Bar(round(x, 3), round(width, 3), colour, short(name, 60) * (width > _LABELLED), note))
    drawn = sum(len(row.bars) for row in rows.values())
    return Drawing(list(rows.values()), _ticks(sketch.wall_us), sketch.left_out + len(sketch.spans) - drawn)


def _titles(sketch: Sketch) -> dict[int, str]:
    """The first rows of each side. A nested row has no title."""
    titles, seen = {}, Counter[bool]()
    for index, (side, lane, depth) in enumerate(sketch.rows):
        seen[side == DEVICE] += 1
        if seen[side == DEVICE] <= _MOST_ROWS // 2:
            titles[index] = "" if depth else short(lane or side, 12)
    return titles


def _ticks(wall_us: float) -> list[tuple[float, str]]:
    decade = 10 ** math.floor(math.log10(wall_us / 6))
    step = next(decade * factor for factor in (1, 2, 5, 10) if wall_us / (decade * factor) <= 6)
    times = (index * step for index in range(math.ceil(0.88 * wall_us / step)))
    return [(round(100 * at / wall_us, 2), duration(at) if at else "0") for at in times]
