"""The `check` trial: one case, one verdict."""

import time
from collections.abc import Iterator
from contextlib import suppress

from seatrial.core.case import Case
from seatrial.core.record import Record, Status
from seatrial.trials.examine import Examined, examine
from seatrial.trials.failures import failure_record
from seatrial.trials.precision import explain_precision
from seatrial.trials.repro import write_repro
from seatrial.trials.rig import Prepared, Rig, prepared
from seatrial.trials.shrink import shrink

# The time that shrinking may take for one failure, and for all of a worker's.
SHRINK_SECONDS = 5.0
SHRINK_SECONDS_IN_ALL = 30.0


def check(rig: Rig, case: Case, seed: int | None = None) -> Iterator[Record]:
    """`seed` replaces the run's from this job on, so that one warm worker can try several."""
    rig.seed = rig.seed if seed is None else seed
    try:
        with prepared(rig, case) as trial:
            record = checked(rig, trial)[0]
    except BaseException as error:
        record = failure_record(rig, "check", case, error)
    yield investigated(rig, case, record)


def checked(rig: Rig, trial: Prepared) -> tuple[Record, Examined]:
    examined = examine(rig, trial)
    if examined.verdict.fault:
        rig.draft(_record(rig, trial, examined))
        # Whatever goes wrong in the rewording, the verdict stands.
        with suppress(Exception):
            explain_precision(rig, trial, examined)
    return _record(rig, trial, examined), examined


def _record(rig: Rig, trial: Prepared, examined: Examined) -> Record:
    verdict = examined.verdict
    metrics, details = trial.call.metrics | verdict.metrics, trial.call.details | verdict.details
    status, message = Status.WRONG, verdict.message
    cause: str | None = "wrong_result"
    if verdict.fault:
        details["fault"] = verdict.fault
    elif not metrics["checked_elements"]:
        status, cause = Status.UNKNOWN, "unbounded"
        message = "Not judged: on these inputs, the declared arithmetic or a tie would let even zeros pass."
    else:
        seen, total = metrics["checked_elements"], metrics["total_elements"]
        scope = f"All {total:,} elements" if seen == total else f"The {seen:,} elements checked, of {total:,},"
        status, cause = Status.PASS, None
        message = f"{scope} are within their bounds; the worst is at {metrics['error_over_bound']:.2f} of its own."
    return rig.record("check", trial.case, status, message, phase="run", cause=cause, metrics=metrics, details=details)


def investigated(rig: Rig, case: Case, record: Record) -> Record:
    """Shrinks the first failure of each kind and writes its repro script. Later ones point at that script."""
    if record.status not in (Status.WRONG, Status.ERROR) or rig.folder is None:
        return record
    kind = ("repro", case.op, record.status, record.details.get("fault"))
    if kind not in rig.memo and rig.backend.healthy():
        rig.draft(record)
        allowed = min(SHRINK_SECONDS, SHRINK_SECONDS_IN_ALL - rig.memo.get("shrinking", 0.0))
        start = time.monotonic()
        small, worst = shrink(rig, case, record, allowed)
        rig.memo["shrinking"] = rig.memo.get("shrinking", 0.0) + time.monotonic() - start
        if small != case:
            record.details["shrunk_case"] = small.id
            rig.draft(record)
        rig.enter("repro", "own")
        rig.memo[kind] = write_repro(rig, small, worst, record)
    if rig.memo.get(kind):
        record.details["repro"] = rig.memo[kind]
    return record
