"""Apple's crash and jetsam reports, as text and as `.ips`.

An `.ips` file is JSON, but it is read by its keys: people paste parts of one, and cut it anywhere.
"""

import re
from dataclasses import dataclass, field

from seatrial.core.text import printable
from seatrial.logs.incident import Sighting
from seatrial.logs.reading import Reader, Reading
from seatrial.logs.rules import Metrics, Rule

_MEMORY_ADVICE = (
    "An app gets about half of the phone's memory. Use a smaller model or context, map the weights, "
    "or add the com.apple.developer.kernel.increased-memory-limit entitlement."
)
_JETSAM = Rule(cause="out_of_memory", family="process", summary="jetsam killed a process", advice=_MEMORY_ADVICE)
_JETSAM_OF_OTHERS = Rule(
    level="warning",
    cause="out_of_memory",
    summary="memory ran short, but the report shows no app in front being killed",
    advice="The system makes room this way all the time. Look for a later report if the app died.",
)
_CRASHED = Rule(
    level="symptom",
    status="crash",
    summary="the app crashed",
    advice="Read the crashed thread's frames. After SIGABRT, the reason is the last line of the app's own output.",
)
# By what the exception and termination fields hold. Apple: "Understanding the exception types in a crash report".
_ENDINGS = (
    (
        ("jetsam", "per-process-limit", "exc_resource*memory"),
        Rule(
            cause="out_of_memory", family="process", summary="the app went over its memory limit", advice=_MEMORY_ADVICE
        ),
    ),
    (
        ("8badf00d", "2343432205", "watchdog"),
        Rule(
            cause="deadline",
            status="hang",
            summary="the watchdog ended the app, whose main thread was blocked",
            advice="Load and run the model off the main thread.",
        ),
    ),
    (
        ("c00010ff", "3221229823"),
        Rule(
            cause="thermal",
            status="crash",
            summary="the system ended the app for heat",
            advice="Let the phone cool between runs.",
        ),
    ),
    (
        ("dead10cc", "3735883980", "exc_resource*cpu_fatal"),
        Rule(
            cause="background_execution",
            status="crash",
            summary="the system ended the app for what it did in the background",
            advice="Keep it in front and the screen unlocked while it runs.",
        ),
    ),
    (
        ("non-fatal",),
        Rule(level="warning", summary="the system noted heavy use of a resource", advice="The app was not ended."),
    ),
    (
        ("exc_bad_access",),
        Rule(
            level="symptom",
            cause="illegal_address",
            family="process",
            summary="the app made a bad memory access on the host",
            advice="Read the crashed thread's frames. An address near 0 is often an allocation that failed unchecked.",
        ),
    ),
)

_SYSTEM = r"((?:iPhone OS|iOS|iPadOS|macOS|Mac OS X|visionOS) [\d.]{1,12})"
_HARDWARE = re.compile(r'(?:Hardware Model: +|"(?:modelCode|product)" ?: ?")([A-Za-z]{1,20}\d{1,3},\d{1,3})')
_OS = re.compile(rf'(?:OS Version: +|"(?:os_version|train|build)" ?: ?"){_SYSTEM}')
_PROCESS = re.compile(r'(?<!Parent )Process: {1,40}+(.{1,100}?) \[\d|"procName" ?: ?"([^"]{1,100})"')
_TEXT_FIELD = re.compile(
    r"(?:Exception (?:Type|Subtype|Codes|Note|Message)|Termination (?:Reason|Description)): +(.{1,300})"
)
_JSON_FIELD = re.compile(r'"(?:exception|termination)" ?: ?\{([^{}]{0,2000})')
_JSON_PART = re.compile(r'"(?:type|signal|subtype|namespace|code|indicator)" ?: ?"?([^",]{1,200})')
_EXCEPTION = re.compile(r"EXC_[A-Z_]{1,30}")
_SIGNAL = re.compile(r"SIG[A-Z]{3,6}")
_CRASHED_THREAD = re.compile(r"Thread \d+ Crashed")
_FRAME = re.compile(r"\s0x[0-9a-f]{1,16} (.{1,200})")
_SYMBOL = re.compile(r'"symbol" ?: ?"([^"]{1,200})"')
_REPORT_LINES = 400
_FRAMES = 12


def _read_device(reading: Reading, line: int, text: str, system: str | None) -> str | None:
    """Names the phone. Returns its system, which can come before it or after."""
    if found := _OS.search(text):
        system = found[1].replace("iPhone OS", "iOS")
    if found := _HARDWARE.search(text):
        reading.use_device(found[1], line)
    if system and reading.device and not reading.device.api:
        reading.device.facts["system"] = system
    return system


@dataclass
class _Crash:
    line: int = 0
    evidence: str = ""
    process: str = ""
    fields: str = ""
    frames: list[str] = field(default_factory=list)
    in_thread: bool = False
    in_object: bool = False


class CrashReport(Reader):
    keywords = (
        *("incident identifier:", "hardware model:", "os version:", "exception type:", "termination reason:"),
        *('"bug_type"', '"procname"', '"modelcode"', '"exception"', '"termination"', " crashed:", '"triggered"'),
    )

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._crash = _Crash()
        self._system: str | None = None

    def read(self, line: int, text: str) -> None:
        if "Incident Identifier:" in text or '"bug_type"' in text:
            # An .ips file gives its type twice: in its first line, which is a whole object, and in its body.
            if "Incident" in text or text.endswith("}"):
                self.finish()
            self.follow = _REPORT_LINES
        crash = self._crash
        self._system = _read_device(self.reading, line, text[:4000], self._system)
        if not crash.process and (found := _PROCESS.search(text)):
            crash.process = found[1] or found[2]
        if found := _TEXT_FIELD.search(text, 0, 600):
            if found[0].startswith("Exception Type") and _EXCEPTION.search(crash.fields):
                self.finish()
            self._add(line, text, found[1])
        elif '"' in text or crash.in_object:
            self._read_json(line, text)
        elif _CRASHED_THREAD.search(text, 0, 200):
            crash.in_thread = not crash.frames
        elif crash.in_thread:
            frame = _FRAME.search(text, 0, 600)
            crash.frames += [frame[1]] if frame else []
            crash.in_thread = bool(frame) and len(crash.frames) < _FRAMES
        if self._crash.fields and not self.follow:
            self.finish()

    def _read_json(self, line: int, text: str) -> None:
        crash = self._crash
        if crash.in_object:
            crash.fields = " ".join((crash.fields, *_JSON_PART.findall(text[:2000])))[:4000]
            crash.in_object = "}" not in text
        for found in _JSON_FIELD.finditer(text):
            crash.in_object = found.end() == len(text)
            self._add(line, found[0], " ".join(_JSON_PART.findall(found[1])) or " ")
        if not crash.frames and (at := text.find('"triggered"')) >= 0:
            thread = text[at : at + 20_000].partition('"frames"')[2].partition("]}")[0]
            crash.frames = _SYMBOL.findall(thread)[:_FRAMES]

    def _add(self, line: int, text: str, value: str) -> None:
        crash = self._crash
        if not crash.fields:
            crash.line, crash.evidence = line, text
        crash.fields = f"{crash.fields} {value}"[:4000]
        self.follow = _REPORT_LINES

    def finish(self) -> None:
        crash, self._crash = self._crash, _Crash()
        fields = crash.fields.lower()
        exception, signal = _EXCEPTION.search(crash.fields), _SIGNAL.search(crash.fields)
        known = (
            rule for marks, rule in _ENDINGS if any(all(part in fields for part in mark.split("*")) for mark in marks)
        )
        rule = next(known, _CRASHED)
        # Other programs log JSON with an "exception" too.
        if not exception and not (
            "Termination Reason" in crash.evidence and (rule is not _CRASHED or "signal" in fields)
        ):
            return
        how = " ".join(found[0] for found in (exception, signal) if found)
        details = {"stack": printable("\n".join(crash.frames))} if crash.frames else {}
        subject = ", ".join(part for part in (crash.process, how) if part)
        sighting = Sighting(rule, crash.line, crash.evidence, subject=subject, details=details)
        diagnosis = self.reading.diagnosis
        (diagnosis.died if rule is _CRASHED else diagnosis.see)(sighting)


_JETSAM_TOKEN = re.compile(
    r'"(name|reason|rpages|pageSize|largestProcess)" ?: ?"?([^",}]{1,100})|"(frontmost|daemon)"|([{}])'
)
_JETSAM_ROW = re.compile(r"(\S.{0,60}?) +<[0-9a-f-]{32,36}> +(\d{1,12}) [^\[]{0,80}\[([a-z-]{4,40})\](.{0,80})")
_PAGE_SIZE = re.compile(r"Page Size: +(\d{1,6})")
_ROUTINE_REASONS = ("idle-exit", "long-idle-exit", "vnode-limit")
_JETSAM_LINES = 200
_MOST_KILLS = 100


@dataclass
class _Process:
    line: int = 0
    name: str = "a process"
    reason: str = ""
    pages: int = 0
    states: str = ""


class JetsamReport(Reader):
    """A report lists every process. The one that was killed has a `reason`."""

    keywords = (
        '"largestprocess"',
        '"pagesize"',
        '"rpages"',
        '"product"',
        "largest process:",
        "page size:",
        "-limit]",
        "[vm-",
    )

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._page_bytes = 0
        self._largest: tuple[int, str] | None = None
        self._nesting: list[_Process] = [_Process()]
        self._killed: list[_Process] = []

    def read(self, line: int, text: str) -> None:
        if '"product"' in text or '"build"' in text:
            _read_device(self.reading, line, text[:4000], None)
        if found := _PAGE_SIZE.search(text, 0, 200):
            self._page_bytes = int(found[1])
        elif text.startswith("Largest process:"):
            self._name_largest(line, text.partition(":")[2].strip()[:100])
        elif "> " in text and (found := _JETSAM_ROW.match(text)):
            self._note(_Process(line, found[1], found[3], int(found[2]), found[4]))
        elif self.follow or any(key in text for key in ('"rpages"', '"largestProcess"', '"pageSize"')):
            for token in _JETSAM_TOKEN.finditer(text):
                self._take(line, token)

    def _take(self, line: int, token: re.Match[str]) -> None:
        key, value, process = token[1], (token[2] or "").strip(), self._nesting[-1]
        if token[4] == "{" and len(self._nesting) < 32:
            self._nesting.append(_Process())
        elif token[4] == "}":
            self._note(self._nesting.pop())
            self._nesting = self._nesting or [_Process()]
        elif token[3]:
            process.states = token[3]
        elif key == "name":
            process.name = value
        elif key == "reason":
            process.line, process.reason = line, value
        elif key == "largestProcess":
            self._name_largest(line, value)
        elif key and value.isdecimal() and len(value) < 12:
            if key == "rpages":
                process.pages, self.follow = int(value), _JETSAM_LINES
            elif int(value) in (4096, 16384):
                self._page_bytes = int(value)

    def _name_largest(self, line: int, name: str) -> None:
        self.finish()
        self._largest, self.follow = (line, name), _JETSAM_LINES

    def _note(self, process: _Process) -> None:
        if process.reason and process.pages and len(self._killed) < _MOST_KILLS:
            self._killed.append(process)

    def finish(self) -> None:
        for process in self._nesting:
            self._note(process)
        largest_line, largest = self._largest or (0, "")
        kills = [process for process in self._killed if process.reason not in _ROUTINE_REASONS]
        told = False
        # Daemons and suspended apps are killed to make room all the time.
        for process in kills:
            over_own_limit = process.reason == "per-process-limit" and "daemon" not in process.states
            if not (over_own_limit or "frontmost" in process.states or process.name == largest):
                continue
            metrics: Metrics = {"resident_pages": process.pages}
            if self._page_bytes:
                metrics["resident_bytes"] = process.pages * self._page_bytes
            evidence = f'"name": "{process.name}", "reason": "{process.reason}", "rpages": {process.pages}'
            subject = f"{process.name}, for {process.reason}"
            self.reading.diagnosis.see(Sighting(_JETSAM, process.line, evidence, metrics=metrics, subject=subject))
            told = True
        if largest and not told:
            self.reading.conclude(_JETSAM_OF_OTHERS, largest_line, f"Largest process: {largest}")
        self._largest, self._nesting, self._killed = None, [_Process()], []
