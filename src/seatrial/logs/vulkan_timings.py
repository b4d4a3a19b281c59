"""Reads the table of op times that ggml's Vulkan backend prints after each graph under GGML_VK_PERF_LOGGER."""

import math
import re

from seatrial.core.timeline import KernelTime

_RULE, _HEADING = b"----------------", b"Vulkan Timings:"
_NUMBER = r"(\d[\d.]{0,30}(?:e[+-]\d{1,3})?)"
# Older releases give the mean alone.
_ROW = re.compile(rf"(.+?): (\d{{1,9}}) x {_NUMBER} us(?: = {_NUMBER} us)?(?: \(.*\))?")
_LONGEST_LINE = 4096
_MOST_ROWS = 5000


class VulkanTimings:
    """Takes a program's output as it comes, and keeps the Nth table."""

    def __init__(self, nth: int) -> None:
        self.tables = 0
        self.rows: list[KernelTime] = []
        self.whole = False
        """Whether the Nth table's end was seen."""
        self._nth = nth
        self._inside = False
        self._rest = b""
        self._ruled = False

    def feed(self, data: bytes) -> bytes:
        """Returns the output without the tables, which would bury it. A line is held until it ends."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        shown = b"".join(map(self._line, lines))
        if len(self._rest) > _LONGEST_LINE:
            shown, self._rest = shown + self._rest[: -len(_RULE)], self._rest[-len(_RULE) :]
        return shown

    def finish(self) -> bytes:
        return self._unruled() + self._rest

    def _unruled(self) -> bytes:
        """A rule that no table followed was the program's own."""
        ruled, self._ruled = self._ruled, False
        return (_RULE + b"\n") * ruled

    def _line(self, line: bytes) -> bytes:
        text = line.rstrip(b"\r")
        if text.endswith(_HEADING):
            self._end_table()
            self.tables, self._inside, self._ruled = self.tables + 1, True, False
            return text.removesuffix(_HEADING)
        shown = self._unruled()
        if self._inside and text.startswith(b"Total time: "):
            self._end_table()
            return shown
        if self._inside and len(text) <= _LONGEST_LINE and (row := _ROW.fullmatch(text.decode(errors="replace"))):
            self._keep(row)
            return shown
        # The rule follows whatever the program had printed of its own line, such as a token.
        self._ruled = text.endswith(_RULE)
        return shown + (text.removesuffix(_RULE) if self._ruled else line + b"\n")

    def _end_table(self) -> None:
        self.whole |= self._inside and self.tables == self._nth
        self._inside = False

    def _keep(self, row: re.Match[str]) -> None:
        if self.tables != self._nth or len(self.rows) == _MOST_ROWS:
            return
        try:
            total_us = float(row[4]) if row[4] else int(row[2]) * float(row[3])
        except ValueError:
            return
        if math.isfinite(total_us):
            self.rows.append(KernelTime(" ".join(row[1].split()), int(row[2]), total_us))
