"""A model's tokenizer as GGUF's keys, so that llama.cpp's own programs can run a converted file.

Seatrial itself feeds token ids. A tokenizer that GGUF cannot express is therefore left out, and is no error.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from seatrial.core.errors import UsageError
from seatrial.models import vocabularies
from seatrial.models.gguf_file import Strings, read_gguf
from seatrial.models.model import Model
from seatrial.models.tokenizer import find_tokenizer, open_tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BESIDE = ("config.json", "tokenizer_config.json", "chat_template.jinja")
_NONE = {"tokenizer.ggml.model": "no_vocab"}


def tokenizer_sources(model: Model) -> set[Path]:
    """The files that `tokenizer_keys` reads."""
    with suppress(UsageError):
        if path := find_tokenizer(None, model.path, model.name):
            beside = [] if model.kind == "gguf" else [path.with_name(name) for name in _BESIDE]
            return {path, *filter(Path.is_file, beside)}
    return set()


def tokenizer_keys(model: Model) -> dict[str, Any]:
    with suppress(UsageError, ValueError, LookupError, TypeError, AttributeError):
        if path := find_tokenizer(None, model.path, model.name):
            return (
                _copied(path) if model.kind == "gguf" else _translated(path, model.architecture.vocabulary)
            ) or _NONE
    return _NONE


def _copied(path: Path) -> dict[str, Any]:
    found = {key: value for key, value in read_gguf(path).metadata.items() if key.startswith("tokenizer.")}
    lists = {key: value.read() for key, value in found.items() if isinstance(value, Strings)}
    lists |= {key: list(value) for key, value in found.items() if isinstance(value, tuple)}
    return {key: value for key, value in (found | lists).items() if value not in ([], "")}


def _translated(path: Path, size: int) -> dict[str, Any] | None:
    raw = path.read_bytes()
    definition = json.loads(raw) if path.suffix == ".json" else vocabularies.from_tiktoken(raw, path)[0]
    bpe = definition["model"]
    # A model's output layer is often padded past its last token.
    tokens, types = [f"[PAD{index}]" for index in range(size)], [_UNUSED] * size
    for token, index in bpe["vocab"].items():
        tokens[index], types[index] = token, _NORMAL
    for added in definition.get("added_tokens", ()):
        tokens[added["id"]], types[added["id"]] = added["content"], _CONTROL if added["special"] else _USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
    keys: dict[str, Any]
    if bpe.get("byte_fallback"):
        # SentencePiece joins the pair whose result scores highest.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        keys = {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
        special = {f"<0x{byte:02X}>": _BYTE for byte in range(256)} | {bpe.get("unk_token"): _UNKNOWN}
        types = [special.get(token, type) for token, type in zip(tokens, types, strict=True)]
    elif merges and (splitting := _splitting(definition["pre_tokenizer"])):
        keys = {"model": "gpt2", "pre": splitting, "merges": [" ".join(pair) for pair in merges]}
    else:
        return None
    first = open_tokenizer(path).encode("")[:1]
    keys |= {"tokens": tokens, "token_type": types, "add_bos_token": bool(first)}
    config = _json_beside(path, "config.json") | ({"bos_token_id": first[0]} if first else {})
    for name in ("bos_token_id", "eos_token_id"):
        ids: Any = config.get(name) if isinstance(config.get(name), list) else [config.get(name)]
        if ids and type(ids[-1]) is int and 0 <= ids[-1] < size:
            keys[name] = ids[-1]
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items()} | _chat_template(path)


def _splitting(pre_tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way that a text is cut into words."""
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = [step["type"] for step in steps]
    if kinds == ["Split", "ByteLevel"] and (pattern := steps[0]["pattern"]["Regex"]).startswith("(?i:'s|'t|'re"):
        return "llama-bpe" if r"|\p{N}{1,3}|" in pattern else "qwen2"
    return {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}.get(tuple(kinds))


def _json_beside(path: Path, name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.with_name(name).read_bytes()))
    return {}


def _chat_template(path: Path) -> dict[str, str]:
    own = path.with_name("chat_template.jinja")
    text = (
        own.read_text("utf-8-sig", "replace")
        if own.is_file()
        else _json_beside(path, "tokenizer_config.json").get("chat_template")
    )
    return {"tokenizer.chat_template": text} if text and isinstance(text, str) else {}
