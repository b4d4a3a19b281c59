"""Times Llama 3.2 1B's linear layers on `native`, `ggml` and `torch`, on one GPU, and prints a Markdown table.

    python benchmarks/runtimes_linear.py [--ggml ggml:Vulkan0,lib=PATH] [--torch torch:cuda] [--out DIR]

Caches are cold, as in a model whose other layers have passed through them since.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from seatrial.core.units import figure
from seatrial.ops import parse_case

LAYERS = {"Q, K, V": (3072, 2048), "gate, up": (16384, 2048), "down": (2048, 8192), "logits": (128256, 2048)}
# A prompt needs the logits of its last token alone.
ROWS = [(name, m) for m in (1, 512) for name in LAYERS if m == 1 or name != "logits"]
WEIGHTS = {"f16": "linear:", "q4_0": "quantized_linear:format=q4_0,"}


def case_id(layer: str, m: int, weights: str) -> str:
    n, k = LAYERS[layer]
    return parse_case(f"{WEIGHTS[weights]}m={m},n={n},k={k},dtype=f16").id


def bench(backend: str, out: Path) -> dict[str, dict]:
    cases = [f"--case={case_id(*row, weights)}" for weights in WEIGHTS for row in ROWS]
    command = [sys.executable, "-m", "seatrial", "bench", f"--backend={backend}", "--cold", "--max-time=0.2", *cases]
    done = subprocess.run([*command, f"--out={out}", "--json"], capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    records: dict[str, dict] = {}
    for record in map(json.loads, done.stdout.splitlines()):
        # A case that was not timed keeps the verdict of its check.
        if "device_us" in record["metrics"] or record["kind"] == "check" or record["status"] != "skipped":
            records[record["case"]] = record
    return records


def cell(record: dict | None) -> str:
    if record is None or "device_us" not in record["metrics"]:
        return record["status"] if record else "not run"
    return figure(record["metrics"]["device_us"]) + ("*" if record["status"] == "warning" else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ggml", "native", "torch"):
        parser.add_argument(f"--{name}", default=name, metavar="BACKEND")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        runs = {name: bench(getattr(arguments, name), folder / name) for name in ("ggml", "native", "torch")}

    columns = [(name, "f16") for name in sorted(runs)] + [("ggml", "q4_0"), ("native", "q4_0")]
    print("| Layer | m x n x k |", " | ".join(f"`{name}` {weights}" for name, weights in columns), "|")
    print("|---|---|" + "--:|" * len(columns))
    for layer, m in ROWS:
        cells = (cell(runs[name].get(case_id(layer, m, weights))) for name, weights in columns)
        print(f"| {layer} | {' x '.join(map(str, (m, *LAYERS[layer])))} |", " | ".join(cells), "|")
    print("\nMicroseconds; * marks a warning.")
    for name, records in runs.items():
        timed = {(r["device"], r["details"]["clock"]) for r in records.values() if "device_us" in r["metrics"]}
        print(f"{name}:", "; ".join(f"{device}, by the {clock} clock" for device, clock in sorted(timed)))


if __name__ == "__main__":
    main()
