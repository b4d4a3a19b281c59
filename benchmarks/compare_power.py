"""How often interleaved `compare` cries wolf on identical code, and how often it finds a planted slowdown.

python benchmarks/compare_power.py [--same 20] [--slower 10] [--load N]    NumPy kernels, 10% slower
python benchmarks/compare_power.py --cuda --same 1 --slower 1              PyTorch kernels on a GPU, 3% slower

In one case of a slower candidate, each call spins for that share of its own time, so the true slowdown is known.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

NUMPY_KERNELS = """
import time
import numpy as np
import seatrial

def slowed(function):
    def kernel(x, *rest):
        start = time.perf_counter()
        result = function(x, *rest)
        if (function.__name__, len(x)) == {slow!r}:
            end = start + (time.perf_counter() - start) * 1.10
            while time.perf_counter() < end:
                pass
        return result
    return kernel

@seatrial.kernel("softmax", framework="numpy", dtypes=["f32"])
@slowed
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)

@seatrial.kernel("rms_norm", framework="numpy", dtypes=["f32"])
@slowed
def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * weight

@seatrial.kernel("silu", framework="numpy", dtypes=["f32"])
@slowed
def silu(x):
    return x / (1 + np.exp(-x))

@seatrial.kernel("linear", framework="numpy", dtypes=["f32"])
@slowed
def linear(x, w):
    return x @ w.T
"""
NUMPY_CASES = [
    (op, rows, f"linear:m={rows},n=256,k=256,dtype=f32" if op == "linear" else f"{op}:rows={rows},cols=1024,dtype=f32")
    for rows in (16, 32, 64, 96, 128)
    for op in ("softmax", "rms_norm", "silu", "linear")
]

CUDA_KERNELS = """
import torch
import seatrial

cycles = {{}}

def time_us(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    torch.cuda._sleep(10_000_000)
    start.record()
    for _ in range(20):
        work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 50

@seatrial.kernel("linear", framework="torch", device="cuda", dtypes=["bf16"])
def linear(x, w):
    if x.shape not in cycles:
        # Both sides calibrate, so that the spin is all that differs.
        cycles_per_us = 200_000 / time_us(lambda: torch.cuda._sleep(200_000))
        cycles[x.shape] = int(0.03 * time_us(lambda: x @ w.T) * cycles_per_us)
    y = x @ w.T
    if ("linear", len(x)) == {slow!r}:
        torch.cuda._sleep(cycles[x.shape])
    return y
"""
CUDA_CASES = [("linear", m, f"linear:m={m},n=8192,k=4096,dtype=bf16") for m in (1024, 64)]


def compare(template: str, cases: list[str], slow: tuple[str, int] | None) -> dict[str, dict]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "old.py").write_text(template.format(slow=None))
        Path(folder, "new.py").write_text(template.format(slow=slow))
        command = [sys.executable, "-m", "seatrial", "compare", "--backend=old.py", "--backend=new.py", "--json"]
        done = subprocess.run([*command, *(f"--case={case}" for case in cases)], cwd=folder, capture_output=True)
    records = {record["case"]: record for record in map(json.loads, done.stdout.splitlines()) if record["case"]}
    if len(records) != len(cases) or not all("change_percent" in record["metrics"] for record in records.values()):
        sys.exit(done.stderr.decode())
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--same", type=int, default=20, help="comparisons of identical code")
    parser.add_argument("--slower", type=int, default=10, help="comparisons in which one case is slower")
    parser.add_argument("--first", type=int, default=0, help="the number of the first comparison, which picks its case")
    parser.add_argument("--load", type=int, default=0, help="busy processes to run alongside")
    parser.add_argument("--cuda", action="store_true")
    arguments = parser.parse_args()
    template, cases = (CUDA_KERNELS, CUDA_CASES) if arguments.cuda else (NUMPY_KERNELS, NUMPY_CASES)
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(arguments.load)]
    found = alarms = 0
    try:
        for number, planted in enumerate([True] * arguments.slower + [False] * arguments.same, arguments.first):
            op, rows, case = cases[7 * number % len(cases)]
            start = time.perf_counter()
            records = compare(template, [case for _, _, case in cases], (op, rows) if planted else None)
            note = ""
            if planted:
                slow = records.pop(next(id for id in records if id.startswith(case.partition(",")[0] + ",")))
                found += slow["status"] == "regression"
                note = f"{slow['case']} after {slow['metrics']['process_pairs']} pairs: {slow['message']} The rest: "
            else:
                alarms += any(record["status"] == "regression" for record in records.values())
            counts = dict(Counter(record["status"] for record in records.values()))
            widest = max(abs(record["metrics"]["change_percent"]) for record in records.values())
            seconds = time.perf_counter() - start
            print(
                f"{'slower' if planted else 'same'}, {seconds:.0f} s: {note}{counts}, off by up to {widest:.1f}%",
                flush=True,
            )
    finally:
        for hog in hogs:
            hog.kill()
    print(f"false regressions: {alarms} in {arguments.same}; slowdowns found: {found} in {arguments.slower}")


if __name__ == "__main__":
    main()
