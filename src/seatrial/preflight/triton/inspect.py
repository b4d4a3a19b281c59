"""The supervisor's side of a Triton file: one Record for each launch of each case on each target."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import msgspec

from seatrial.core.errors import UsageError
from seatrial.core.record import NOT_INSTALLED, Record, Status
from seatrial.preflight.architecture import Architecture
from seatrial.preflight.request import Compilers, Request
from seatrial.preflight.verdict import outcome, tolerated


def inspect_triton(request: Request, target: Architecture, compilers: Compilers) -> Iterator[Record]:
    if missing := [package for package in ("triton", "torch") if find_spec(package) is None]:
        message = f"A Triton file needs `pip install {' '.join(missing)}`, and Triton needs Linux"
        yield outcome(Status.SKIPPED, NOT_INSTALLED, message)
        return
    chosen, place = request.chosen_cases(), {"path": request.subject, "target": target.name}
    compilers.close()
    file = compilers.ask("triton.launches:cases", **place)
    if isinstance(file, Record):
        compilers.launched = None
        yield file
        return
    cases = [case for case in (file["cases"] if chosen is None else chosen) if _wanted(case, request, file["ops"])]
    if not cases:
        raise UsageError(
            f"the flags leave no case for {request.subject}, which has {', '.join(file['ops']) or 'no op'}."
        )
    found = False
    for case in cases:
        for name, record in _case(request, compilers, place | {"case": case}).items():
            found = True
            if not name and record.status.failed:
                compilers.launched = None
            record.op, record.case = case.partition(":")[0] if ":" in case else None, f"{case} {name}".rstrip()
            record.details |= {"launched_by": case, "compiler": f"Triton {file['version']}"}
            yield record
    if not found:
        raise UsageError(f"{request.subject} launches no kernel that matches {' or '.join(request.kernels)}.")


def _wanted(case: str, request: Request, ops: list[str]) -> bool:
    """What the file lacks is reported where it was asked for by name, and is left out of a suite."""
    op, colon, values = case.partition(":")
    in_dtype = not request.dtypes or values.rpartition("dtype=")[2] in request.dtypes
    return not colon or (op in (request.ops or ((op,) if request.cases else ops)) and in_dtype)


def _case(request: Request, compilers: Compilers, place: dict[str, str]) -> dict[str, Record]:
    """Calls the function again for as long as failures lead it to new launches, as a fallback does."""
    records: dict[str, Record] = {}
    tunings: dict[str, int | None] = {}
    failed: dict[str, dict[str, Any]] = {}
    while True:
        known = dict(failed)
        walk = compilers.ask("triton.launches:launches", **place, failed=known)
        if isinstance(walk, Record):
            return records | {"": walk}
        for name, tuning in walk["launches"].items():
            kernel = re.split(r"[\[#]", name)[0]
            if compilers.launched is not None:
                compilers.launched.add(kernel)
            if name not in records and request.wants(kernel):
                records[name] = record = compilers.ask("triton.launches:judge", **place, failed=known, name=name)
                tunings[name] = tuning
                if record.status in (Status.MISFIT, Status.ERROR):
                    failed[name] = {"resource": record.details.pop("resource", None)}
        if failed == known:
            break
    fitting = {tunings[name] for name, record in records.items() if not record.status.failed} - {None}
    for name, failure in failed.items():
        if failure["resource"] and tunings[name] in fitting:
            tolerated(records[name], "The autotuner passes over it")
        elif walk["survived"]:
            tolerated(records[name], "The function goes on without it")
    if walk["error"]:
        records[""] = msgspec.convert(walk["error"], Record)
    elif not walk["launches"]:
        records[""] = outcome(Status.UNKNOWN, "nothing_ran", "It launches no Triton kernel")
    return records
