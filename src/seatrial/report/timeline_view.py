"""What a person sees of `trace`: progress, and at the end each trace and each failure."""

from seatrial.core.record import BACKEND_UNAVAILABLE, Record
from seatrial.report.terminal import Terminal
from seatrial.report.timeline_text import trace_lines
from seatrial.results.tally import Tally


class TraceView(Terminal):
    def __init__(self, quiet: bool = False) -> None:
        super().__init__(quiet)
        self._lines = False
        self._records: list[Record] = []

    def add(self, record: Record, stored_earlier: bool = False) -> None:
        super().add(record, stored_earlier)
        self._records.append(record)

    def finish(self, tally: Tally, complete: bool) -> None:
        self.stop()
        for record in self._records:
            subject = " ".join(filter(None, (record.backend, record.model, record.case)))
            if lines := list(trace_lines(record, self.folder)):
                self._heading(f"{subject}{f' on {record.device}' * bool(record.device)} ({record.details['source']})")
                for line in lines:
                    self.say(f"  {line}".rstrip())
            elif record.status in ("unsupported", "skipped") and record.cause != BACKEND_UNAVAILABLE:
                self._heading(f"{subject}: {record.status}")
                self.say(f"  {record.message}")
        self._show_groups()
        self.say("")
        self._show_verdict(tally, complete)
