"""Spools every Record as one row of compact JSON, for the page's script to filter, sort and show a page at a time."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

import msgspec

from seatrial.core.record import Record
from seatrial.core.text import printable
from seatrial.results.compare.measures import is_right

MESSAGE_LIMIT = 600
_BATCH_ROWS = 256


class Rows:
    """A row is `[kind, backend, device, op, status, cause, clock, case, message, metric, value, metric, value, ...]`.

    The first seven and the metrics' names repeat, so they are positions in a list of words.
    """

    def __init__(self, spool: "SpooledTemporaryFile[str]") -> None:
        self._spool = spool
        self._words: dict[str | None, int] = {None: 0}
        self._batch: list[list[object]] = []
        self.count = 0

    def _word(self, word: str | None) -> int:
        return self._words.setdefault(word, len(self._words))

    def add(self, record: Record) -> None:
        clock = record.details.get("clock")
        words: tuple[str | None, ...]
        words = (record.kind, record.backend, record.target or record.device, record.op or record.model, record.status)
        words += (record.cause, clock if isinstance(clock, str) else None)
        known = self._words
        row: list[object] = [known.get(word) or self._word(word) for word in words]
        row += _short(record.case or ""), _short(record.message)
        # The speed of a result that is not right is not shown, lest it be ranked.
        if record.kind not in ("bench", "llm") or is_right(record.status):
            for name, value in record.metrics.items():
                row += [self._word(name), value if isinstance(value, int) else float(f"{value:.5g}")]
        self._batch.append(row)
        self.count += 1
        if len(self._batch) == _BATCH_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._batch:
            self._spool.write("," * (self.count > len(self._batch)) + _script_safe(self._batch)[1:-1])
            self._batch = []

    def json(self) -> Iterator[str]:
        self._flush()
        words = [printable((word or "")[:MESSAGE_LIMIT]) for word in self._words]
        yield f'{{"words":{_script_safe(words)},"rows":['
        self._spool.seek(0)
        yield from iter(lambda: self._spool.read(1 << 16), "")
        yield "]}"


def _short(text: str) -> str:
    text = text[:MESSAGE_LIMIT]
    return text if text.isprintable() else printable(text)


def _script_safe(value: object) -> str:
    """JSON with no `<`, and so with nothing that could end or nest the element around it."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")
