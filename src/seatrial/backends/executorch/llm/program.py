"""What a `.pte` file holds, read from its table without loading it: its delegates, its ops and its inputs."""

import mmap
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import UsageError
from seatrial.models.stored import refuse_pointer, require_whole

PRODUCTS = ("linear", "mm", "addmm")
# The place of each field in its table, by schema/program.fbs, which only ever appends. A union takes two: its kind,
# and its value. The readers that ExecuTorch 1.5 generates from that file raise TypeError.
_FIELDS = {
    **{"plans": 1, "segments": 4, "named_data": 7},
    **{"name": 0, "values": 2, "inputs": 3, "outputs": 4, "chains": 5, "operators": 6, "delegates": 7},
    **{"instructions": 2, "kind": 0, "value": 1, "index": 0, "offset": 0, "size": 1},
    **{"scalar_type": 0, "sizes": 2, "dynamism": 8},
}
_TENSOR, _KERNEL_CALL, _DELEGATE_CALL = 5, 1, 2
# schema/extended_header.h: its name and length, the table's size, and where the segments start.
_EXTENDED_HEADER = struct.Struct("<8x4sIQQ")


@dataclass(frozen=True)
class Slot:
    """A tensor that goes in or comes out."""

    shape: tuple[int, ...]
    """The largest, if it is dynamic."""
    scalar_type: int
    dynamic: bool


@dataclass(frozen=True)
class Contents:
    """Of the method `forward`."""

    inputs: list[Slot | None]
    outputs: list[Slot | None]
    delegates: Counter[str]
    """Calls, by the runtime's name for the delegate."""
    kernels: Counter[str]
    """Calls outside every delegate, by the op's name."""
    quantised: bool


@dataclass(frozen=True)
class _Table:
    """A table of a FlatBuffers file. A field that is absent reads as zero, or as empty."""

    memory: mmap.mmap
    at: int

    def _read(self, code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", self.memory, at)[0]

    def _place(self, field: str) -> int:
        directory, entry = self.at - self._read("i", self.at), 4 + 2 * _FIELDS[field]
        offset = self._read("H", directory + entry) if entry < self._read("H", directory) else 0
        return offset and self.at + offset

    def _follow(self, at: int) -> int:
        return at + self._read("I", at)

    def _items(self, field: str, item_bytes: int) -> range:
        if not (place := self._place(field)):
            return range(0)
        start = self._follow(place) + 4
        if (end := start + item_bytes * self._read("I", start - 4)) > len(self.memory):
            raise ValueError("a vector ends past the file")
        return range(start, end, item_bytes)

    def number(self, field: str, code: str) -> int:
        return self._read(code, place) if (place := self._place(field)) else 0

    def numbers(self, field: str) -> list[int]:
        return [self._read("i", at) for at in self._items(field, 4)]

    def text(self, field: str) -> str:
        span = self._items(field, 1)
        return self.memory[span.start : span.stop].decode()

    def table(self, field: str) -> "_Table":
        return _Table(self.memory, self._follow(self._place(field)))

    def tables(self, field: str) -> list["_Table"]:
        return [_Table(self.memory, self._follow(at)) for at in self._items(field, 4)]


def read_contents(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            refuse_pointer(path, start := file.read(_EXTENDED_HEADER.size))
            if start[4:6] != b"ET":
                raise UsageError(f"{path} is not an ExecuTorch program: it starts with {start[:8]!r}.")
            name, _, table_bytes, segments_at = _EXTENDED_HEADER.unpack(start)
            if name != b"eh00":
                table_bytes = segments_at = 0
            require_whole(path, table_bytes)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
                program = _Table(memory, int.from_bytes(start[:4], "little"))
                ends = (part.number("offset", "Q") + part.number("size", "Q") for part in program.tables("segments"))
                require_whole(path, segments_at + max(ends, default=0))
                plans = {plan.text("name"): plan for plan in program.tables("plans")}
                if "forward" not in plans:
                    raise UsageError(f"{path} has no method `forward`, only {', '.join(list(plans)[:8]) or 'none'}.")
                return _contents(program, plans["forward"])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except (struct.error, IndexError, ValueError) as error:
        raise UsageError(f"{path} is cut short or damaged: its table of methods cannot be read.") from error


def _slot(value: _Table) -> Slot | None:
    if value.number("kind", "B") != _TENSOR:
        return None
    tensor = value.table("value")
    return Slot(tuple(tensor.numbers("sizes")), tensor.number("scalar_type", "b"), bool(tensor.number("dynamism", "b")))


def _contents(program: _Table, plan: _Table) -> Contents:
    steps = [step for chain in plan.tables("chains") for step in chain.tables("instructions")]

    def calls(kind: int, field: str) -> list[str]:
        names = [target.text("name") for target in plan.tables(field)]
        return [names[step.table("value").number("index", "i")] for step in steps if step.number("kind", "B") == kind]

    values, kernels = plan.tables("values"), calls(_KERNEL_CALL, "operators")
    # XNNPACK names the scales of its quantised weights so.
    scaled = any(entry.text("name").startswith("scale_") for entry in program.tables("named_data"))
    return Contents(
        inputs=[_slot(values[index]) for index in plan.numbers("inputs")],
        outputs=[_slot(values[index]) for index in plan.numbers("outputs")],
        delegates=Counter(calls(_DELEGATE_CALL, "delegates")),
        kernels=Counter(sorted(name.rpartition("::")[2] for name in kernels)),
        quantised=scaled or any(name.startswith("torchao::") or "quantize_per" in name for name in kernels),
    )
