"""Sets two traces side by side, kernel by kernel. That explains a change; the untraced times judge it."""

import msgspec

from seatrial.core.record import Record
from seatrial.core.units import duration
from seatrial.results.traces import traced


class KernelChange(msgspec.Struct):
    """It is stored in a `compare` Record's `details["kernel_changes"]`. No calls is a side without the kernel."""

    name: str
    baseline_us: float = 0.0
    candidate_us: float = 0.0
    baseline_calls: int = 0
    candidate_calls: int = 0

    @property
    def moved_us(self) -> float:
        return self.candidate_us - self.baseline_us

    @property
    def cells(self) -> tuple[str, str, str, str]:
        """Both times, the change, and the calls."""
        before, after = self.baseline_calls, self.candidate_calls
        return (
            duration(self.baseline_us) if before else "new",
            duration(self.candidate_us) if after else "gone",
            f"{'-' if self.moved_us < 0 else '+'}{duration(abs(self.moved_us))}",
            f"{after:,}" if before == after else f"{before:,} to {after:,}",
        )


def compare_kernels(before: Record, after: Record) -> list[KernelChange]:
    """The largest change first. Each time is a median over the traced calls, where there were several."""
    old, new = traced(before), traced(after)
    if not (old and new and old.kernel_times and new.kernel_times):
        return []
    changes: dict[str, KernelChange] = {}
    for side, found in (("baseline", old), ("candidate", new)):
        for kernel in found.kernel_times:
            change = changes.setdefault(kernel.name, KernelChange(kernel.name))
            setattr(change, f"{side}_us", kernel.typical_us or kernel.total_us)
            setattr(change, f"{side}_calls", kernel.calls)
    return sorted(changes.values(), key=lambda change: -abs(change.moved_us))


def with_kernels(record: Record, before: Record, after: Record) -> Record:
    if changes := compare_kernels(before, after):
        record.details["kernel_changes"] = msgspec.to_builtins(changes)
        name = " ".join(changes[0].name[:80].split())
        record.message += f" The kernel that moved most is {name}, by {changes[0].cells[2]}."
    return record


def kernel_changes(record: Record) -> list[KernelChange]:
    try:
        return msgspec.convert(record.details.get("kernel_changes", []), list[KernelChange])
    except msgspec.ValidationError:
        return []
