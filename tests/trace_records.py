"""Makes `trace` Records for the tests of what reads them."""

from itertools import accumulate

import msgspec
from stored_runs import check

from seatrial.core.record import Record
from seatrial.core.timeline import Sketch, Span, Timeline
from seatrial.results.traces import Traced


def traced_call(kernels_us: dict[str, float]) -> Record:
    """The kernels run one after the other, in the first half of the call."""
    *starts, total_us = accumulate(kernels_us.values(), initial=0)
    kernels = [Span(name, start, us) for (name, us), start in zip(kernels_us.items(), starts, strict=True)]
    timeline = Timeline(2 * total_us, [Span("call", 0, 2 * total_us)], kernels)
    gaps, sketch = list(timeline.gaps()), Sketch.of(timeline)
    found = Traced(source="made up", kernel_times=timeline.kernel_times(), gaps=gaps, timeline=sketch)
    metrics = {"kernel_us": total_us, "device_us": total_us, "wall_us": 2 * total_us, "traced_wall_us": 2 * total_us}
    return check(kind="trace", metrics=metrics, details=msgspec.to_builtins(found))
