"""`--shard I/N`: one of N even parts of the work, the same on every machine."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from seatrial.core.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise UsageError(f"--shard {text} is not valid. Write I/N with I from 1 to N, such as 1/4.")
        return cls(int(found[1]), int(found[2]))

    def of(self, work: Iterable[T]) -> Iterator[T]:
        return islice(work, self.index - 1, None, self.count)

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"
