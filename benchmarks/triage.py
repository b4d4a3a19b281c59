"""Measures `seatrial triage` on large logs: megabytes a second and peak memory, from start to exit.

    python benchmarks/triage.py [--megabytes 1000] [SHAPE ...]

Each log ends in one fatal line, which must be found at its true line number. The exit status is 1 if a shape is under
30 MB/s or over 200 MB. `results` is timed on a twentieth of the size and held to the memory target alone, since each
of its lines is a Record to be stored.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

SLOWEST_MB_S = 30
LARGEST_MB = 200
BLOCK_LINES = 20_000
FATAL = "ggml_metal_init: error: Compute function exceeds available temporary registers\n"

_CHATTER = (
    "llama_model_loader: - kv {n}: llama.attention.head_count u32 = {m}",
    "load_tensors: layer {n} assigned to device Metal, is_swa = 0",
    "I 00:00:{n}.{m} executorch:runner.cpp:{n}] RSS after loading model: {m}.25 MiB (0 if unsupported)",
    "CompileC /Users/ci/build/Objects-normal/arm64/op_{m}.o /Users/ci/kernels/op_{m}.cpp normal arm64 c++",
    "slot update_slots: id {n} | task {m} | prompt processing progress, n_past = {m}, n_tokens = 512",
    "warning: unused variable 'error_{n}' [-Wunused-variable]; the test failed to find {m} of them in memory",
)


def chatter(line: Callable[[str], str] = "{}\n".format) -> str:
    """Ordinary output. One line in 200 is a warning that the table knows."""
    rng = random.Random(0)
    known = "Invalid layer: Tensor dimensions N1D1C128256H1W{n} are not within supported range, N[1-65536]"
    templates = (rng.choice(_CHATTER) if index % 200 else known for index in range(BLOCK_LINES))
    return "".join(line(text.format(n=rng.randrange(60), m=rng.randrange(10**6))) for text in templates)


def flood() -> str:
    line = (
        "2025-01-01 10:00:00.{:06}+0200 App[654:65279] Execution of the command buffer was aborted due to an error "
        "during execution. Ignored (for causing prior/excessive GPU errors) "
        "(00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)\n"
    )
    return "".join(line.format(index) for index in range(BLOCK_LINES))


def results() -> str:
    line = "  MUL_MAT(type_a=f16,type_b=f32,m=16,n={},k=256,bs=[1,1],nr=[1,1],per=[0,1,2,3]): \x1b[1;32mOK\x1b[0m\n"
    return "".join(line.format(index) for index in range(BLOCK_LINES))


SHAPES: dict[str, Callable[[], str]] = {
    "plain": chatter,
    "ci": lambda: chatter("2025-01-01T10:00:00.1234567Z \x1b[36m{}\x1b[0m\r\n".format),
    "utf-16": chatter,
    "gzip": chatter,
    "one-line": lambda: chatter("{} ".format),
    "flood": flood,
    "results": results,
}


def write_log(path: Path, shape: str, megabytes: float) -> tuple[int, int]:
    """Returns the log's size, unpacked, and the fatal line's number."""
    encoding = "utf-16-le" if shape == "utf-16" else "utf-8"
    text = SHAPES[shape]()
    block, last = text.encode(encoding), FATAL.encode(encoding)
    repeats = -int(-megabytes * 1e6 // len(block))
    pack = gzip.compress if shape == "gzip" else bytes
    with path.open("wb") as file:
        file.writelines([pack(block)] * repeats + [pack(last)])
    return len(block) * repeats + len(last), text.count("\n") * repeats + 1


def measure(shape: str, megabytes: float, folder: Path) -> tuple[float, float, float, float]:
    log, run = folder / "big.log", folder / "run"
    size, fatal_line = write_log(log, shape, megabytes)
    command = [sys.executable, "-m", "seatrial", "triage", str(log), "--out", str(run)]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    with (run / "results.jsonl").open() as file:
        found = [json.loads(line)["details"]["line"] for line in file if '"cause":"registers"' in line]
    if os.waitstatus_to_exitcode(status) != 1 or found != [fatal_line]:
        sys.exit(f"{shape}: the fatal line {fatal_line} was reported at {found}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return size / 1e6, size / 1e6 / seconds, size / 1e6 / (usage.ru_utime + usage.ru_stime), peak_mb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--megabytes", type=float, default=1000)
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"unknown shape {', '.join(unknown)}")
    missed = False
    print("| Shape | MB | MB/s | MB a second of CPU | Peak MB |\n|---|---:|---:|---:|---:|")
    for shape in options.shapes or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            megabytes = options.megabytes / (20 if shape == "results" else 1)
            size, speed, cpu_speed, peak = measure(shape, megabytes, Path(folder))
        print(f"| {shape} | {size:.0f} | {speed:.1f} | {cpu_speed:.1f} | {peak:.0f} |", flush=True)
        missed |= peak > LARGEST_MB or (speed < SLOWEST_MB_S and shape != "results")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
