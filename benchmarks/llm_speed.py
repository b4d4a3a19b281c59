"""Holds `native`'s decoder to its targets, beside llama.cpp and compiled transformers on the same GPU.

    python benchmarks/llm_speed.py [--ggml ggml:Vulkan0,lib=PATH] [--torch torch:cuda,compile=on]
    python benchmarks/llm_speed.py --model tiny --ggml ggml:CPU --torch torch:cpu     # to try the script itself

Each figure is that of a `seatrial llm` Record, so each engine's logits were right. An empty name leaves a peer out.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from seatrial.backends.base import Context
from seatrial.backends.native.backend import NativeBackend
from seatrial.core.spec import BackendSpec
from seatrial.models.model import open_model

CONTEXT = 2048


def run(model: str, backend: str, quant: str, prompts: str, out: Path) -> tuple[dict, dict]:
    """The Records of 128 tokens after a prompt of 16 and after one of 512. One that has no speed is empty."""
    flags = [f"--backend={backend}", f"--quant={quant}", "--tokens=128", f"--prompt-tokens={prompts}"]
    command = [sys.executable, "-m", "seatrial", "llm", model, *flags, "--text-tokens=48", "--json", f"--out={out}"]
    started, timed = time.monotonic(), {}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        for record in map(json.loads, process.stdout):
            seconds, details = time.monotonic() - started, record["details"]
            print(f"{backend} {record['case']}, after {seconds:.0f} s: {record['status']}: {record['message']}")
            for key in ("arithmetic", "set_aside", "stack", "output"):
                if details.get(key):
                    print(f"  {key}: {str(details[key])[-1500:]}")
            if "decode_tok_s" in record["metrics"]:
                timed[record["metrics"]["prompt_tokens"]] = record
        if process.wait():
            errors.seek(0)
            print(errors.read()[-1000:])
    return timed.get(16, {}), timed.get(512, {})


def steady_prefill(record: dict) -> float:
    """llama.cpp's Vulkan prefill speeds up after some repeats, so the later half counts, on every engine."""
    samples = record["samples"]["prefill_tok_s"] if record else [math.nan]
    return median(samples[len(samples) // 2 :])


def used_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.run(query, capture_output=True, text=True).stdout.split())) << 20


def device_memory(model: str, backend: str) -> tuple[int, int | None]:
    """What its buffers hold with a full cache, and all that the driver counts for the process, if it can tell."""
    spec, before = BackendSpec.parse(backend), used_bytes() if shutil.which("nvidia-smi") else None
    native = NativeBackend(Context(spec.device, {**spec.options, "tune": "off"}))
    if before is not None:
        print(f"With no model, the driver counts {used_bytes() - before:,} bytes.")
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
    parser.add_argument("--out", type=Path, help="Keep the runs here.")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    runs = {flags.native: "8da4w", flags.ggml: "q4_0", f"{flags.native},ahead=off": "8da4w", flags.torch: "bf16"}
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, backend in enumerate(filter(None, runs), 1):
            # Each case costs passes of the reference, and on PyTorch a compilation.
            prompts = "16/512" if backend in (flags.native, flags.ggml) else "16"
            out = (flags.out or Path(scratch)) / str(number)
            results[backend] = run(flags.model, backend, runs[backend], prompts, out)
    results = {backend: pair for backend, pair in results.items() if pair[0]}
    print(
        "\n| Engine | Weights | Decode, tok/s | p99, us | Of the ceiling | Prefill of 512, tok/s |\n" + "|---" * 6 + "|"
    )
    for backend, (short, long) in results.items():
        metrics = short["metrics"]
        share = f"{metrics['ceiling_share']:.0%}" if "ceiling_share" in metrics else ""
        prefill = f"{steady_prefill(long):,.0f}" if long else ""
        figures = f"{metrics['decode_tok_s']:,.0f} | {metrics['token_p99_us']:,.0f} | {share} | {prefill}"
        print(f"| `{backend}` | {runs[backend]} | {figures} |")
    if flags.native not in results:
        sys.exit(1)

    short, long = results[flags.native]
    print(f"\nOn {short['device']}: {json.dumps(short['details']['variants'])}")
    held, counted = device_memory(flags.model, flags.native)
    print(f"With a full cache of {CONTEXT:,}, its buffers hold {held:,} bytes, and the driver counts {counted}.")
    at_least = {"prefill of 512 tokens, tok/s": (steady_prefill(long), 15_000)}
    for peer, target in ((flags.ggml, 1.25), (flags.torch, 3)):
        theirs = results[peer][0]["metrics"]["decode_tok_s"] if peer in results else math.nan
        at_least[f"decoding, times {peer or 'a peer that was left out'}"] = (
            short["metrics"]["decode_tok_s"] / theirs,
            target,
        )
    at_most = {"its buffers, GB": (held / 1e9, 1.0)}
    converted = short["metrics"].get("convert_host_bytes")
    at_most |= {"converting, GB": (converted / 1e9, 3.0)} if converted else {}
    at_most |= {"the whole process, by the driver, GB": (counted / 1e9, 1.0)} if counted else {}
    met = {name: value >= target for name, (value, target) in at_least.items()}
    met |= {name: value <= target for name, (value, target) in at_most.items()}
    for name, (value, target) in (at_least | at_most).items():
        print(f"{name}: {value:,.2f} (target {target:,}){'' if met[name] else ' MISSED'}")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
