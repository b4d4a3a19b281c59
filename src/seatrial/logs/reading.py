"""What the readers of one log share: its diagnosis, its devices, the running test, and where Records go."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from seatrial.core.record import Kind, Record, Status
from seatrial.core.text import printable
from seatrial.logs import verdicts
from seatrial.logs.diagnosis import Diagnosis
from seatrial.logs.incident import Incident, Sighting
from seatrial.logs.rules import Rule
from seatrial.logs.scanner import Scanner

MOST_DEVICES = 64


@dataclass
class Device:
    """A device as a log describes it. `limits` and `features` have a profile's keys."""

    name: str
    line: int
    api: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    features: dict[str, bool] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)


class Reading:
    def __init__(self, source: str, scanner: Scanner, emit: Callable[[Record], None]) -> None:
        self.source = printable(source)
        self.scanner = scanner
        self.diagnosis = Diagnosis()
        self.devices: dict[str, Device] = {}
        self.device: Device | None = None
        """The one that results are put down to."""
        self.test: str | None = None
        self.model: str | None = None
        """What the running test's name says that it loads."""
        self.last_result: str | None = None
        self.results = 0
        self.judged = False
        """Whether any result has a verdict."""
        self.steps = 0
        """Goes up when a test starts or ends, and at each result outside a test."""
        self._emit = emit

    def use_device(self, name: str, line: int, api: str = "") -> Device:
        name = printable(name.strip()[:200])
        self.device = self.devices.get(name) or Device(name, line)
        self.device.api = self.device.api or api
        if len(self.devices) < MOST_DEVICES:
            self.devices[name] = self.device
        return self.device

    def record(self, kind: Kind, status: Status, line: int, message: str, **fields: Any) -> None:
        fields["details"] = {"source": self.source, "line": line, **fields.get("details", {})}
        fields.setdefault("device", self.device and self.device.name)
        for name in ("backend", "device", "case", "model"):
            text = fields.get(name)
            fields[name] = (text if text.isprintable() else printable(text)) if text else None
        if kind not in ("finding", "device"):
            self.results += 1
            self.judged = self.judged or status.judged
            self.steps += self.test is None
            self.last_result = fields["case"]
        message = message if message.isprintable() else printable(message)
        self._emit(Record(kind=kind, status=status, message=message, **fields))

    def begin_test(self, name: str, model: str | None = None) -> None:
        self.test, self.model = printable(name), model
        self.steps += 1
        self.diagnosis.begin_test(self.test)

    def end_test(self, passed: bool) -> Incident | None:
        """Returns what the test failed of, if it did."""
        self.test = self.model = None
        return self.diagnosis.end_test(passed)

    def cut_short(self, what: str, since_line: int, from_start: bool) -> None:
        """The log ends inside `what`. That is a failure if its start is there; people also paste excerpts."""
        failure = self.diagnosis.current
        if failure and failure.last_line >= since_line:
            return
        last = next((text for text in reversed(self.scanner.recent()) if text.strip()), "")
        if from_start:
            self.diagnosis.open(Sighting(verdicts.STOPPED_SHORT, self.scanner.lines, last.strip(), subject=what))
        else:
            self.diagnosis.conclude(Sighting(verdicts.ENDS_INSIDE, self.scanner.lines, last.strip()))

    def conclude(self, rule: Rule, line: int, text: str, **fields: Any) -> None:
        self.diagnosis.conclude(Sighting(rule, line, text, **fields))


class Reader:
    """Reads one tool's output. It is given the lines that hold one of its keywords, without their prefixes."""

    keywords: ClassVar[tuple[str, ...]] = ()
    """In lower case."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.follow = 0
        """How many of the next lines it wants to see, with a keyword or without."""
        self.running = False
        """Whether its tool has started and not yet closed."""

    def read(self, line: int, text: str) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """The log has ended."""


def sentence(phrase: str) -> str:
    """A capital and a full stop. A name such as `ggml` or `iOS` keeps its case."""
    word = phrase.split(" ", 1)[0]
    keeps_case = word in ("ggml", "wgpu", "ptxas", "llama-bench") or not word.isalpha() or not word.islower()
    return (phrase if keeps_case else phrase[:1].upper() + phrase[1:]) + "."
