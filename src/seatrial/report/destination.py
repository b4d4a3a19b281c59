"""Writes a report's file in one step, so that nobody finds half of one or loses the last."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    # A pipe or a device, such as /dev/stdout, cannot be replaced.
    in_place = path.exists() and not path.is_file()
    path = path if in_place else path.resolve()
    draft = path if in_place else path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        if not in_place:
            draft.replace(path)
    finally:
        if not in_place:
            draft.unlink(missing_ok=True)
