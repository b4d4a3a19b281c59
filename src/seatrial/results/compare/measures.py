"""Which metrics are compared and tracked, which way is worse, and how they are spelled."""

import re
from functools import lru_cache
from typing import Literal

import msgspec

from seatrial.core import units
from seatrial.core.record import Record, Status

Family = Literal["time", "throughput", "memory"]
Outcome = Literal["worse", "better", "same", "unknown"]

_MICROSECONDS = {"us": 1.0, "ms": 1e3, "s": 1e6}
_RATES = {"tok_s": "tok/s", "tflop_s": "TFLOP/s", "gb_s": "GB/s"}
# Spreads, limits and ceilings describe a measurement or a device, and not the code under trial.
_INCIDENTAL = re.compile(r"iqr|stddev|spread|ceiling|limit|required|first_call|moved|^flops$")


class Change(msgspec.Struct, kw_only=True):
    """How one metric moved. It is stored in a `compare` Record's `details["changes"]`."""

    metric: str
    baseline: float
    candidate: float
    percent: float
    low_percent: float
    high_percent: float
    threshold_percent: float
    outcome: Outcome

    @property
    def interval(self) -> str:
        return f"{signed(self.low_percent)} to {signed(self.high_percent)}"

    def __str__(self) -> str:
        values = f"{spell(self.metric, self.baseline)} to {spell(self.metric, self.candidate)}"
        return f"{self.metric} {signed(self.percent)} ({values}; interval {self.interval})"


def changes_in(record: Record) -> list[Change]:
    try:
        return msgspec.convert(record.details.get("changes", []), list[Change])
    except msgspec.ValidationError:
        return []


@lru_cache(maxsize=1024)
def family(metric: str) -> Family | None:
    if _INCIDENTAL.search(metric):
        return None
    if metric.endswith((*_RATES, "_per_s")):
        return "throughput"
    if metric.rpartition("_")[2] in _MICROSECONDS:
        return "time"
    return "memory" if metric.endswith("_bytes") else None


def worse_sign(metric: str) -> int:
    """1 where more is worse, and -1 where less is."""
    return -1 if family(metric) == "throughput" else 1


def is_right(status: Status) -> bool:
    return status in (Status.PASS, Status.WARNING)


def measured(record: Record) -> list[str]:
    """The metrics that say how well a Record did, the main one first. A result that is not right has none."""
    if record.kind not in ("bench", "llm") or not is_right(record.status):
        return []
    names = [name for name, value in record.metrics.items() if value > 0 and family(name)]
    if record.kind == "bench" and (times := [name for name in ("device_us", "wall_us") if name in names]):
        # Throughput is the time again, and on the host's clock so is wall time.
        if record.details.get("clock", "host") == "host":
            times = times[:1]
        return times + [name for name in names if family(name) == "memory"]
    return sorted(names, key=lambda name: (name != "decode_tok_s", family(name) != "throughput"))


def signed(percent: float) -> str:
    return f"{percent:+,.0f}%" if abs(percent) >= 100 else f"{percent:+.1f}%"


def spell(metric: str, value: float) -> str:
    for suffix, unit in _RATES.items():
        if metric.endswith(suffix):
            return f"{units.figure(value)} {unit}"
    if metric.endswith("_bytes"):
        return units.size(value)
    scale = None if metric.endswith("_per_s") else _MICROSECONDS.get(metric.rpartition("_")[2])
    return units.duration(value * scale) if scale else units.figure(value)
