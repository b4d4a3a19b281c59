"""A trace on a terminal: time for each kernel, and the longest gaps."""

from collections.abc import Iterator
from pathlib import Path

from seatrial.core.record import Record
from seatrial.core.units import duration, plural
from seatrial.report.timeline import short, sides, summary
from seatrial.results.compare.kernels import kernel_changes
from seatrial.results.traces import traced

_MOST_KERNELS = 15
_NAME_CHARACTERS = 70


def trace_lines(record: Record, folder: Path = Path()) -> Iterator[str]:
    if not (found := traced(record)):
        return
    yield record.message
    if line := summary(record):
        yield line
    kernels, total_us = found.kernel_times, sum(kernel.total_us for kernel in found.kernel_times) or 1
    if kernels:
        yield ""
        yield f"{'time':>9}  {'share':>6}  {'calls':>6}  {'each':>9}  kernel"
    for kernel in kernels[:_MOST_KERNELS]:
        each = duration(kernel.total_us / max(kernel.calls, 1))
        figures = f"{duration(kernel.total_us):>9}  {kernel.total_us / total_us:>6.1%}  {kernel.calls:>6,}  {each:>9}"
        yield f"{figures}  {short(kernel.name, _NAME_CHARACTERS)}"
    if rest := kernels[_MOST_KERNELS:]:
        rest_us = sum(kernel.total_us for kernel in rest)
        yield f"{duration(rest_us):>9}  {rest_us / total_us:>6.1%}  {'':>6}  {'':>9}  {len(rest):,} more, in the report"
    if found.gaps:
        yield ""
        yield f"{'idle':>9}  {'at':>9}  between"
    for gap in found.gaps:
        yield f"{duration(gap.duration_us):>9}  {duration(gap.start_us):>9}  {' -> '.join(sides(gap, 45))}"
    yield ""
    yield from found.notes
    for name, viewer in ((found.trace_file, "ui.perfetto.dev"), (found.gputrace, "Xcode")):
        if name:
            yield f"For {viewer}: {folder / name}"


def change_lines(record: Record) -> Iterator[str]:
    """For a `compare` Record of two traces."""
    changes = kernel_changes(record)
    if changes:
        yield f"{'baseline':>9}  {'candidate':>9}  {'change':>10}  {'calls':>9}  kernel"
    for change in changes[:_MOST_KERNELS]:
        before, after, moved, calls = change.cells
        yield f"{before:>9}  {after:>9}  {moved:>10}  {calls:>9}  {short(change.name, _NAME_CHARACTERS)}"
    if rest := changes[_MOST_KERNELS:]:
        yield f"The report has {plural(len(rest), 'more kernel')}."
