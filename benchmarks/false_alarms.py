"""Runs a suite on sound backends over several seeds, and lists every failure, so that each can be looked into.

    python benchmarks/false_alarms.py torch:cpu
    python benchmarks/false_alarms.py --jobs 16 torch:cuda,sdpa=flash torch:cuda,sdpa=cudnn -- --op sdpa

What follows `--` goes to `seatrial check`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from seatrial.core.record import Status


def checked(backend: str, seed: int, flags: list[str]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "seatrial", "check", "--backend", backend, "--seed", str(seed), "--json"]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run([*command, "--out", folder, *flags], capture_output=True, text=True, env=one_thread)
    if done.returncode not in (0, 1, 3):
        sys.exit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = pool.map(lambda job: checked(*job, flags), product(options.backends, range(options.seeds)))
        records = [record for run in runs for record in run]
    failures = defaultdict(list)
    for record in records:
        if Status(record["status"]).failed or record["status"] == "unknown":
            failures[record["backend"], record["status"], record["case"]].append(record["message"])
    for (backend, status, case), messages in failures.items():
        print(f"{status} on {len(messages)} seeds: {backend} {case}: {messages[0]}")
    for backend in options.backends:
        print(backend, dict(Counter(record["status"] for record in records if record["backend"] == backend)))


if __name__ == "__main__":
    main()
