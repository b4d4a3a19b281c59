"""Finds a smaller and plainer case that fails in the same way."""

import time

from seatrial.core.case import Case
from seatrial.core.errors import UsageError
from seatrial.core.record import Record, Status
from seatrial.ops import get_op
from seatrial.ops.base import Values
from seatrial.trials.examine import examine
from seatrial.trials.failures import headline
from seatrial.trials.rig import Rig, prepared

# A wrong result must stay clearly wrong, or shrinking ends on the edge of the bound, where any change hides it.
_CLEARLY_WRONG = 2.0


def shrink(rig: Rig, case: Case, failure: Record, seconds: float) -> Case:
    """A case that has started is allowed to finish, so the limit is kept by not starting one that would overrun."""
    op, deadline, slowest = get_op(case.op), time.monotonic() + seconds, 0.0
    least_excess = min(failure.metrics.get("error_over_bound", 0), _CLEARLY_WRONG)
    tried = {case}

    def accept(changes: Values) -> bool:
        nonlocal case, slowest
        start = time.monotonic()
        values = {key: value for key, value in case.values.items() if value != op.keys[key].default_for(case.values)}
        sizes = {key: case[key] for key in op.keys if op.keys[key].is_size}
        try:
            candidate = op.case(values | sizes | changes)
        except UsageError:
            return False
        if candidate in tried or start + slowest > deadline:
            return False
        tried.add(candidate)
        fails = _fails_alike(rig, candidate, failure, least_excess)
        slowest = time.monotonic() - start
        case = candidate if fails else case
        return fails

    for name, key in op.keys.items():
        if not key.is_size and name not in ("dtype", "format", "to"):
            accept({name: key.default_for(dict(case.values))})
    if "hkv" in op.keys:
        accept({"h": 1, "hkv": 1}) or accept({"h": case["h"] // case["hkv"], "hkv": 1})
    before = None
    while before != case:
        before = case
        for name in (name for name, key in op.keys.items() if key.is_size):
            step = case.get("group", 1) if name in ("k", "cols") else 2 if (case.op, name) == ("rope", "d") else 1
            # The fewest steps that still fail. A fault at a tile's edge is not monotonic, so this is a local minimum.
            low, high = 1, case[name] // step
            while low < high and not (low == 1 and accept({name: step})):
                middle = (low + high) // 2
                low, high = (low, middle) if accept({name: middle * step}) else (middle + 1, high)
    return case


def _fails_alike(rig: Rig, case: Case, failure: Record, least_excess: float) -> bool:
    try:
        with prepared(rig, case) as trial:
            verdict = examine(rig, trial).verdict
    except Exception as error:
        return failure.status == Status.ERROR and _without_numbers(headline(error)) in _without_numbers(failure.message)
    excess = verdict.metrics.get("error_over_bound", 0)
    return failure.status == Status.WRONG and verdict.fault is not None and excess >= least_excess * (excess > 1)


def _without_numbers(text: str) -> str:
    return "".join(character for character in text if not character.isdigit())
