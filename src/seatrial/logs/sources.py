"""Opens what a user points at, and gives each log in it as a stream. Nothing is ever unpacked to disk."""

import gzip
import io
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from seatrial.core.errors import UsageError
from seatrial.core.units import size

STANDARD_INPUT = "-"

MOST_MEMBERS = 10_000
MOST_UNPACKED_BYTES = 4 << 30
MOST_NESTED = 4
LARGEST_RATIO = 500
RATIO_AFTER_BYTES = 256 << 20
LARGEST_ZIP_IN_MEMORY = 32 << 20
LARGEST_INDEX = 4 << 20
"""Of a zip's directory, and of one tar header. Both are read into memory whole."""

_CHUNK_BYTES = 256 << 10
_HEAD_BYTES = 512
_OTHER_FORMATS = {
    b"\xfd7zXZ\0": "xz",
    b"(\xb5/\xfd": "zstd",
    b"7z\xbc\xaf'\x1c": "7z",
    b"Rar!\x1a\x07": "rar",
    b"BZh91AY": "bzip2",
}
# A program holds the text of every error that it can print. These are ELF, Mach-O, ar, GGUF, PNG and JPEG.
_BINARY_FORMATS = (
    b"\x7fELF",
    b"\xcf\xfa\xed\xfe",
    b"\xca\xfe\xba\xbe",
    b"!<arch>\n",
    b"GGUF\x03",
    b"\x89PNG",
    b"\xff\xd8\xff",
)
_DAMAGE = (OSError, zlib.error, zipfile.BadZipFile, tarfile.TarError, NotImplementedError, ValueError)


class Unreadable(UsageError):
    """One input is damaged or over a limit. The others can still be read."""


@dataclass
class Log:
    name: str
    chunks: Iterator[bytes] | None
    """None for a program, a model or a picture.
    Raises `Unreadable` where the data is damaged or cut off, after all that could be read."""


class _Budget:
    """The limits of one input, shared by all the archives inside it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.packed = self.unpacked = self.members = 0

    def refuse(self, problem: str) -> Unreadable:
        return Unreadable(f"{self.name} {problem}. Unpack it yourself, or pipe one log into `seatrial triage -`.")

    def count_members(self, count: int) -> None:
        self.members += count
        if self.members > MOST_MEMBERS:
            raise self.refuse(f"holds over {MOST_MEMBERS:,} files")

    def count_packed(self, count: int) -> None:
        self.packed += count

    def count_unpacked(self, count: int) -> None:
        self.unpacked += count
        self.allow(self.unpacked)

    def allow(self, unpacked: int) -> None:
        if unpacked > MOST_UNPACKED_BYTES:
            raise self.refuse(f"unpacks to over {size(MOST_UNPACKED_BYTES)}")
        if unpacked > max(RATIO_AFTER_BYTES, LARGEST_RATIO * self.packed):
            raise self.refuse(f"unpacks to over {LARGEST_RATIO} times its size")


class _Stream(io.RawIOBase):
    """Counts what is read from a file, and lets its start be looked at first."""

    def __init__(self, file: Any, count: Callable[[int], None] | None = None) -> None:
        self._read = getattr(file, "read1", file.read)
        self._count = count
        self._ahead = b""
        self.allowance: int | None = None
        """How much more may be read, where that is limited."""

    def head(self) -> bytes:
        try:
            while len(self._ahead) < _HEAD_BYTES and (data := self._take(_HEAD_BYTES)):
                self._ahead += data
        except EOFError:
            if not self._ahead:
                raise
        return self._ahead

    def read(self, count: int = -1) -> bytes:
        count = _CHUNK_BYTES if count < 0 else count
        if self._ahead:
            data, self._ahead = self._ahead[:count], self._ahead[count:]
            # Callers such as gzip take a short read of a header for the end of the file.
            return data + self._take(count - len(data)) if len(data) < count <= _HEAD_BYTES else data
        return self._take(count)

    def _take(self, count: int) -> bytes:
        data = self._read(count)
        if self._count:
            self._count(len(data))
        if self.allowance is not None:
            self.allowance -= len(data)
            if self.allowance < 0:
                raise tarfile.ReadError(f"a header is over {size(LARGEST_INDEX)}")
        return data


class _ZipFile(io.BufferedReader):
    """Refuses the one large read that a zip with millions of entries asks for."""

    def read(self, count: int | None = -1) -> bytes:
        if count is not None and count > LARGEST_INDEX:
            raise zipfile.BadZipFile(f"its directory is over {size(LARGEST_INDEX)}")
        return super().read(count)


def find_inputs(given: list[str]) -> list[Path | None]:
    """The files to read, in a stable order. None is standard input."""
    inputs: list[Path | None] = []
    for text in given:
        path = Path(text)
        if text == STANDARD_INPUT:
            inputs.append(None)
        elif os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it raises nothing for a name that is too long.
            files = _files_in(path)
            if not files:
                raise UsageError(f"the folder {path} holds no files.")
            inputs += files
        elif os.path.exists(path):  # noqa: PTH110
            inputs.append(path)
        else:
            raise UsageError(f"there is no file or folder {path}.")
    return list(dict.fromkeys(inputs))


def _files_in(folder: Path) -> list[Path]:
    """Plain files alone, since a pipe would block. Hidden ones, and links to folders, are passed over."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read the folder {error.filename}: {error.strerror}.")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "seatrial-runs")
        if "run.json" in names and "results.jsonl" in names:
            # A run of Seatrial's own quotes its logs in its other files.
            folders[:], names = [name for name in folders if name == "logs"], []
        files += [path for name in sorted(names) if not name.startswith(".") and (path := Path(parent, name)).is_file()]
    return files


def logs_in(path: Path | None) -> Iterator[Log]:
    """Each log must be read before the next is asked for. The kind of a file is told by its first bytes."""
    name = "standard input" if path is None else str(path)
    budget = _Budget(name)
    try:
        if path is None:
            if sys.stdin is None:
                raise Unreadable("standard input is closed.")
            yield from _open(name, _Stream(sys.stdin.buffer, budget.count_packed), budget, 0)
            return
        with path.open("rb") as file:
            yield from _open(name, _Stream(file, budget.count_packed), budget, 0, path if path.is_file() else None)
    except (*_DAMAGE, EOFError) as error:
        raise _unreadable(name, error) from error


def _unreadable(name: str, error: Exception) -> Unreadable:
    if isinstance(error, EOFError):
        return Unreadable(f"{name} is cut off. What it holds up to the cut was read.")
    return Unreadable(f"cannot read {name}: {getattr(error, 'strerror', None) or error}.")


def _open(name: str, stream: _Stream, budget: _Budget, depth: int, path: Path | None = None) -> Iterator[Log]:
    head = stream.head()
    is_gzip, is_tar = head.startswith(b"\x1f\x8b\x08"), head[257:263] in (b"ustar\0", b"ustar ")
    is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    if (is_gzip or is_tar or is_zip) and depth >= MOST_NESTED:
        raise budget.refuse(f"nests archives over {MOST_NESTED} deep")
    if is_gzip:
        with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
            yield from _open(name, _Stream(unpacked, budget.count_unpacked), budget, depth + 1)
    elif is_tar:
        yield from _open_tar(name, stream, budget, depth + 1)
    elif is_zip:
        if path:
            budget.packed = path.stat().st_size
        with _ZipFile(io.FileIO(path) if path else _in_memory(stream, budget)) as file:
            yield from _open_zip(name, file, budget, depth + 1)
    else:
        if depth == 0 and (
            kind := next((kind for mark, kind in _OTHER_FORMATS.items() if head.startswith(mark)), None)
        ):
            raise budget.refuse(f"is in {kind} format, and only zip, gzip and tar are read")
        is_binary = head.startswith(_BINARY_FORMATS) or (head.startswith(b"MZ") and b"\0\0\0" in head)
        yield Log(name, None if is_binary else _chunks(name, stream))


def _chunks(name: str, stream: _Stream) -> Iterator[bytes]:
    try:
        while data := stream.read(_CHUNK_BYTES):
            yield data
    except (*_DAMAGE, EOFError) as error:
        raise _unreadable(name, error) from error


def _in_memory(stream: _Stream, budget: _Budget) -> io.BytesIO:
    """A zip is read from its end, so one that is not a file of its own must be held whole."""
    held = io.BytesIO()
    while data := stream.read(_CHUNK_BYTES):
        if held.write(data) and held.tell() > LARGEST_ZIP_IN_MEMORY:
            raise budget.refuse(f"holds a zip of over {size(LARGEST_ZIP_IN_MEMORY)}, inside an archive or a pipe")
    return held


def _is_litter(member: str) -> bool:
    return member.startswith("__MACOSX/") or member.rpartition("/")[2].startswith(("._", ".DS_Store"))


def _open_zip(name: str, file: IO[bytes], budget: _Budget, depth: int) -> Iterator[Log]:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith("/")]
        budget.count_members(len(members))
        budget.allow(budget.unpacked + sum(member.file_size for member in members))
        for member in sorted(members, key=lambda member: member.filename):
            if member.flag_bits & 1:
                raise budget.refuse("is encrypted")
            # Python's zipfile does not bound what one read of the other methods unpacks to.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise budget.refuse("is packed by another method than deflate")
            if not _is_litter(member.filename):
                with archive.open(member) as data:
                    yield from _open(f"{name}/{member.filename}", _Stream(data, budget.count_unpacked), budget, depth)


def _open_tar(name: str, stream: _Stream, budget: _Budget, depth: int) -> Iterator[Log]:
    stream.allowance = LARGEST_INDEX
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            budget.count_members(1)
            stream.allowance = member.size + LARGEST_INDEX
            if member.isfile() and not member.issparse() and not _is_litter(member.name):
                yield from _open(f"{name}/{member.name}", _Stream(archive.extractfile(member)), budget, depth)
                stream.allowance = LARGEST_INDEX
