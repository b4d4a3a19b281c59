"""Runs the chosen cases on the chosen backends: the body of `run`, `devices`, `check`, `bench` and `llm`."""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from seatrial.core.errors import UsageError
from seatrial.core.profile import Profile
from seatrial.core.record import BACKEND_UNAVAILABLE, BUDGET, EXCLUDED, NOT_INSTALLED, Record, Status
from seatrial.core.spec import BackendSpec, registered_backends
from seatrial.core.units import plural
from seatrial.report.terminal import Terminal
from seatrial.results.known import KnownFailures, save_known_failures
from seatrial.results.tally import Exit
from seatrial.runner import survey
from seatrial.runner.protocol import RECORD_KINDS, Job, Ready, Settings
from seatrial.runner.recording import Recording
from seatrial.runner.selection import Selection
from seatrial.runner.supervisor import Supervisor

if TYPE_CHECKING:
    from seatrial.runner.generation import Generation

# The default `run` takes every nth case on a GPU API that the CPU emulates.
_SOFTWARE_THINNING = 5


@dataclass(frozen=True, kw_only=True)
class Sweep:
    command: str
    backends: tuple[str, ...] = ()
    selection: Selection = field(default_factory=Selection)
    generation: "Generation | None" = None
    settings: Settings = field(default_factory=Settings)
    shard: tuple[int, int] = (1, 1)
    budget: float | None = None
    out: Path | None = None
    resume: bool = False
    json: bool = False
    known_failures: Path | None = None
    save_known_failures: Path | None = None
    save_profile: Path | None = None

    @property
    def is_survey(self) -> bool:
        """The default `run`, which adds a little of every other trial to its cases."""
        selection = self.selection
        return self.command == "run" and selection.is_default and not (selection.ops or selection.dtypes)

    def request(self) -> dict[str, Any]:
        """All that decides which Records the run holds. Deadlines and the budget may change on resuming."""
        settings = self.settings
        emulated = settings.profile.name if settings.profile else None
        chosen = {"command": self.command, "backends": self.backends, "shard": self.shard} | asdict(self.selection)
        chosen |= self.generation.request() if self.generation else {}
        chosen |= kernel_checksums(self.backends)
        return chosen | {"seed": settings.seed, "emulate": emulated, "cold": settings.cold}


class Workload:
    """The jobs of a sweep. Making it refuses a mistyped case before any worker starts."""

    def __init__(self, sweep: Sweep) -> None:
        selection, command = sweep.selection, sweep.command
        self._sweep = sweep
        self._named = selection.named()
        self._from_model = selection.from_model()
        both = command == "run" and selection.is_default
        timed_suite = command == "bench" or (command == "run" and selection.suite in ("bench", "sdpa-table"))
        self._timed = selection.from_suite("bench") if timed_suite or both else []
        self._checked = selection.from_suite("quick") if not timed_suite and command in ("run", "check") else []
        self._generations = sweep.generation.jobs(sweep.settings.max_seconds) if sweep.generation else []

    def jobs(self, ready: Ready | None) -> Iterator[Job]:
        """A case is one job, so that it has one `check` Record however many ways it was chosen."""
        sweep, seen = self._sweep, set()
        yield from self._generations
        step = 1
        if ready and sweep.command == "run" and sweep.selection.is_default:
            step = max(ready.thinning, _SOFTWARE_THINNING if ready.kind == "software" else 1)
        # What a kernel file lacks is reported where it was asked for by name, and is left out of a suite.
        ops = ready.ops if ready and not sweep.selection.ops else None
        own = "check" if sweep.command == "check" else "bench"
        timed = {*self._timed[::step], *((*self._named, *self._from_model) if own == "bench" else ())}
        groups = (self._checked[::step], None), (self._timed[::step], None), (self._from_model, sweep.selection.model)
        for cases, model in (*groups, (self._named, None)):
            for case in cases:
                if case not in seen and (ops is None or cases is self._named or case.partition(":")[0] in ops):
                    seen.add(case)
                    if (len(seen) - 1) % sweep.shard[1] == sweep.shard[0] - 1:
                        yield Job("bench" if case in timed else "check", case, model)


def run_sweep(sweep: Sweep) -> Exit:
    until = time.monotonic() + (sweep.budget or math.inf)
    specs = [BackendSpec.parse(text) for text in dict.fromkeys(sweep.backends)]
    for spec in specs:
        spec.require_known()
    for path in filter(None, (sweep.save_known_failures, sweep.save_profile)):
        if path.exists():
            raise UsageError(f"{path} exists already, and is not overwritten.")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}.")
    workload, known = Workload(sweep), KnownFailures(sweep.known_failures)
    view = Terminal(quiet=sweep.json, sdpa_table=sweep.selection.suite == "sdpa-table")
    recording = Recording(sweep.request(), view, out=sweep.out, resume=sweep.resume, json=sweep.json)
    with recording, ExitStack() as stack:
        stack.callback(view.stop)
        view.folder = recording.run.path
        runner = _Runner(sweep, recording, view, known, stack, until)
        started = [runner.start(spec) for spec in specs] if specs else runner.discover()
        runner.run(started, workload)
        for entry in known.now_passing():
            view.remark(f"Now passes, so its known-failures entry can go: {entry.case} (backend {entry.backend})")
        if sweep.save_known_failures:
            count = save_known_failures(recording.run.records(), sweep.save_known_failures)
            view.remark(f"Listed {plural(count, 'failure')} in {sweep.save_known_failures}")
        if sweep.save_profile:
            _save_profile(recording.run.records(), sweep.save_profile)
            view.remark(f"Saved the profile {sweep.save_profile}")
    return recording.exit_status


@dataclass
class _Started:
    supervisor: Supervisor
    failure: Record | None
    named: bool = True


@dataclass
class _Runner:
    sweep: Sweep
    recording: Recording
    view: Terminal
    known: KnownFailures
    stack: ExitStack
    until: float
    stored: set[int] = field(default_factory=set)

    def start(self, spec: BackendSpec, named: bool = True) -> _Started:
        """Every backend starts before any case runs, so that a mistyped device ends the run at once."""
        self.view.working(f"starting {spec.text}")
        supervisor = Supervisor(spec, self.sweep.settings, self.recording.run.path, self.until)
        return _Started(self.stack.enter_context(supervisor), supervisor.start(), named)

    def discover(self) -> list[_Started]:
        found = []
        for name in ("native",) if self.sweep.settings.profile else registered_backends():
            first = self.start(BackendSpec.parse(name), named=False)
            ready = first.supervisor.ready
            if ready and ready.devices:
                # The bare name has started the first of its devices.
                first.supervisor.spec = BackendSpec.parse(f"{name}:{ready.devices[0]}")
            others = ready.devices[1:] if ready else []
            found += [first, *(self.start(BackendSpec.parse(f"{name}:{device}"), named=False) for device in others)]
        return found

    def run(self, started: list[_Started], workload: Workload) -> None:
        if self.recording.run.resumed:
            self._replay()
        supervisors = [each.supervisor for each in started]
        extras = survey.jobs(supervisors) if self.sweep.is_survey and self.sweep.shard[0] == 1 else {}
        plans = [(each, self._jobs(each, workload, extras.get(each.supervisor, []))) for each in started]
        self.view.expect(sum(len(RECORD_KINDS[job.trial]) for _, jobs in plans for job in jobs))
        for each, jobs in plans:
            supervisor = each.supervisor
            if supervisor.ready:
                self.recording.run.note_versions(supervisor.spec.text, supervisor.ready.versions)
            if each.failure and (each.named or each.failure.status.failed or self.sweep.command in ("run", "devices")):
                self._add(each.failure)
            for job in jobs:
                self.view.working(doing := f"{supervisor.spec.text} {job.case or 'probing'}")
                supervisor.on_activity = partial(self.view.progress, doing)
                self._run_job(supervisor, job)
            supervisor.close()
        if extras and time.monotonic() < self.until:
            self.view.working("preflighting native")
            for record in survey.preflights(supervisors, self.sweep.settings, self.recording.run.path):
                self._add(record)

    def _jobs(self, started: _Started, workload: Workload, extras: list[Job]) -> list[Job]:
        if started.failure and not started.named:
            return []
        probes = [Job("device")] if self.sweep.command in ("run", "devices") and not started.failure else []
        jobs = [*probes, *workload.jobs(started.supervisor.ready), *extras]
        backend = started.supervisor.spec.text
        return [job for job in jobs if hash((RECORD_KINDS[job.trial][-1], backend, job.case)) not in self.stored]

    def _run_job(self, supervisor: Supervisor, job: Job) -> None:
        """A `bench` that was cut off after its check is checked again, and that second verdict is the bench's."""
        for record in supervisor.run(job):
            if _identity(record) in self.stored and record.status != Status.PASS:
                record.kind = RECORD_KINDS[job.trial][-1]
                self._add(record)
                self.stored.add(_identity(record))
            else:
                self._add(record)

    def _add(self, record: Record) -> None:
        if _identity(record) not in self.stored:
            self.recording.add(self.known.mark(record))

    def _replay(self) -> None:
        """Keeps what was judged, and drops what the budget, --skip or a missing backend left undone."""
        run = self.recording.run

        def stands(record: Record) -> bool:
            never_started = record.phase == "start" or record.cause in (NOT_INSTALLED, BACKEND_UNAVAILABLE)
            return not never_started and record.cause not in (BUDGET, EXCLUDED)

        undone = {(record.backend, record.case) for record in run.records() if not stands(record)}
        run.keep(lambda r: stands(r) and not (r.cause == "check_failed" and (r.backend, r.case) in undone))
        for record in run.records():
            self.stored.add(_identity(record))
            self.recording.replay(self.known.mark(record))


def kernel_checksums(backends: Iterable[str]) -> dict[str, str]:
    """Verdicts on a kernel file say nothing of an edited one, so a run of one cannot be resumed with the other."""
    files = [Path(spec.name) for spec in map(BackendSpec.parse, backends) if spec.is_file]
    return {f"{path} at checksum": _checksum(path) for path in files}


def _checksum(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    except OSError as error:
        raise UsageError(f"cannot read the kernel file {path}: {error.strerror}.") from error


def _identity(record: Record) -> int:
    """A hash stands for the key, which keeps a resumed run of many cases small."""
    return hash((record.kind, record.backend, record.case, *([record.target] if record.kind == "preflight" else [])))


def _save_profile(records: Iterator[Record], path: Path) -> None:
    profile = next((record.details["profile"] for record in records if "profile" in record.details), None)
    if profile is None:
        raise UsageError("no backend that ran can describe its device as a profile. Try --backend native.")
    msgspec.convert(profile, Profile).save(path)
