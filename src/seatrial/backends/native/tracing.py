"""Traces dispatches with one timestamp between each two, so that the kernels' times add up to that of their pass.

A pass for each dispatch, stamped at both ends, would add the cost of starting and draining a pass to every kernel.
Instead the pass stays whole, and a stamp is written where wgpu puts a barrier anyway. What a stamp itself costs is
measured on a chain of empty dispatches, and is drawn as a gap. Apple's GPUs can stamp only the ends of a pass:
there each dispatch has its own, and only its end is stamped, as their beginnings overlap.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from wgpu.backends.wgpu_native import lib

from seatrial.backends.native.dispatch import Dispatch, record, record_pass
from seatrial.backends.native.gpu import Buffer, Gpu
from seatrial.backends.native.shader import ceil_div
from seatrial.backends.native.timing import read_timestamps_us, stream
from seatrial.backends.tracing import CALL, Tracer, Watch, Work
from seatrial.core.errors import Unsupported
from seatrial.core.timeline import Span, Timeline
from seatrial.core.units import duration

INSIDE_PASSES = "timestamp-query-inside-passes"
# WebGPU's limit on a query set.
_MOST_STAMPS = 4096
# On Metal each pass takes command buffers, of which a queue has a fixed number.
_MOST_PASSES = 512
_CHAIN, _CHAIN_RUNS = 32, 3
_BEGINNING, _END = "beginning_of_pass_write_index", "end_of_pass_write_index"


@dataclass
class _Pass:
    groups: Sequence[Sequence[Dispatch]]
    """Group i runs between the stamps i and i + 1."""
    queries: Any
    recording_us: tuple[float, float]


def _name(group: Sequence[Dispatch]) -> str:
    names = ((dispatch.label, dispatch.shader.template) for dispatch in group)
    return " + ".join(template if label in ("", template) else f"{label} ({template})" for label, template in names)


class NativeTracer(Tracer):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stamps = "timestamps" in gpu.capabilities.features
        self.inside_passes = INSIDE_PASSES in gpu.device.features
        if self._stamps:
            self.source, self.clock = "native timestamps", "timestamps"
        if gpu.adapter.info["backend_type"] == "Metal":
            self.metal = gpu.adapter.info["device"]

    @contextmanager
    def _stamping(self, now: Watch, each: bool) -> Iterator[list[_Pass]]:
        passes: list[_Pass] = []

        def stamped(encoder: Any, dispatches: Sequence[Dispatch]) -> None:
            if not (dispatches := list(dispatches)):
                return
            began = now()
            most = 1 if not each else _MOST_STAMPS - 1 if self.inside_passes else _MOST_PASSES
            size = ceil_div(len(dispatches), most)
            groups = [dispatches[start : start + size] for start in range(0, len(dispatches), size)]
            queries = self._gpu.device.create_query_set(type="timestamp", count=len(groups) + 1)
            (self._record_one_pass if self.inside_passes else self._record_passes)(encoder, groups, queries)
            passes.append(_Pass(groups, queries, (began, now())))

        self._gpu.recorder = stamped
        try:
            yield passes
        finally:
            self._gpu.recorder = None
        if not passes:
            raise Unsupported("the call recorded no dispatch, so there is nothing to stamp")

    @staticmethod
    def _record_one_pass(encoder: Any, groups: Sequence[Sequence[Dispatch]], queries: Any) -> None:
        ends = {"query_set": queries, _BEGINNING: 0, _END: len(groups)}
        compute_pass = encoder.begin_compute_pass(timestamp_writes=ends)
        for index, group in enumerate(groups):
            if index:
                lib.wgpuComputePassEncoderWriteTimestamp(compute_pass._internal, queries._internal, index)
            record(compute_pass, group)
        compute_pass.end()

    @staticmethod
    def _record_passes(encoder: Any, groups: Sequence[Sequence[Dispatch]], queries: Any) -> None:
        for index, group in enumerate(groups):
            record_pass(encoder, group, {"query_set": queries, _END: index + 1} | ({} if index else {_BEGINNING: 0}))

    def _read(self, passes: list[_Pass]) -> list[list[float]]:
        """Each pass's stamps, from the first one's beginning. A stamp that was left out or overtaken is its elder's."""
        stamps = read_timestamps_us(self._gpu, [(each.queries, len(each.groups) + 1) for each in passes])
        reached, ordered = 0.0, []
        for each in stamps:
            ordered.append([reached := max(reached, stamp) for stamp in each])
        return ordered

    @cached_property
    def _chain(self) -> list[Dispatch]:
        """Each waits for the one before. On an H100, copies of up to 4 MiB or a second pipeline give the same cost."""
        x, y = (Buffer(self._gpu, 16, "timing a stamp") for _ in "xy")
        return [stream(self._gpu, x, y)] * _CHAIN

    def _stamp_us(self) -> tuple[float, float]:
        """What a stamp adds between two dispatches, and how much of that comes after the time that it reads."""
        encoder, query_sets = self._gpu.device.create_command_encoder(), []
        for groups in ([self._chain], [[dispatch] for dispatch in self._chain]) * _CHAIN_RUNS:
            queries = self._gpu.device.create_query_set(type="timestamp", count=len(groups) + 1)
            self._record_one_pass(encoder, groups, queries)
            query_sets.append((queries, len(groups) + 1))
        self._gpu.device.queue.submit([encoder.finish()])
        runs = read_timestamps_us(self._gpu, query_sets)
        plain_us, stamped_us = (min(stamps[-1] - stamps[0] for stamps in runs[first::2]) for first in (0, 1))
        last_us = min(stamps[-1] - stamps[-2] for stamps in runs[1::2])
        return max(stamped_us - plain_us, 0) / (_CHAIN - 1), max(last_us - plain_us / _CHAIN, 0)

    def _around_a_stamp_us(self, stamps: list[list[float]]) -> tuple[float, float]:
        """How much to take off before an inner stamp and after it. No kernel is left with a negative time."""
        passes = [[end - start for start, end in pairwise(own)] for own in stamps if len(own) > 2]
        if not (passes and self.inside_passes):
            return 0.0, 0.0
        whole_us, after_us = self._stamp_us()
        whole_us = min([whole_us, *(us for own in passes for us in own[1:-1])])
        after_us = min(after_us, whole_us, *(own[-1] for own in passes))
        return min(whole_us - after_us, *(own[0] for own in passes)), after_us

    def device_us(self, work: Work) -> float | None:
        if not self._stamps:
            return None
        with self._stamping(Watch(), each=False) as passes:
            work()
        return sum(end - start for start, end in self._read(passes))

    def trace(self, work: Work) -> Timeline:
        if not self._stamps:
            return super().trace(work)
        now = Watch()
        with self._stamping(now, each=True) as passes:
            work()
            wall_us = now()
        stamps = self._read(passes)
        before_us, after_us = self._around_a_stamp_us(stamps)
        # wgpu cannot read both clocks at once. But no pass starts before it is recorded, or ends after the call.
        earliest = max(each.recording_us[1] - own[0] for each, own in zip(passes, stamps, strict=True))
        latest = wall_us - stamps[-1][-1]
        shift = max(min((earliest + latest) / 2, latest), 0)
        timeline = Timeline(wall_us, [Span(CALL, 0, wall_us)])
        for each, own in zip(passes, stamps, strict=True):
            began, ended = each.recording_us
            timeline.host.append(Span("record a pass", began, ended - began))
            # An untraced pass has the stamps at its ends too, so their cost stays in.
            starts = [own[0], *(stamp + after_us for stamp in own[1:-1])]
            ends = [*(stamp - before_us for stamp in own[1:-1]), own[-1]]
            for group, start, end in zip(each.groups, starts, ends, strict=True):
                grid = " + ".join(" x ".join(map(str, dispatch.grid)) for dispatch in group)
                timeline.kernels.append(Span(_name(group), start + shift, end - start, note=f"{grid} workgroups"))
        timeline.host.append(Span("submit and wait", ended, wall_us - ended))
        before = "the barrier before it" if self.inside_passes else "a pass of its own"
        timeline.notes = [
            f"A kernel's time runs from the end of the one before, so it includes {before}.",
            f"The device's track is placed against the host's to within {duration(abs(latest - earliest) / 2)}.",
        ]
        if stamp_us := before_us + after_us:
            timeline.notes.append(f"A stamp costs {duration(stamp_us)}, which is drawn as a gap between two kernels.")
        return timeline
