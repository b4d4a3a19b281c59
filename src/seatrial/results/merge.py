"""Finds runs, and joins several, such as the shards of a CI matrix, into one."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from seatrial.core.errors import UsageError
from seatrial.core.record import Record
from seatrial.results.folder import Run, RunWriter

FILE_KEYS = ("log", "repro", "trace_file", "gputrace")
"""The keys of `details` that hold a path in the run folder."""


def run_folders(path: Path) -> list[Path]:
    """The run at `path`, or else all the runs under it."""
    if not path.is_dir():
        return [path]
    found = []
    for folder, children, files in os.walk(path):
        if "run.json" in files:
            found.append(Path(folder))
            children.clear()
    if not found:
        raise UsageError(f"{path} is not a run: there is no run.json in it or under it.")
    return sorted(found)


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Each run once, however often it is named."""
    runs = (Run(folder) for path in paths for folder in run_folders(path))
    return distinct(list({run.path.resolve(): run for run in runs}.values()))


def distinct(runs: Sequence[Run]) -> list[Run]:
    """A merged run beside its parts would count each result twice. It gives way if all are there, and else they do."""
    names = [msgspec.json.encode(run.info) for run in runs]
    present, dropped = set(names), set()
    for run, name in zip(runs, names, strict=True):
        if run.info.request.get("command") != "merge":
            continue
        # Parts that cannot be read are not known to be duplicates.
        with suppress(UsageError):
            # A part may be a merged run itself.
            parts = [Run(path).info for path in run.path.glob("parts/**/run.json") if path.parts[-3] == "parts"]
            originals = {msgspec.json.encode(info) for info in parts if info.request.get("command") != "merge"}
            if originals and originals <= present:
                dropped.add(name)
            elif run.info.finished:
                dropped.update(map(msgspec.json.encode, parts))
    return [run for run, name in zip(runs, names, strict=True) if name not in dropped]


def shards_in(run: Run) -> Iterator[tuple[int, int]]:
    """The index and the count of the shard that a run is, or of those that it was merged from."""
    merged_from = run.info.request.get("shards")
    for shard in merged_from if isinstance(merged_from, list) else [run.info.request.get("shard")]:
        match shard:
            case [int(index), int(count)] if count < 10_000:
                yield index, count


def file_in(run: Run, name: object) -> Path | None:
    """The file that a Record names, if it is there. Records are foreign input, so nothing outside the run counts."""
    try:
        path = (run.path / name).resolve() if isinstance(name, str) else None
        return path if path and path.is_relative_to(run.path.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def unfinished(runs: Sequence[Run]) -> list[str]:
    """A sentence for each run that was cut off, also among those that these were merged from."""
    found = [f"The run {run.path.resolve().name} is unfinished." for run in runs if run.info.finished is None]
    for run in runs:
        if isinstance(inherited := run.info.request.get("gaps"), list):
            found += map(str, inherited)
    return found


def gaps(runs: Sequence[Run], whole: bool = False) -> list[str]:
    """What is known to be absent from these runs, in sentences. One shard alone is not taken for the `whole`."""
    found = unfinished(runs)
    shards: dict[int, set[int]] = defaultdict(set)
    for run in runs:
        for index, count in shards_in(run):
            shards[count].add(index)
    if whole or len(runs) > 1 or any("shards" in run.info.request for run in runs):
        for count, present in shards.items():
            found += [f"Shard {index}/{count} is missing." for index in range(1, count + 1) if index not in present]
    return found


def merged(runs: Sequence[Run], into: RunWriter) -> Iterator[Record]:
    """Copies each run's logs and repros to `parts/N/`, and gives its Records with their paths mended."""
    devices = set()
    for number, run in enumerate(runs, 1):
        part = f"parts/{number}"
        try:
            shutil.copytree(run.path, into.path / part, symlinks=True, ignore=_not_copied)
        except OSError as error:
            raise UsageError(f"cannot copy {run.path} to {into.path}: {error}.") from error
        for record in run.records():
            if record.kind == "device":
                # Every shard describes its device.
                if (seen := (record.backend, record.device, record.target, record.status)) in devices:
                    continue
                devices.add(seen)
            yield moved(record, part)


def moved(record: Record, folder: str) -> Record:
    """The Record, for a run that holds its old run's files in `folder`."""
    for key in FILE_KEYS:
        if isinstance(record.details.get(key), str):
            record.details[key] = f"{folder}/{record.details[key]}"
    return record


_not_copied = shutil.ignore_patterns("results.jsonl", "report.html", ".lock")
