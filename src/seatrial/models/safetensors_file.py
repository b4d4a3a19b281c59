"""The headers of safetensors files: a length, a JSON table of tensors, and then their bytes."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec

from seatrial.core.errors import UsageError
from seatrial.core.text import read_small_text
from seatrial.models.stored import StoredTensor, refuse_pointer, require_whole

INDEX = "model.safetensors.index.json"
# The format's own limit.
_HEADER_BYTES = 100_000_000
_ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1}
PICKLE_SUFFIXES = (".bin", ".pth", ".pt", ".ckpt")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            refuse_pointer(path, start := file.read(8))
            if (length := int.from_bytes(start, "little")) > _HEADER_BYTES:
                raise UsageError(f"{path} is not a safetensors file: it claims a header of {length:,} bytes.")
            require_whole(path, 8 + length)
            table = msgspec.json.decode(file.read(length), type=dict[str, object])
        table.pop("__metadata__", None)
        entries = msgspec.convert(table, dict[str, _Entry])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a safetensors file: {error}.") from error
    tensors = {}
    for name, entry in entries.items():
        (start_at, end), dtype = entry.data_offsets, entry.dtype.lower()
        expected = math.prod(entry.shape) * _ITEM_BYTES[dtype] if dtype in _ITEM_BYTES else end - start_at
        if not 0 <= start_at <= end or end - start_at != expected:
            raise UsageError(f"{path} is damaged: {name} has {end - start_at:,} bytes for the shape {entry.shape}.")
        tensors[name] = StoredTensor(entry.shape, dtype, path, 8 + length + start_at, end - start_at)
    require_whole(path, max((tensor.offset + tensor.size_bytes for tensor in tensors.values()), default=0))
    return tensors


def shard_names(index: Path) -> list[str]:
    try:
        shards = msgspec.json.decode(read_small_text(index, "index"), type=_Index).weight_map.values()
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"the index {index} is not valid: {error}.") from error
    for name in shards:
        if Path(name).name != name:
            raise UsageError(f"the index {index} names {name!r}, which is not a file of its own folder.")
    return sorted(set(shards))


def _require_every_shard(paths: list[Path]) -> None:
    """Without an index, the shards' names alone tell of a download that stopped."""
    found = Counter((shard[1], int(shard[2])) for path in paths if (shard := _SHARD.fullmatch(path.name)))
    for (stem, total), count in found.items():
        if count < total:
            raise UsageError(f"{paths[0].parent} has {count} of the {total} shards of {stem}. Get the others.")


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of a Hugging Face model, in one file or in shards."""
    if (folder / "model.safetensors").exists():
        paths = [folder / "model.safetensors"]
    elif (folder / INDEX).exists():
        paths = [folder / name for name in shard_names(folder / INDEX)]
    else:
        paths = sorted(folder.glob("[!.]*.safetensors"))
        _require_every_shard(paths)
    if missing := [path.name for path in paths if not path.exists()]:
        raise UsageError(f"{folder} lacks {', '.join(missing)}, which {INDEX} names.")
    if not paths:
        pickled = any(next(folder.glob(f"*{suffix}"), None) for suffix in PICKLE_SUFFIXES)
        why = " Its weights are pickles, which can run code, so they are not loaded." if pickled else ""
        raise UsageError(f"{folder} has no .safetensors file.{why}")
    return {name: tensor for path in paths for name, tensor in read_header(path).items()}


def read_model(path: Path) -> tuple[Path, dict[str, StoredTensor]]:
    """The folder and its tensors. A file stands for its folder's model, so it must be a part of that."""
    folder = path if path.is_dir() else path.parent
    tensors = read_folder(folder)
    parts = {folder, folder / "config.json", *(tensor.path for tensor in tensors.values())}
    if path not in parts:
        advice = "Put it in a folder of its own, as model.safetensors beside config.json"
        raise UsageError(f"{path} is no part of the model that its folder holds. {advice}.")
    return folder, tensors


def header(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """What starts a file that holds tensors of these dtypes and shapes, in this order."""
    table, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _ITEM_BYTES[dtype]
        table[name] = {"dtype": dtype.upper(), "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
