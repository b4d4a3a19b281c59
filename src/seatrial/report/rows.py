"""Spools every Record as one row of compact JSON, for the page's script to filter, sort and show a page at a time."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

import msgspec

from seatrial.core.record import Record
from seatrial.core.text import printable
from seatrial.results.compare.measures import is_right

MESSAGE_LIMIT = 600


class Rows:
    """A row is `[kind, backend, device, op, status, cause, clock, case, message, metric, value, metric, value, ...]`.

    The first seven and the metrics' names repeat, so they are positions in a list of words.
    """

    def __init__(self, spool: "SpooledTemporaryFile[str]") -> None:
        self._spool = spool
        self._words: dict[str | None, int] = {None: 0}
        self.count = 0

    def _word(self, word: str | None) -> int:
        return self._words.setdefault(word, len(self._words))

    def add(self, record: Record) -> None:
        clock = record.details.get("clock")
        words = (record.kind, record.backend, record.target or record.device, record.op or record.model, record.status)
        row: list[object] = [*map(self._word, (*words, record.cause, clock if isinstance(clock, str) else None))]
        row += [printable(text[:MESSAGE_LIMIT]) for text in (record.case or "", record.message)]
        # The speed of a result that is not right is not shown, lest it be ranked.
        if is_right(record.status) or record.kind not in ("bench", "llm"):
            for name, value in record.metrics.items():
                row += [self._word(name), value if isinstance(value, int) else float(f"{value:.5g}")]
        self._spool.write("," * bool(self.count) + _script_safe(row))
        self.count += 1

    def json(self) -> Iterator[str]:
        words = [printable((word or "")[:MESSAGE_LIMIT]) for word in self._words]
        yield f'{{"words":{_script_safe(words)},"rows":['
        self._spool.seek(0)
        yield from iter(lambda: self._spool.read(1 << 16), "")
        yield "]}"


def _script_safe(value: object) -> str:
    """JSON with no `<`, and so with nothing that could end or nest the element around it."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")
