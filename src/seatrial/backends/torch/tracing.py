"""Traces a call with PyTorch's profiler: its operators on the host, and what CUPTI saw on a CUDA device."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from seatrial.backends.torch import cupti
from seatrial.backends.tracing import CALL, Tracer, Work
from seatrial.backends.tracing_metal import not_enabled
from seatrial.core.timeline import Span, Timeline, nested

_MARKER = "seatrial.call"
_NO_WORK = ("empty", "new_empty", "resize_", "resolve_", "_unsafe_view", "detach_", "as_strided_", "result_type")


@cache
def _role(name: str) -> str:
    """`kernel`; `wrapper` for what only calls other operators; or `free` for views and allocations."""
    namespace, _, operator = name.partition("::")
    if not (namespace.isidentifier() and operator.isidentifier()):
        return "wrapper"
    packet = getattr(getattr(torch.ops, namespace), operator, None)
    if packet is None:
        return "wrapper"
    overloads = packet.overloads()
    overload = getattr(packet, "default" if "default" in overloads else overloads[0])
    if torch._C._dispatch_has_kernel(overload.name()) and overload.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    ):
        return "wrapper"
    return "free" if overload.is_view or operator.startswith(_NO_WORK) else "kernel"


def cpu_kernels(host: list[Span]) -> list[Span]:
    """The outermost operators that have a kernel of their own: `aten::mm`, and not the `aten::linear` around it."""
    kernels, inside = [], dict[str, int]()
    for depth, span in nested(host):
        if depth > inside.get(span.lane, depth):
            continue
        inside.pop(span.lane, None)
        if (role := _role(span.name)) != "wrapper":
            inside[span.lane] = depth
        if role == "kernel":
            kernels.append(span)
    return kernels


class TorchTracer(Tracer):
    source = "torch.profiler"
    _device: str | None = None

    def trace(self, work: Work) -> Timeline:
        timeline = self._profiled(work)
        timeline.kernels = cpu_kernels(timeline.host)
        timeline.notes = [
            "The kernels are PyTorch's operators. Time outside them, also in compiled code, shows as idle."
        ]
        return timeline

    def _lead_in(self) -> None:
        """A profile's first events pay for its buffers."""
        torch.empty(0)

    def _profiled(self, work: Work) -> Timeline:
        profile = torch.autograd.profiler.profile(use_device=self._device, use_kineto=True)
        with profile:
            with torch.autograd.profiler.record_function("seatrial.lead_in"):
                self._lead_in()
            with torch.autograd.profiler.record_function(_MARKER):
                work()
        return timeline_of(profile.kineto_results.events())


def timeline_of(events: list[Any]) -> Timeline:
    on_cpu = torch.autograd.DeviceType.CPU
    call = next(event for event in events if event.name() == _MARKER and event.device_type() == on_cpu)
    timeline, threads = Timeline(call.duration_ns() / 1e3), {call.device_resource_id(): ""}
    for event in events:
        span = Span(event.name(), (event.start_ns() - call.start_ns()) / 1e3, event.duration_ns() / 1e3)
        if event.device_type() != on_cpu:
            if not event.is_user_annotation() and cupti.MARKER not in span.name:
                timeline.kernels.append(replace(span, lane=f"stream {event.device_resource_id()}"))
        elif 0 <= span.start_us < timeline.wall_us and span.duration_us > 0:
            lane = threads.setdefault(event.device_resource_id(), f"thread {len(threads) + 1}")
            timeline.host.append(replace(span, name=CALL if event is call else span.name, lane=lane))
    return timeline


class CudaTracer(TorchTracer):
    clock = "cuda_events"
    _device = "cuda"

    def __init__(self, timed: Callable[[Work], float]) -> None:
        """`timed` makes one call between two events, which owe nothing to the profiler."""
        self._timed = timed

    def device_us(self, work: Work) -> float:
        return self._timed(work)

    def _lead_in(self) -> None:
        cupti.mark()
        torch.cuda.synchronize()

    def trace(self, work: Work) -> Timeline:
        timeline = self._profiled(work)
        if not timeline.kernels:
            timeline.notes = ["The profiler saw no kernel: CUPTI is missing, or another profiler holds it."]
        return timeline


class MpsTracer(TorchTracer):
    metal = "MPS"

    def trace(self, work: Work) -> Timeline:
        timeline = self._profiled(work)
        timeline.notes = ["PyTorch's profiler sees only the host's side of MPS. The kernels are in the .gputrace."]
        return timeline

    def capture(self, work: Work, path: Path) -> None:
        """PyTorch puts a number before the name, so it can write only in the working folder."""
        if not torch.mps.profiler.is_metal_capture_enabled():
            raise not_enabled()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with chdir(folder), torch.mps.profiler.metal_capture("call"):
                work()
            if written := next(Path(folder).glob("*.gputrace"), None):
                written.rename(path)
