"""`seatrial run PLAN.toml`: chooses the jobs, and lists or runs them."""

import json as jsonlib
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from seatrial.core.errors import UsageError
from seatrial.core.text import printable
from seatrial.core.units import plural
from seatrial.report.changes import FailuresView
from seatrial.results.tally import Exit
from seatrial.runner.fleet.cluster import Scheduler, connect
from seatrial.runner.plans.child import machine_facts
from seatrial.runner.plans.dispatch import Dispatcher
from seatrial.runner.plans.ledger import Line
from seatrial.runner.plans.machines import Pool, ThisMachine
from seatrial.runner.plans.matrix import Job, load_jobs, select
from seatrial.runner.plans.shard import Shard
from seatrial.runner.recording import Recording


@dataclass(frozen=True)
class Selection:
    plan: Path
    only: Sequence[str] = ()
    shard: Shard | None = None

    def jobs(self, overrides: dict[str, object]) -> list[Job]:
        jobs = select(load_jobs(self.plan, overrides), self.only)
        if not jobs:
            raise UsageError(f"every job of {self.plan} is excluded or on demand. Pick one with --only.")
        return list(self.shard.of(jobs)) if self.shard else jobs


def list_jobs(jobs: Sequence[Job], json: bool, local: bool) -> None:
    here = machine_facts()
    for job in jobs:
        command = ["seatrial", *job.order.arguments()]
        objection = job.objection(here) if local else None
        if json:
            print(jsonlib.dumps({"job": job.id, **job.facts, "command": command, "not_here": objection}))
            continue
        lines = [job.id, f"    {shlex.join(command)}"]
        lines += [f"    with {job.order.python}"] if job.order.python else []
        lines += [f"    not on this machine: {objection}"] if objection else []
        print(printable("\n".join(lines)))
    print(f"{plural(len(jobs), 'job')}. Nothing was run.", file=sys.stderr if json else sys.stdout)


def run_jobs(
    jobs: Sequence[Job],
    selection: Selection,
    scheduler: Scheduler | None,
    *,
    out: Path | None,
    resume: bool,
    json: bool,
    budget_s: float | None,
) -> Exit:
    view, ended = FailuresView(json), count(1)

    def show(line: Line) -> None:
        counts = ", ".join(f"{number:,} {status}" for status, number in line.statuses.items())
        place = f" on {line.machine}" if scheduler and line.machine else ""
        view.say(f"[{next(ended)}/{dispatcher.to_do}] {line.job}{place}: {line.why or counts or 'done'}")

    request = {"command": "run", "plan": selection.plan.name, "shard": selection.shard and str(selection.shard)}
    commands = {job.id: shlex.join(job.order.arguments()) for job in jobs}
    with ExitStack() as stack:
        pool: Pool = stack.enter_context(connect(scheduler, view.say)) if scheduler else ThisMachine()
        with Recording(request | {"jobs": commands}, view, out=out, resume=resume, json=json) as recording:
            dispatcher = Dispatcher(jobs, pool, recording, show)
            view.say(f"{plural(dispatcher.to_do, 'job')} to run, on {plural(len(pool.machines()), 'machine')}.")
            dispatcher.run(budget_s)
    return recording.exit_status
