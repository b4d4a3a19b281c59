"""Holds `native`'s decoder to its targets, beside llama.cpp and compiled transformers on the same GPU.

    python benchmarks/llm_speed.py [--ggml ggml:Vulkan0,lib=PATH] [--torch torch:cuda,compile=on]
    python benchmarks/llm_speed.py --model tiny --ggml ggml:CPU --torch torch:cpu     # to try the script itself

Each figure is that of a `seatrial llm` Record, so each engine's logits were right. An empty name leaves a peer out.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from statistics import median

from seatrial.backends.base import Context
from seatrial.backends.native.backend import NativeBackend
from seatrial.core.spec import BackendSpec
from seatrial.models.model import open_model

CONTEXT = 2048


def run(model: str, backend: str, quant: str) -> tuple[dict, dict]:
    """The Records of 128 tokens after a prompt of 16 and after one of 512."""
    flags = [f"--backend={backend}", f"--quant={quant}", "--tokens=128", "--prompt-tokens=16/512", "--text-tokens=48"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "seatrial", "llm", model, *flags, "--json", f"--out={folder}/run"]
        done = subprocess.run(command, capture_output=True, text=True)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    for record in records:
        print(f"{backend} {record['case']}: {record['status']}: {record['message']}", flush=True)
    if len(records) != 2 or not all("decode_tok_s" in record["metrics"] for record in records):
        print(done.stderr[-2000:])
        return {}, {}
    return records[0], records[1]


def steady_prefill(record: dict) -> float:
    """llama.cpp's Vulkan prefill speeds up after some repeats, so the later half counts, on every engine."""
    samples = record["samples"]["prefill_tok_s"]
    return median(samples[len(samples) // 2 :])


def used_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.run(query, capture_output=True, text=True).stdout.split())) << 20


def device_memory(model: str, backend: str) -> tuple[int, int | None]:
    """What its buffers hold with a full cache, and what the driver counts beyond the empty device, if it can tell."""
    spec = BackendSpec.parse(backend)
    native = NativeBackend(Context(spec.device, {**spec.options, "tune": "off"}))
    before = used_bytes() if shutil.which("nvidia-smi") else None
    engine = native.engine(open_model(model, "8da4w").prepared(lambda text: None), CONTEXT)
    engine.load()
    list(engine.generate(engine.feed([1] * (CONTEXT - 8)), 8))
    return engine.device_bytes() or 0, None if before is None else used_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="llama-3.2-1b")
    parser.add_argument("--native", default="native")
    parser.add_argument("--ggml", default="ggml:Vulkan0")
    parser.add_argument("--torch", default="torch:cuda,compile=on")
    flags = parser.parse_args()
    runs = {flags.native: "8da4w", f"{flags.native},ahead=off": "8da4w", flags.ggml: "q4_0", flags.torch: "bf16"}
    results = {backend: run(flags.model, backend, quant) for backend, quant in runs.items() if backend}
    results = {backend: pair for backend, pair in results.items() if pair[0]}
    print(
        "\n| Engine | Weights | Decode, tok/s | p99, us | Of the ceiling | Prefill of 512, tok/s |\n" + "|---" * 6 + "|"
    )
    for backend, (short, long) in results.items():
        metrics = short["metrics"]
        figures = (
            f"{metrics['decode_tok_s']:,.0f} | {metrics['token_p99_us']:,.0f} | {metrics.get('ceiling_share', 0):.0%}"
        )
        print(f"| `{backend}` | {runs[backend]} | {figures} | {steady_prefill(long):,.0f} |")
    if flags.native not in results:
        sys.exit(1)

    short, long = results[flags.native]
    print(f"\nOn {short['device']}: {json.dumps(short['details']['variants'])}")
    held, counted = device_memory(flags.model, flags.native)
    at_least = {"prefill of 512 tokens, tok/s": (steady_prefill(long), 15_000)}
    for peer, target in ((flags.ggml, 1.25), (flags.torch, 3)):
        theirs = results[peer][0]["metrics"]["decode_tok_s"] if peer in results else float("nan")
        at_least[f"decoding, times {peer or 'a peer that was left out'}"] = (
            short["metrics"]["decode_tok_s"] / theirs,
            target,
        )
    at_most = {
        "its buffers, GB": (held / 1e9, 1.0),
        "converting, GB": (short["metrics"]["convert_host_bytes"] / 1e9, 3),
    }
    at_most |= {"device memory by the driver, GB": (counted / 1e9, 1.0)} if counted else {}
    met = {name: value >= target for name, (value, target) in at_least.items()}
    met |= {name: value <= target for name, (value, target) in at_most.items()}
    for name, (value, target) in (at_least | at_most).items():
        print(f"{name}: {value:,.2f} (target {target:,}){'' if met[name] else ' MISSED'}")
    print("Converting is measured only if the cache did not hold the model already.")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
