"""Device time from CUPTI's record of each kernel, read through PyTorch's profiler."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

# The kernel behind `torch.cuda._sleep`. No op launches it, so it can mark where a call begins and ends.
_MARKER = "spin_kernel"


@dataclass(frozen=True)
class Activity:
    """One kernel, copy or fill on the device."""

    name: str
    start_ns: int
    end_ns: int
    copied_bytes: int


def record(work: Callable[[], None]) -> list[Activity]:
    """All that the device does for `work`, on any stream, in order of starting."""
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False) as profiler:
        work()
        torch.cuda.synchronize()
    activities = []
    for event in profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            name, start = event.name(), event.start_ns()
            size = re.search(r'"bytes": (\d+)', event.metadata_json()) if name.startswith("Memcpy") else None
            activities.append(Activity(name, start, start + event.duration_ns(), int(size[1]) if size else 0))
    return sorted(activities, key=lambda activity: activity.start_ns)


def mark() -> None:
    torch.cuda._sleep(0)


def between_marks(activities: list[Activity]) -> list[list[Activity]]:
    """What ran after each mark and before the next."""
    stretches: list[list[Activity]] = []
    for activity in activities:
        if _MARKER in activity.name:
            stretches.append([])
        elif stretches:
            stretches[-1].append(activity)
    return stretches[:-1]


def busy_us(activities: list[Activity]) -> float:
    """How long the device was running any of them. Gaps are left out, and overlaps count once."""
    total = reached = 0
    for activity in activities:
        total += max(activity.end_ns - max(activity.start_ns, reached), 0)
        reached = max(reached, activity.end_ns)
    return total / 1e3
