"""Groups the telling lines of a log into incidents: one cause each, with its aftermath folded under it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from seatrial.core.record import Status
from seatrial.core.text import printable
from seatrial.core.units import size
from seatrial.logs.prefixes import without_prefix
from seatrial.logs.rules import Metrics, Rule

NEARBY_LINES = 200
"""How far apart two lines of one incident can be: a stack trace fits in between."""
MOST_INCIDENTS = 200
MOST_FOLDED = 12
MOST_TESTS = 100
EVIDENCE_CHARACTERS = 600

_GENERAL_FAMILIES = ("process", "ggml", "pytorch", "executorch", "mlx", "wgpu")
"""Layers above the drivers: their symptoms can follow from a cause of any family."""
_DIGITS = re.compile(r"0x[0-9a-f]+|\d+")


@dataclass(slots=True)
class Sighting:
    """A line that a rule recognised, or that a reader drew a conclusion from."""

    rule: Rule
    line: int
    text: str
    start: int = 0
    """Where in `text` the telling part starts."""
    metrics: Metrics = field(default_factory=dict)
    subject: str = ""

    @property
    def rank(self) -> int:
        return 2 if self.rule.level == "fatal" else self.rule.cause != "unknown"

    @property
    def evidence(self) -> str:
        first = 0 if len(self.text) <= EVIDENCE_CHARACTERS else max(0, self.start - EVIDENCE_CHARACTERS // 4)
        last = first + EVIDENCE_CHARACTERS
        return ("..." if first else "") + printable(self.text[first:last]) + ("..." if last < len(self.text) else "")

    @property
    def signature(self) -> tuple[Rule, str, str]:
        """Equal for repeats of one message, whatever their times, addresses and sizes."""
        words = self.text[self.start : self.start + 160] if self.rule.match and self.rule.cause == "unknown" else ""
        return self.rule, self.subject, _DIGITS.sub("", words)


def sight(rules: Iterable[Rule], line: int, text: str) -> Sighting | None:
    """Tries rules, in order of precedence, on a line that has lost its prefix."""
    lowered = text.lower()
    for rule in rules:
        if (start := rule.find(lowered)) >= 0:
            return None if rule.level == "harmless" else Sighting(rule, line, text, start, *rule.facts(text))
    return None


@dataclass(eq=False)
class Incident:
    lead: Sighting
    last_line: int
    status: Status
    folded: list[Sighting] = field(default_factory=list)
    count: int = 1
    tests: list[str] = field(default_factory=list)
    passed_in: str | None = None
    """A test that printed this and passed all the same."""

    @property
    def metrics(self) -> Metrics:
        """The lead's numbers, and those that the lines around it add."""
        merged: Metrics = {}
        for sighting in (self.lead, *self.folded):
            merged = sighting.metrics | merged
        return merged

    @property
    def summary(self) -> str:
        subject = f": {printable(self.lead.subject)}" if self.lead.subject else ""
        numbers = _spell_numbers(self.metrics)
        return self.lead.rule.summary + subject + (f" ({numbers})" if numbers else "")

    def fold(self, sighting: Sighting) -> None:
        self.last_line = sighting.line
        if self.status is Status.ERROR and sighting.rule.verdict is Status.CRASH:
            self.status = Status.CRASH
        if sighting.rule is self.lead.rule and sighting.text == self.lead.text:
            self.count += 1
        elif len(self.folded) < MOST_FOLDED and all(sighting.text != other.text for other in self.folded):
            self.folded.append(sighting)


def _spell_numbers(metrics: Metrics) -> str:
    parts = []
    for name, required in metrics.items():
        what = name.removeprefix("required_")
        limit = metrics.get(f"limit_{what}")
        if what == "bytes":
            parts.append(f"needs {_spell_size(required)}")
        elif name == "limit_bytes":
            parts.append(f"the limit is {_spell_size(required)}")
        elif what != name and limit is not None and required > limit:
            parts.append(f"{what.upper() if len(what) == 1 else what}={required} is over {limit}")
    return ", ".join(sorted(parts, key=lambda part: part.startswith("the limit")))


def _spell_size(count: float) -> str:
    return f"{count} bytes" if count < 1 << 20 else size(count)


class Diagnosis:
    """Takes sightings in the order of the log. Its memory is bounded, however many there are."""

    def __init__(self) -> None:
        self.current: Incident | None = None
        """The failure that later lines may still explain, or follow from."""
        self.left_out = 0
        self._incidents: dict[tuple[bool, tuple[Rule, str, str]], Incident] = {}
        self._kept = {True: 0, False: 0}
        self._test: str | None = None
        self._in_test: list[Incident] = []

    def see(self, sighting: Sighting) -> None:
        current = self.current
        if sighting.rule.level == "warning":
            self._hold(Incident(sighting, sighting.line, Status.WARNING))
        elif current is None or sighting.line - current.last_line > NEARBY_LINES:
            self._open(sighting)
        elif sighting.rank > current.lead.rank and _related(current.lead, sighting):
            # A vague first line, such as "command buffer failed with status 5", gives way to the one that says why.
            vague, current.lead, current.status = current.lead, sighting, sighting.rule.verdict
            current.fold(vague)
            current.folded.sort(key=lambda other: other.line)
            current.last_line = sighting.line
        elif _follows(current.lead, sighting):
            current.fold(sighting)
        else:
            self._open(sighting)

    def conclude(self, sighting: Sighting) -> None:
        """Adds a reader's verdict, which stands apart from the lines around it."""
        self._hold(Incident(sighting, sighting.line, sighting.rule.verdict))

    def died(self, sighting: Sighting) -> None:
        """Adds the end of a test or process: the aftermath of its last failure, however long ago that was printed."""
        if self.current:
            self.current.fold(sighting)
        else:
            self._open(sighting)

    def begin_test(self, name: str) -> None:
        self.end_test(passed=False)
        self._test = name

    def end_test(self, passed: bool) -> Incident | None:
        """Returns the test's first failure. What a test prints and survives is a warning."""
        self._close()
        if not self._in_test:
            self._test = None
            return None
        incidents, self._in_test = self._in_test, []
        for incident in incidents:
            incident.tests = [self._test or ""]
            if passed:
                incident.status, incident.passed_in = Status.WARNING, self._test
            self._keep(incident)
        self._test = None
        return min((one for one in incidents if one.status.failed), key=_position, default=None)

    def finish(self) -> list[Incident]:
        """Failures in the order that they happened, then warnings."""
        self.end_test(passed=False)
        return sorted(self._incidents.values(), key=lambda incident: (not incident.status.failed, _position(incident)))

    def _open(self, sighting: Sighting) -> None:
        self._close()
        self.current = Incident(sighting, sighting.line, sighting.rule.verdict)

    def _close(self) -> None:
        if self.current:
            self._hold(self.current)
            self.current = None

    def _hold(self, incident: Incident) -> None:
        """Inside a test, an incident waits for the test's verdict."""
        if self._test is None or len(self._in_test) >= MOST_INCIDENTS:
            self._keep(incident)
        elif same := next((one for one in self._in_test if one.lead.signature == incident.lead.signature), None):
            same.count += incident.count
        else:
            self._in_test.append(incident)

    def _keep(self, incident: Incident) -> None:
        failed = incident.status.failed
        key = (failed, incident.lead.signature)
        if same := self._incidents.get(key):
            same.count += incident.count
            same.passed_in = same.passed_in or incident.passed_in
            if len(same.tests) < MOST_TESTS:
                same.tests += [test for test in incident.tests if test not in same.tests]
        elif self._kept[failed] < MOST_INCIDENTS:
            self._kept[failed] += 1
            self._incidents[key] = incident
        else:
            self.left_out += 1


def _position(incident: Incident) -> int:
    return incident.lead.line


def _related(first: Sighting, second: Sighting) -> bool:
    families = (first.rule.family, second.rule.family)
    return first.rank == 0 or families[0] == families[1] or any(family in _GENERAL_FAMILIES for family in families)


def _follows(lead: Sighting, later: Sighting) -> bool:
    if later.rule.level == "fatal":
        return later.rule.cause == lead.rule.cause and later.subject in ("", lead.subject) and _related(lead, later)
    return _related(later, lead)


def diagnose(rules: list[Rule], text: str) -> list[Incident]:
    """The incidents in a short text. Whole logs go through `parser.LogParser`, which also reads their results."""
    lowered = text.lower()
    rules = [rule for rule in rules if any(phrase.keyword in lowered for phrase in rule.phrases)]
    diagnosis = Diagnosis()
    for number, line in enumerate(text.splitlines() if rules else (), 1):
        if sighting := sight(rules, number, without_prefix(line)):
            diagnosis.see(sighting)
    return diagnosis.finish()
