"""The table of causes: its file format, and how a line of a log is matched against it."""

import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from seatrial.core.errors import UsageError
from seatrial.core.record import Status
from seatrial.core.text import read_versioned_toml
from seatrial.logs.numbers import NUMBER, UNIT, number, size_bytes, tidy

FORMAT = 1
SHORTEST_KEYWORD = 4

Metrics = dict[str, int | float]

_STATUS_OF_CAUSE = {
    "out_of_memory": Status.OOM,
    "device_timeout": Status.HANG,
    "device_lost": Status.CRASH,
    "illegal_address": Status.CRASH,
    "wrong_result": Status.WRONG,
}
_FIELD = re.compile(r"\{([a-z_][a-z0-9_]*)\}")


def fold(text: str) -> str:
    """Lowers ASCII alone, as the scanner does. That also keeps every character in its place."""
    return text.lower() if text.isascii() else text.encode(errors="replace").lower().decode()


class Phrase:
    r"""Text to find in a line, in any case. `*` skips any text, `\*` is a star, and `^` and `$` are the line's ends."""

    def __init__(self, text: str) -> None:
        text = fold(text)
        self._at_start, self._at_end = text.startswith("^"), text.endswith("$")
        pieces = re.split(r"(?<!\\)\*", text.removeprefix("^").removesuffix("$"))
        self._pieces = [piece.replace("\\*", "*") for piece in pieces]
        self.keyword = max(self._pieces, key=len)
        """No line without it can match."""

    def find(self, lowered: str) -> int:
        """Where the phrase starts, or -1. There is no backtracking, so no phrase can make a log slow."""
        first, last = self._pieces[0], self._pieces[-1]
        start = lowered.find(first)
        if start < 0 or (self._at_start and start):
            return -1
        end = start + len(first)
        for piece in self._pieces[1:]:
            end = lowered.find(piece, end)
            if end < 0:
                return -1
            end += len(piece)
        if self._at_end and (
            not lowered.endswith(last) or (self._at_start and len(self._pieces) == 1 and lowered != last)
        ):
            return -1
        return start


class Rule(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, eq=False, dict=True):
    """One `[[cause]]` of a table. docs/causes.md describes the fields."""

    match: list[str] = []
    unconfirmed: list[str] = []
    unless: list[str] = []
    read: list[str] = []
    numbers: dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]] = {}
    level: Literal["fatal", "symptom", "warning", "recovery", "success", "start", "command", "harmless"] = "fatal"
    cause: Annotated[str, msgspec.Meta(pattern="^[a-z][a-z0-9_]*$")] = "unknown"
    status: Literal["wrong", "error", "crash", "hang", "oom", "misfit"] | None = None
    phase: str | None = None
    survivable: bool = False
    final: bool = False
    summary: str = ""
    advice: str = ""
    source: str = ""
    family: str = ""

    @cached_property
    def phrases(self) -> list[Phrase]:
        return [Phrase(text) for text in self.match + self.unconfirmed]

    @cached_property
    def reads_digits(self) -> bool:
        """Whether a line's digits can decide if it matches."""
        return any(map(str.isdigit, "".join(self.match + self.unconfirmed + self.unless)))

    @cached_property
    def _exceptions(self) -> list[Phrase]:
        return [Phrase(text) for text in self.unless]

    @cached_property
    def _templates(self) -> list[re.Pattern[str]]:
        return [_compile_template(text) for text in self.read]

    @cached_property
    def verdict(self) -> Status:
        if self.level not in ("fatal", "symptom"):
            return Status.WARNING
        return Status(self.status) if self.status else _STATUS_OF_CAUSE.get(self.cause, Status.ERROR)

    def find(self, lowered: str) -> int:
        """Where in the line this rule's text starts, or -1."""
        for phrase in self.phrases:
            if (start := phrase.find(lowered)) >= 0:
                return -1 if any(other.find(lowered) >= 0 for other in self._exceptions) else start
        return -1

    def facts(self, line: str) -> tuple[Metrics, str]:
        """The numbers in a matching line, and the thing that it is about. The first template to give one wins."""
        metrics: Metrics = dict(self.numbers)
        subject = ""
        for template in self._templates:
            found = template.search(line)
            for name, text in found.groupdict().items() if found else ():
                if name == "subject":
                    subject = subject or text.rstrip(".,:;")
                elif found and name.endswith("_bytes"):
                    metrics.setdefault(name, size_bytes(text, found[f"{name}__unit"]))
                elif not name.endswith("__unit"):
                    metrics.setdefault(name, tidy(number(text)))
        return metrics, subject


def _compile_template(template: str) -> re.Pattern[str]:
    pattern = ""
    for index, piece in enumerate(_FIELD.split(template)):
        if index % 2 == 0:
            pattern += r"\s{0,40}".join(re.escape(word) for word in piece.split(" "))
        elif piece == "subject":
            pattern += r"""['"`]?(?P<subject>[^\s'"`]{1,120})['"`]?"""
        elif piece == "_":
            pattern += NUMBER
        elif piece.endswith("_bytes"):
            pattern += rf"(?P<{piece}>{NUMBER})(?: ?(?P<{piece}__unit>{UNIT}))?"
        else:
            pattern += f"(?P<{piece}>{NUMBER})"
    return re.compile(pattern, re.IGNORECASE)


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    cause: list[Rule]
    format: int = FORMAT


def _read_table(path: Path) -> list[Rule]:
    rules = read_versioned_toml(path, _Table, FORMAT, "table of causes").cause
    for rule in rules:
        rule.family = rule.family or path.stem
    return rules


def _problem(rule: Rule) -> str | None:
    if not rule.phrases:
        return "it has no `match`"
    if not rule.summary and rule.level in ("fatal", "symptom", "warning"):
        return "it has no `summary`"
    for text, phrase in zip(rule.match + rule.unconfirmed, rule.phrases, strict=True):
        if "\n" in text or "\r" in text:
            return f"{text!r} spans lines, and each line is matched alone"
        if len(phrase.keyword.strip()) < SHORTEST_KEYWORD:
            return f"{text!r} needs {SHORTEST_KEYWORD} or more characters in a row, or it would match too much"
    for template in rule.read:
        try:
            _compile_template(template)
        except re.error:
            return f"{template!r} names a field twice"
    return None


@cache
def _built_in() -> list[Rule]:
    return [rule for path in sorted(Path(__file__).with_name("tables").glob("*.toml")) for rule in _read_table(path)]


def load_rules(tables: Iterable[Path] = ()) -> list[Rule]:
    """The rules in order of precedence: the user's tables as given, then the built-in ones, the most telling first."""
    rules = []
    for path in tables:
        for position, rule in enumerate(_read_table(path), 1):
            if problem := _problem(rule):
                raise UsageError(f"cause {position} of {path} is not valid: {problem}.")
            rules.append(rule)
    levels = ("harmless", "recovery", "warning", "fatal", "symptom", "command", "start", "success")
    return rules + sorted(_built_in(), key=lambda rule: (levels.index(rule.level), rule.cause == "unknown"))
