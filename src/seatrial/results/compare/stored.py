"""Compares stored runs. A side is one run, or several: shards add cases, and repeats add processes."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from seatrial.core.record import Record
from seatrial.results.compare import intervals, kernels, verdicts
from seatrial.results.compare.measures import conditions, family, is_right, measured, one_process, weight
from seatrial.results.compare.verdicts import Rules
from seatrial.results.folder import Run

# The least noise between processes that is assumed, as a standard deviation in percent.
HOST_NOISE_PERCENT = 5.0
DEVICE_NOISE_PERCENT = 1.0
MEMORY_NOISE_PERCENT = 0.5
THROTTLED_NOISE_PERCENT = 20.0
# A model is loaded once, from files that the system may or may not have cached.
LOAD_NOISE_PERCENT = 50.0
# The memory of a whole process moves with its allocator and its threads.
HOST_MEMORY_NOISE_PERCENT = 3.0

_Key = tuple[str | None, ...]
_Name = TypeVar("_Name")
_Value = TypeVar("_Value")


@dataclass
class _Timings:
    """One side's processes that timed a case in the same way."""

    record: Record
    values: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    wander: dict[str, float] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        for metric in measured(record):
            self.values[metric].append(record.metrics[metric])
            noise = intervals.wander(record.samples.get(metric, ()))
            if family(metric) != "memory" and "throttled" in str(record.details.get("flags")):
                least = THROTTLED_NOISE_PERCENT if not verdicts.on_device_clock(metric, record) else HOST_NOISE_PERCENT
                noise = max(noise, least / 100)
            self.wander[metric] = max(self.wander.get(metric, 0), noise)


@dataclass
class _Result:
    """All that one side holds for one case on one device."""

    record: Record
    """The one that speaks for the case: a failure if there is one, else one with timings."""
    timings: dict[str, _Timings] = field(default_factory=dict)
    """By their conditions."""

    def add(self, record: Record) -> None:
        if weight(record) > weight(self.record):
            self.record = record
        if measured(record):
            self.timings.setdefault(conditions(record), _Timings(record)).add(record)


def _read(runs: Sequence[Run]) -> dict[_Key, dict[str | None, _Result]]:
    side: dict[_Key, dict[str | None, _Result]] = defaultdict(dict)
    for run in runs:
        cases: dict[tuple[_Key, str | None], list[Record]] = defaultdict(list)
        for record in run.records():
            if record.kind == "compare" or (record.kind == "finding" and not record.status.failed):
                continue
            # A case's check and its timing are one story.
            kind = "check" if record.kind == "bench" else record.kind
            name = record.case or (record.cause if kind == "finding" else None)
            cases[(record.backend, kind, record.target, record.model, name), record.device].append(record)
        for (key, device), repeats in cases.items():
            for record in one_process(repeats):
                side[key].setdefault(device, _Result(record)).add(record)
                record.samples = {}
    return side


def _pairs(baseline: Sequence[Run], candidate: Sequence[Run]) -> Iterator[tuple[_Result | None, _Result | None]]:
    old, new = _read(baseline), _read(candidate)
    old_names, new_names = {key[0] for key in old} - {None}, {key[0] for key in new} - {None}
    if len(old_names) == len(new_names) == 1:
        # Runs of one backend each are of the same thing under two names, such as old.py and new.py.
        (name,) = new_names
        old = {(key[0] and name, *key[1:]): devices for key, devices in old.items()}
    for key in new | old:
        yield from _matched(old.get(key, {}), new.get(key, {}))


def _matched(old: dict[_Name, _Value], new: dict[_Name, _Value]) -> Iterator[tuple[_Value | None, _Value | None]]:
    """Pairs by name. If that leaves one on each side, those are a pair too."""
    yield from ((old[name], new[name]) for name in new if name in old)
    gone, added = [old[name] for name in old if name not in new], [new[name] for name in new if name not in old]
    if len(gone) == len(added) == 1:
        yield gone[0], added[0]
    else:
        yield from ((value, None) for value in gone)
        yield from ((None, value) for value in added)


def compare_runs(baseline: Sequence[Run], candidate: Sequence[Run], rules: Rules) -> Iterator[Record]:
    right: Counter[str | None] = Counter()
    new: Counter[str | None] = Counter()
    timed: list[tuple[_Timings, _Timings, str]] = []
    for before, after in _pairs(baseline, candidate):
        old, now = (side.record if side else None for side in (before, after))
        if record := verdicts.verdict_change(old, now, rules):
            # A failure that a log no longer shows has not vanished: it is gone.
            if after or record.details["trial"] != "finding":
                yield record
        elif after and is_right(after.record.status) and after.record.kind != "device":
            (right if before else new)[after.record.backend] += 1
            if before and (record := verdicts.tighter_fit(before.record, after.record)):
                yield record
            if before and before.timings:
                several = max(len(before.timings), len(after.timings)) > 1
                for earlier, later in _matched(before.timings, after.timings):
                    if earlier is None:
                        continue
                    which = f" That is for the {conditions(earlier.record)}." * several
                    if later and _shared(earlier, later):
                        timed.append((earlier, later, which))
                    else:
                        yield _timing_vanished(earlier.record, after.record, which, rules)
            elif before and kernels.compare_kernels(before.record, after.record):
                message = "Not ranked, as one traced graph a side shows nothing of the noise."
                record = verdicts.undecided(before.record, after.record, "too_noisy", message)
                yield kernels.with_kernels(record, before.record, after.record)
    yield from _compare_timings(timed, rules)
    for backend in right | new:
        yield verdicts.unchanged(backend, right[backend], new[backend])


def _timing_vanished(before: Record, after: Record, which: str, rules: Rules) -> Record:
    record = verdicts.verdict_change(before, None, rules)
    assert record is not None
    message = f"Vanished: it is right, but was not timed.{which}"
    return msgspec.structs.replace(record, backend=after.backend, message=message)


def _shared(before: _Timings, after: _Timings) -> list[str]:
    return [metric for metric in after.values if metric in before.values]


def _compare_timings(timed: list[tuple[_Timings, _Timings, str]], rules: Rules) -> Iterator[Record]:
    moves: dict[_Key, list[float]] = defaultdict(list)
    for before, after, _ in timed:
        for metric in _shared(before, after):
            ratio = statistics.median(after.values[metric]) / statistics.median(before.values[metric])
            moves[after.record.backend, after.record.device, metric].append(math.log(ratio))
    scatter = {key: intervals.scatter(ratios) for key, ratios in moves.items()}
    tests = sum(map(len, moves.values()))
    for before, after, which in timed:
        changes, noises = [], []
        for metric in _shared(before, after):
            seen = max(before.wander[metric], after.wander[metric])
            if rules.noise_percent is None:
                seen = max(seen, scatter[after.record.backend, after.record.device, metric])
            noises.append(max(seen, _least_noise_percent(metric, after.record, rules) / 100))
            level = statistics.geometric_mean(before.values[metric])
            estimate = intervals.unpaired(before.values[metric], after.values[metric], noises[-1])
            changes.append(estimate.change(metric, level, rules.threshold(metric, after.record, level), tests))
        old, new = before.values[changes[0].metric], after.values[changes[0].metric]
        basis = f"{len(old)} and {len(new)} stored processes, assuming {noises[0]:.1%} noise between processes"
        record = verdicts.measured_change(before.record, after.record, changes, basis, rules)
        record.message += which
        record.samples = {f"baseline_{changes[0].metric}": old, f"candidate_{changes[0].metric}": new}
        yield kernels.with_kernels(record, before.record, after.record)


def _least_noise_percent(metric: str, record: Record, rules: Rules) -> float:
    if family(metric) == "memory":
        return HOST_MEMORY_NOISE_PERCENT if metric == "peak_host_bytes" else MEMORY_NOISE_PERCENT
    if metric == "load_us":
        return LOAD_NOISE_PERCENT
    if rules.noise_percent is not None:
        return rules.noise_percent
    return DEVICE_NOISE_PERCENT if verdicts.on_device_clock(metric, record) else HOST_NOISE_PERCENT
