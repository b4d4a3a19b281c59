"""What a failure brings with it, made ready to show. `details` is free-form, so nothing in it is taken on trust."""

import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from urllib.parse import quote

import msgspec

from seatrial.core.record import Record
from seatrial.results.folder import Run
from seatrial.results.merge import file_in

TEXT_LIMIT = 6000
_SCRIPT_LIMIT_BYTES = 24 << 10


class ErrorMap(msgspec.Struct):
    cells: list[str]
    shape: list[int] = []
    rows: str | int = ""
    cols: str | int = ""

    @property
    def width(self) -> int:
        return min(max(map(len, self.cells)), 64)

    @property
    def strokes(self) -> dict[str, str]:
        """An SVG path for each level of error."""
        paths = dict.fromkeys("1234", "")
        for y, row in enumerate(self.cells):
            x = 0
            for level, cells in groupby(row[:64]):
                length = len(list(cells))
                if level in paths:
                    paths[level] += f"M{x} {y}h{length}v1h-{length}z"
                x += length
        return {level: path for level, path in paths.items() if path}


def error_map(record: Record) -> ErrorMap | None:
    try:
        picture = msgspec.convert(record.details.get("error_map"), ErrorMap)
    except msgspec.ValidationError:
        return None
    del picture.cells[32:]
    return picture if any(picture.cells) else None


@dataclass(frozen=True)
class Attachment:
    name: str
    link: str
    path: Path

    @property
    def script(self) -> str | None:
        """The text, so that the page still has it when it is sent on alone."""
        try:
            with self.path.open("rb") as file:
                raw = file.read(_SCRIPT_LIMIT_BYTES + 1)
        except OSError:
            return None
        return raw.decode(errors="replace") if len(raw) <= _SCRIPT_LIMIT_BYTES else None


def attachment(page: Path, run: Run, name: object) -> Attachment | None:
    if not (path := file_in(run, name)):
        return None
    try:
        link = "./" + quote(os.fsencode(Path(os.path.relpath(path, page.resolve().parent)).as_posix()))
    except ValueError:
        link = path.as_uri()
    return Attachment(str(name), link, path)


def passage(value: object) -> str:
    """A stack, an output or a list of log lines as text. Of a long one, the end."""
    if isinstance(value, dict):
        value = "  ".join(map(str, value.values()))
    text = "\n".join(map(passage, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= TEXT_LIMIT else "..." + text[-TEXT_LIMIT:]
