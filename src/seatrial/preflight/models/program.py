"""The footprint of an ExecuTorch program, from the flatbuffer at the start of its `.pte` file.

ExecuTorch's own reader imports PyTorch and copies every weight. Fields are numbered as in its program.fbs.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.core.errors import UsageError
from seatrial.models.stored import refuse_pointer, require_whole
from seatrial.preflight.models.contents import Tensor
from seatrial.preflight.models.footprint import Footprint, Pool, Working

_DTYPES = {
    **{0: "u8", 1: "i8", 2: "i16", 3: "i32", 4: "i64", 5: "f16", 6: "f32", 7: "f64", 11: "u8", 12: "i8", 13: "u8"},
    **{14: "i32", 15: "bf16", 16: "u8", 17: "u8", 22: "u16", 23: "f8_e5m2", 24: "f8_e4m3", 25: "f8_e5m2"},
    **{26: "f8_e4m3", 27: "u16", 28: "u32", 29: "u64"},
}
_ITEM_BYTES = {"16": 2, "32": 4, "64": 8}
_INT, _TENSOR, _EXTERNAL = 2, 5, 1
_CONTEXT_METHODS = ("get_max_context_len", "get_max_seq_len")
_MOST_ITEMS = 1 << 22


@dataclass(frozen=True, slots=True)
class _Table:
    memory: mmap.mmap
    at: int

    def _read(self, code: str, at: int) -> Any:
        if at < 0:
            raise ValueError("an offset points before its start")
        return struct.unpack_from(f"<{code}", self.memory, at)[0]

    def _field(self, number: int) -> int | None:
        offsets = self.at - self._read("i", self.at)
        offset = 4 + 2 * number < self._read("H", offsets) and self._read("H", offsets + 4 + 2 * number)
        return self.at + offset if offset else None

    def _vector(self, number: int) -> tuple[int, int]:
        """Where its items start, and how many there are."""
        if (at := self._field(number)) is None:
            return 0, 0
        at += self._read("I", at)
        return at + 4, self._read("I", at)

    def scalar(self, number: int, code: str) -> int:
        return 0 if (at := self._field(number)) is None else self._read(code, at)

    def table(self, number: int) -> "_Table | None":
        return None if (at := self._field(number)) is None else _Table(self.memory, at + self._read("I", at))

    def length(self, number: int) -> int:
        return self._vector(number)[1]

    def numbers(self, number: int, code: str) -> tuple[int, ...]:
        start, count = self._vector(number)
        if count > _MOST_ITEMS:
            raise ValueError(f"it claims a run of {count:,} items")
        return struct.unpack_from(f"<{count}{code}", self.memory, start)

    def text(self, number: int) -> str:
        return bytes(self.numbers(number, "B")).decode(errors="replace")

    def tables(self, number: int) -> Iterator["_Table"]:
        start = self._vector(number)[0]
        return (_Table(self.memory, start + 4 * index + step) for index, step in enumerate(self.numbers(number, "I")))


def read_program(path: Path) -> Footprint:
    try:
        with path.open("rb") as file:
            refuse_pointer(path, start := file.read(32))
            if start[4:6] != b"ET":
                raise UsageError(f"{path} is not an ExecuTorch program: it starts with {start[:8]!r}.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
                program = _Table(memory, int.from_bytes(start[:4], "little"))
                segments = [(segment.scalar(0, "Q"), segment.scalar(1, "Q")) for segment in program.tables(4)]
                if start[8:10] == b"eh":
                    program_bytes, base = struct.unpack_from("<QQ", start, 16)
                    require_whole(path, max([program_bytes, *(base + at + size for at, size in segments if size)]))
                return _footprint(program, [size for _, size in segments])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except (struct.error, ValueError, LookupError) as error:
        raise UsageError(f"{path} is not a whole ExecuTorch program: it is cut off or damaged.") from error


def _footprint(program: _Table, segments: list[int]) -> Footprint:
    constants: dict[object, Tensor] = {}
    others: dict[tuple[object, ...], Tensor] = {}
    arenas: list[int] = []
    answers, delegates, external_bytes = {}, set(), 0
    for method in program.tables(1):
        name = method.text(0)
        arenas += method.numbers(8, "q")[1:]
        delegates |= {delegate.text(0) for delegate in method.tables(7)}
        for index, value in enumerate(method.tables(2)):
            kind = value.scalar(0, "B")
            if kind == _INT and name in _CONTEXT_METHODS and (held := value.table(1)):
                answers[name] = held.scalar(0, "q")
            if kind != _TENSOR or not (held := value.table(1)):
                continue
            shape, dtype, extra = held.numbers(2, "i"), _DTYPES.get(held.scalar(0, "b"), "u8"), held.table(9)
            label = (extra and extra.text(1)) or f"value {index} of {name}"
            tensor = Tensor(label, shape, dtype, math.prod(shape) * _ITEM_BYTES.get(dtype[-2:], 1))
            is_external = extra and extra.scalar(2, "b") == _EXTERNAL
            if held.table(6) or not (is_external or held.scalar(5, "I")):
                others.setdefault((shape, dtype), tensor)
            elif (key := label if is_external else held.scalar(5, "I")) not in constants:
                constants[key] = tensor
                external_bytes += tensor.size_bytes if is_external else 0
    named = {entry.scalar(1, "I") for entry in program.tables(7)}
    tensors = [
        *constants.values(),
        *(Tensor(f"a delegate's weight, in segment {n}", (), "", segments[n]) for n in named),
    ]
    initial_values = {entry.scalar(0, "I") for entry in program.tables(6)}
    stored = sum(size for number, size in enumerate(segments) if number not in initial_values)
    stored += sum(buffer.length(0) for field in (2, 3) for buffer in program.tables(field))
    planned = Working(Pool(0, 0), Pool(sum(arenas), max(arenas, default=0)))
    remarks = ["Its cache is among its planned buffers"]
    if delegates:
        remarks.append(f"What {' and '.join(sorted(delegates))[:200]} packs or allocates for itself is not counted")
    if delegates <= {"XnnpackBackend"}:
        remarks.append("It runs on the CPU, and the profile's limits are the GPU's")
    return Footprint(
        backend="executorch",
        tensors=tensors,
        weight_bytes=stored + external_bytes,
        at=lambda context: planned,
        estimates=("device_bytes",) if delegates else (),
        fixed_context=next((answers[name] for name in _CONTEXT_METHODS if name in answers), 0),
        remarks=tuple(remarks),
        shapes=list(others.values()),
    )
