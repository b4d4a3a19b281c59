"""Which metrics are compared and tracked, which way is worse, and how they are spelled."""

import re
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec

from seatrial.core import units
from seatrial.core.record import Record, Status

Family = Literal["time", "throughput", "memory"]
Outcome = Literal["worse", "better", "same", "unknown"]

HOST_CLOCKS = ("host", "wall")
_MICROSECONDS = {"us": 1.0, "ms": 1e3, "s": 1e6}
_RATES = {"tok_s": "tok/s", "tflop_s": "TFLOP/s", "gb_s": "GB/s"}
# Spreads, tails, limits, ceilings and cached conversions describe a measurement, and not the code under trial.
_INCIDENTAL = re.compile(r"iqr|stddev|spread|ceiling|limit|required|first_call|p99|convert|export")

# A model's metrics that say again what another does. Each would only widen the intervals of the rest.
_RESTATED = {"gb_s": "decode_tok_s", "token_p50_us": "decode_tok_s", "first_token_us": "prefill_tok_s"}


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
    return "memory" if "peak" in metric and metric.endswith("_bytes") else None


def worse_sign(metric: str) -> int:
    """1 where more is worse, and -1 where less is."""
    return -1 if family(metric) == "throughput" else 1


def is_right(status: Status) -> bool:
    return status in (Status.PASS, Status.WARNING)


def measured(record: Record) -> list[str]:
    """The metrics that say how well a Record did, the main one first. A result that is not right has none."""
    if record.kind not in ("bench", "llm", "trace") or not is_right(record.status):
        return []
    names = [name for name, value in record.metrics.items() if value > 0 and family(name)]
    if record.kind == "trace":
        # Only the untraced times: the rest include what tracing cost.
        return [name for name in ("device_us", "wall_us") if name in names]
    if record.kind == "bench" and (times := [name for name in ("device_us", "wall_us") if name in names]):
        # Throughput is the time again, and on the host's clock so is wall time.
        if record.details.get("clock", "host") in HOST_CLOCKS:
            times = times[:1]
        # An XCTest's tokens a second are its own measurement, and its time may be of any number of tokens.
        return times + [name for name in names if family(name) == "memory" or name.endswith("_tok_s")]
    for same, main in _RESTATED.items():
        names = [name for name in names if name != same or main not in names]
    return sorted(names, key=lambda name: (name != "decode_tok_s", family(name) != "throughput"))


def validated(record: Record) -> bool:
    """Whether it was timed under the platform's validation, which slows every call."""
    return "validated" in str(record.details.get("flags"))


def conditions(record: Record) -> str:
    """How it was timed. Timings that differ in this are never pooled."""
    clock, cache = record.details.get("clock", "host"), record.details.get("cache", "warm")
    return f"{clock} clock, {cache} cache" + ", validated" * validated(record)


def weight(record: Record) -> tuple[bool, ...]:
    """Of several Records of one case, the heaviest speaks for it."""
    return (record.fails_run, record.status.failed, bool(measured(record)), record.status.judged)


def one_process(repeats: Sequence[Record]) -> list[Record]:
    """Stands for all that one run holds of one case: a failure if there is one, else a timing for each `conditions`."""
    *earlier, last = repeats
    if last.status.judged and all(record.kind == "check" and record.status is Status.PASS for record in earlier):
        return [last]
    timed: dict[str, list[Record]] = {}
    for record in filter(measured, repeats):
        timed.setdefault(conditions(record), []).append(record)
    if not timed or any(record.status.failed for record in repeats):
        return [max(repeats, key=weight)]
    return [_pooled(alike) for alike in timed.values()]


def _pooled(timed: list[Record]) -> Record:
    """Logs can repeat a case. Repeats within a run are not separate evidence, so they become its samples."""
    if len(timed) == 1:
        return timed[0]
    values = {name: [float(r.metrics[name]) for r in timed if name in r.metrics] for name in measured(timed[0])}
    medians = {name: statistics.median(found) for name, found in values.items()}
    return msgspec.structs.replace(timed[0], metrics=timed[0].metrics | medians, samples=values)


def signed(percent: float) -> str:
    return f"{percent:+,.0f}%" if abs(percent) >= 100 else f"{percent:+.1f}%"


def quantity(metric: str) -> str:
    """A metric's name without the unit that `spell` gives its values."""
    units_spelled = "|".join([*_RATES, "bytes", *_MICROSECONDS])
    return re.sub(f"(?<!_per)_({units_spelled})$", "", metric).replace("_", " ")


def spell(metric: str, value: float) -> str:
    for suffix, unit in _RATES.items():
        if metric.endswith(suffix):
            return f"{units.figure(value)} {unit}"
    if metric.endswith("_bytes"):
        return units.size(value)
    scale = None if metric.endswith("_per_s") else _MICROSECONDS.get(metric.rpartition("_")[2])
    return units.duration(value * scale) if scale else units.figure(value)
