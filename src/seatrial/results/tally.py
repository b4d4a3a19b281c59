"""Counts Records as they pass, and gives the exit status that they add up to."""

from collections import Counter
from enum import IntEnum

from seatrial.core.record import BUDGET, INTERNAL_ERROR, Record, Status


class Exit(IntEnum):
    OK = 0
    FAILURE = 1
    USAGE = 2
    NOTHING_JUDGED = 3
    INTERNAL = 70
    INTERRUPTED = 130


class Tally:
    def __init__(self, devices_count: bool = False, partial: bool = False) -> None:
        """A device that merely starts is no verdict, except to the command whose question that is."""
        self._devices_count = devices_count
        self.partial = partial
        """Whether the Records are made from runs that are known to lack results."""
        self.statuses: Counter[Status] = Counter()
        self.failures = 0
        self.judged = 0
        self.cut = 0
        self.internal_errors = 0

    def add(self, record: Record) -> None:
        self.statuses[record.status] += 1
        self.failures += record.fails_run
        self.judged += record.status.judged and (record.kind != "device" or self._devices_count)
        self.cut += record.cause == BUDGET
        self.internal_errors += record.cause == INTERNAL_ERROR

    @property
    def exit_status(self) -> Exit:
        if self.internal_errors:
            return Exit.INTERNAL
        if self.failures:
            return Exit.FAILURE
        return Exit.OK if self.judged and not (self.cut or self.partial) else Exit.NOTHING_JUDGED
