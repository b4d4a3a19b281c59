"""The `trace` trial: check a case, trace its Nth call after warm-up, and check its result again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from seatrial.core.case import Case
from seatrial.core.record import Record, Status
from seatrial.trials.bench import check_again, wrong_afterwards
from seatrial.trials.check import checked, investigated
from seatrial.trials.failures import failure_record
from seatrial.trials.rig import Prepared, Rig, prepared
from seatrial.trials.trace_calls import Subject, capture_nth, trace_nth


def trace(rig: Rig, case: Case, nth: int = 1, capture: str | None = None) -> Iterator[Record]:
    """With `capture`, the name of a `.gputrace`, it writes only that: another worker has checked the case."""
    draft = rig.draft
    rig.draft = lambda record: draft(_untraced(record))
    try:
        record = _tried(rig, case, nth, capture)
        if record.kind == "check":
            record = _untraced(investigated(rig, case, record))
    finally:
        rig.draft = draft
    record.op, record.case = case.op, case.id
    yield record


def trace_step(rig: Rig, case: None, **options: Any) -> Iterator[Record]:
    """The same for a model's prefill or decoding step."""
    from seatrial.trials.trace_step import traced_step

    yield traced_step(rig, **options)


def _untraced(check: Record) -> Record:
    opening = "Not traced, as its check failed: " * check.status.failed
    return msgspec.structs.replace(check, kind="trace", message=opening + check.message)


def _tried(rig: Rig, case: Case, nth: int, capture: str | None) -> Record:
    """A `check` Record if that did not pass."""
    checking = capture is None
    try:
        with prepared(rig, case) as trial:
            if capture:
                return capture_nth(rig, _subject(trial), nth, capture)
            record, examined = checked(rig, trial)
            if record.status != Status.PASS:
                return record
            checking = False

            def verify() -> Record | None:
                late = check_again(rig, trial, examined)
                return wrong_afterwards(rig, "trace", trial, late) if late.fault else None

            rig.enter("trace", "compile")
            trial.call.release_clock()
            return trace_nth(rig, replace(_subject(trial), verify=verify), nth)
    except BaseException as error:
        return failure_record(rig, "check" if checking else "trace", case, error)


def _subject(trial: Prepared) -> Subject:
    call = trial.call

    def work() -> None:
        call.launch()
        call.wait()

    return Subject("call", work, call.tracer(), details=dict(call.details))
