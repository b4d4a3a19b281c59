"""A case: an op and the values of its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Case:
    """Made by `ops.parse_case` or `Op.case`, which fill in the defaults and spell the id in its one stable way."""

    id: str
    op: str = field(compare=False)
    values: Mapping[str, Any] = field(compare=False)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    @property
    def dtype(self) -> str:
        return self.values["dtype"]

    def __str__(self) -> str:
        return self.id
