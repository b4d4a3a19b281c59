"""Keeps the Records that get a table of their own: comparisons, trends, models and devices."""

import heapq
from collections.abc import Iterator
from itertools import count

from seatrial.core.record import Record, Status
from seatrial.results.compare.measures import changes_in, measured

TABLE_LIMIT = 150
_MODEL_COLUMNS = 7


class Shortlist:
    """The most pressing TABLE_LIMIT Records, and how many there were in all."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, float, int, Record]] = []
        self._order = count()
        self.total = 0

    def add(self, record: Record, weight: float = 0.0) -> None:
        self.total += 1
        entry = (_urgency(record), weight, -next(self._order), record)
        (heapq.heappush if len(self._heap) < TABLE_LIMIT else heapq.heappushpop)(self._heap, entry)

    def __iter__(self) -> Iterator[Record]:
        return (entry[-1] for entry in sorted(self._heap, reverse=True))

    def __len__(self) -> int:
        return len(self._heap)


def _urgency(record: Record) -> int:
    if record.status.failed:
        return 4
    if record.status is Status.WARNING or record.cause in ("vanished", "no_longer_runs", "unconfirmed"):
        return 3
    if record.status is Status.PASS:
        return 2 if record.cause else 0
    return 1 if record.kind == "compare" else -1


class Sections:
    def __init__(self) -> None:
        self.comparisons = Shortlist()
        self.trends = Shortlist()
        self.models = Shortlist()
        self.devices: dict[tuple[str | None, ...], Record] = {}

    def add(self, record: Record) -> None:
        if record.kind == "compare" and ("trend" in record.details or "flips" in record.details):
            self.trends.add(record)
        elif record.kind == "compare":
            self.comparisons.add(record, abs(record.metrics.get("change_percent", 0)))
        elif record.kind == "llm":
            self.models.add(record)
        elif record.kind == "device" and len(self.devices) < TABLE_LIMIT:
            self.devices[record.backend, record.device, record.target, record.status] = record

    @property
    def model_columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.models for name in measured(record)))[:_MODEL_COLUMNS]

    @property
    def reach_percent(self) -> float:
        """How far each way the comparisons' bars must go."""
        changes = [changes[0] for record in self.comparisons if (changes := changes_in(record))]
        ends = [max(abs(change.percent) * 1.4, change.threshold_percent * 3) for change in changes]
        return min(max([10.0, *ends]), 100)
