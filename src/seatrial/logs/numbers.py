"""Reads numbers and sizes as programs print them, in any locale."""

NUMBER = r"-?\d{1,20}(?:[.,]\d{1,20}){0,6}(?:[eE][-+]?\d{1,2})?"
"""A pattern for what `number` takes. Its bounds keep every value finite."""
UNIT = r"(?:[kKMGTPE]i?B|[bB]ytes|B)\b"

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5, "e": 6}


def number(text: str) -> float:
    """A lone comma is a decimal comma: `printf` follows the locale there, and never groups digits."""
    if "," not in text and text.count(".") <= 1:
        return float(text)
    at = max(text.rfind(","), text.rfind("."))
    if text.count(text[at]) > 1:
        return float(_ungrouped(text))
    return float(f"{_ungrouped(text[:at])}.{text[at + 1 :]}")


def _ungrouped(text: str) -> str:
    return text.replace(",", "").replace(".", "")


def tidy(value: float) -> int | float:
    """A whole number as an integer, where JSON can hold it as one."""
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


def size_bytes(text: str, unit: str | None) -> int | float:
    """`kB`, `MB` and `GB` count in 1024s, as they do in the messages of Linux, PyTorch and ggml's allocators."""
    power = _POWERS.get((unit or "b")[0].lower(), 0)
    value = number(text if power else text.replace(",", ""))
    return tidy(float(round(value * 1024**power)))
