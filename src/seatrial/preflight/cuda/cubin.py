"""Reads what each kernel of a cubin takes. A cubin is an ELF file, with attributes in sections named `.nv.info`."""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes.util import find_library
from dataclasses import dataclass
from functools import cache

from seatrial.preflight.blocks import Resources

_EM_CUDA = 190
_ENTRY = 0x10
"""In a symbol's `st_other`: the function is a kernel."""
_SIZED = 4
_MAX_THREADS, _REQUIRED_THREADS, _FRAME_BYTES, _STACK_BYTES, _REGISTERS = 0x05, 0x10, 0x11, 0x12, 0x2F
_BARRIERS = 0x4C
_BOUNDS = (_REQUIRED_THREADS, _MAX_THREADS)
_UNBOUNDED = 0xFFFFFFFF
_RESERVED_BYTES = 1024


@dataclass(frozen=True)
class Cubin:
    capability: int
    specific: bool
    """Built as sm_90a or the like, for that one architecture."""
    kernels: dict[str, Resources]
    """By their mangled names."""
    dynamic: dict[str, bool | None]
    """Whether each takes shared memory from its launch. None where the file does not tell."""

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' * self.specific}"

    def runs_on(self, capability: int) -> bool:
        """Machine code runs on later GPUs of its own major version."""
        later = capability > self.capability and capability // 10 == self.capability // 10
        return capability == self.capability or (later and not self.specific)


def is_cubin(start: bytes) -> bool:
    return start[:5] == b"\x7fELF\x02" and int.from_bytes(start[18:20], "little") == _EM_CUDA


def read_cubin(data: bytes) -> Cubin:
    """Raises ValueError for a file that is cut off or damaged."""
    try:
        return _read(data)
    except (struct.error, KeyError, IndexError) as error:
        raise ValueError("it is cut off or damaged") from error


def _read(data: bytes) -> Cubin:
    table, flags, entry_bytes, count, names_at = struct.unpack_from("<40xQI6xHHH", data)
    headers = [struct.unpack_from("<I4xQ8xQQ", data, table + index * entry_bytes) for index in range(count)]
    names = [_text(data, headers[names_at][2] + header[0]) for header in headers]
    sections = {name: header[2:] for name, header in zip(names, headers, strict=True)}
    # Before CUDA 13, the count of a kernel's barriers is among its section's flags.
    barriers = {name: header[1] >> 20 & 0x7F for name, header in zip(names, headers, strict=True)}

    def section(name: str) -> bytes:
        start, length = sections.get(name, (0, 0))
        if start + length > len(data):
            raise IndexError(name)
        return data[start : start + length]

    # Version 8 of the ABI, which CUDA 13 writes for every GPU, moved the architecture up by a byte.
    capability, specific = (flags >> 8 & 0xFF, flags & 0x8) if data[8] >= 8 else (flags & 0xFF, flags & 0x800)
    specific = specific or any(code == 0x09 and value[0] for code, value in _attributes(section(".nv.compat")))
    figures = {
        (code, int.from_bytes(value[:4], "little")): int.from_bytes(value[4:8], "little")
        for code, value in _attributes(section(".nv.info"))
    }
    kernels, dynamic = {}, {}
    for index, (name_at, other) in enumerate(struct.iter_unpack("<IxB18x", section(".symtab"))):
        name = _text(data, sections[".strtab"][0] + name_at)
        if not other & _ENTRY or f".text.{name}" not in sections:
            continue
        own = dict(_attributes(section(f".nv.info.{name}")))
        required, bound = (math.prod(struct.unpack("<3I", own[code])) if code in own else None for code in _BOUNDS)
        shared = sections.get(f".nv.shared.{name}", (0, None))[1]
        if shared and capability >= 90:
            # From Hopper on, the section also holds what the system keeps of each block's shared memory.
            shared = max(shared - _RESERVED_BYTES, 0)
        # Each kernel has this section if any in the file has dynamic memory. One that also has barriers uses it.
        waits = barriers[f".text.{name}"] or _BARRIERS in own
        dynamic[name] = False if shared is None else True if waits and not shared else None
        stack = figures.get((_STACK_BYTES, index), _UNBOUNDED)
        kernels[name] = Resources(
            registers=figures[_REGISTERS, index],
            spill_bytes=figures.get((_FRAME_BYTES, index), 0) if stack == _UNBOUNDED else stack,
            shared_bytes=shared or 0,
            threads=required,
            bound_threads=required or bound,
        )
    return Cubin(capability, bool(specific), kernels, dynamic)


def _text(data: bytes, start: int) -> str:
    return data[start : data.find(b"\0", start)].decode(errors="replace")


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    """Each is a form, a code, and two bytes that are either its value or the length of the value that follows."""
    at = 0
    while at < len(section):
        form, code, length = struct.unpack_from("<BBH", section, at)
        yield code, section[at + 4 : at + 4 + length] if form == _SIZED else section[at + 2 : at + 4]
        at += 4 + length * (form == _SIZED)


@cache
def _demangler() -> Callable[..., bytes | None] | None:
    for name in ("stdc++", "c++"):
        with suppress(OSError, AttributeError):
            function = ctypes.CDLL(find_library(name))["__cxa_demangle"]
            function.restype = ctypes.c_char_p
            return function
    return None


def readable(name: str) -> str:
    """`gemm<64, half>` for a mangled name: its template arguments, and neither its result nor its parameters."""
    demangle = _demangler() if name.startswith("_Z") else None
    text = (demangle and demangle(name.encode(), None, None, None)) or b""
    depth = 0
    for at in reversed(range(len(text))):
        depth += (text[at] == ord(")")) - (text[at] == ord("("))
        if depth == 0:
            return text[:at].decode(errors="replace").removeprefix("void ")
    return name
