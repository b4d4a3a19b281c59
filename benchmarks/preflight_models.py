"""Measures the time and memory of a model's preflight, on files with real headers and sparse weights.

The targets are 1 s and 200 MB whatever the file's size. With llama.cpp in .tools, it also holds the estimates for
GGUF files to the buffers that llama.cpp plans.

    .venv/bin/python benchmarks/preflight_models.py [MODEL ...]
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf
import numpy as np

from seatrial.models import safetensors_file
from seatrial.models.architecture import architecture_of
from seatrial.models.checkpoints import gguf_name
from seatrial.models.config import built_in_shapes

SECONDS, MEGABYTES, REPEATS = 1.0, 200, 5
FIT_PARAMS = Path(__file__).parents[1] / ".tools/llama.cpp/bin/llama-fit-params"
SMALL = built_in_shapes()["llama-3.2-1b"] | {"rope_scaling": None}
SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
CONFIGS = {
    name: SMALL | dict(zip(SIZES.split(), sizes, strict=True)) | {"tie_word_embeddings": name == "1b"}
    for name, sizes in {
        "1b": (16, 2048, 8192, 32, 8, 128_256),
        "7b": (32, 4096, 11_008, 32, 32, 32_000),
        "405b": (126, 16_384, 53_248, 128, 8, 128_256),
    }.items()
}


def write_gguf(path: Path, config: dict, vocabulary: bool) -> Path:
    """In Q4_0. A `vocabulary` has as many tokens and merges as Llama 3's, which is most of a real header."""
    model, writer = architecture_of(config, path.name), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(model.layers)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_rms_eps(model.eps)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("gpt2" if vocabulary else "none")
    if vocabulary:
        writer.add_token_list([f"t{number}" for number in range(model.vocabulary)])
        writer.add_token_types([1] * model.vocabulary)
        writer.add_token_merges([f"t {number}" for number in range(280_147)])
    total = 0
    for name, shape in model.shapes().items():
        kind = gguf.GGMLQuantizationType.Q4_0 if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        size_bytes = math.prod(shape) // 32 * 18 if len(shape) == 2 else 4 * shape[0]
        writer.add_tensor_info(gguf_name(name), shape, np.dtype("f4"), size_bytes, kind)
        total += size_bytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + total)
    return path


def write_folder(folder: Path, config: dict) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = architecture_of(config, folder.name).shapes()
    header = safetensors_file.header({name: ("bf16", shape) for name, shape in shapes.items()})
    (path := folder / "model.safetensors").write_bytes(header)
    os.truncate(path, len(header) + 2 * sum(map(math.prod, shapes.values())))
    return folder


def preflight(model: object, folder: Path, *flags: str) -> tuple[list[dict], float, float, float]:
    """The Records, wall and CPU seconds, and peak MB. A small process starts it, as a child inherits its peak."""
    probe = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); subprocess.run(sys.argv[1:]);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    command = [sys.executable, "-m", "seatrial", "preflight", str(model), "--target", "iphone-12-pro-max", "--json"]
    out = ["--out", str(folder / f"run-{time.monotonic_ns()}")]
    done = subprocess.run([sys.executable, "-c", probe, *command, *out, *flags], capture_output=True, text=True)
    *lines, last = done.stdout.splitlines()
    assert lines, done.stderr
    seconds, cpu, peak = map(float, last.split())
    return list(map(json.loads, lines)), seconds, cpu, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def planned_by_llama_cpp(path: Path, context: int) -> list[int]:
    """The MiB of the model, its cache and its compute buffers."""
    flags = ["-m", path, "-c", str(context), "-ngl", "0", "-fa", "on", "--no-repack", "--device", "none", "-v"]
    log = subprocess.run([FIT_PARAMS, *flags], capture_output=True, text=True, errors="replace").stderr
    # Its table counts the host's compute buffer twice, so that one comes from the scheduler's own line.
    sizes = *re.findall(r"Host .*?= *(\d+) \+ *(\d+)", log)[0], re.findall(r"compute buffer size = *(\d+)", log)[0]
    return list(map(int, sizes))


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = ["llama-3.2-1b", *map(Path, sys.argv[1:])]
        for size in ("1b", "405b"):
            models += [
                write_gguf(folder / f"{size}.gguf", CONFIGS[size], True),
                write_folder(folder / size, CONFIGS[size]),
            ]
        print(f"{'model':<16}{'weights':>10}{'wall s':>9}{'CPU s':>9}{'MB':>6}")
        for model in models:
            runs = [preflight(model, folder) for _ in range(REPEATS)]
            weights = next(r["metrics"]["weight_bytes"] for r in runs[0][0] if r["case"].startswith("working_set"))
            _, walls, cpus, peaks = zip(*runs, strict=True)
            seconds, cpu, megabytes = median(walls), median(cpus), max(peaks)
            missed += seconds > SECONDS or megabytes > MEGABYTES
            print(f"{Path(model).name:<16}{weights / 1e9:>7.1f} GB{seconds:>9.2f}{cpu:>9.2f}{megabytes:>6.0f}")
        if FIT_PARAMS.exists():
            print("\nMiB of weights, cache and compute")
            for size, context in (
                ("1b", 512),
                ("1b", 4096),
                ("1b", 131_072),
                ("7b", 4096),
                ("7b", 32_768),
                ("405b", 4096),
            ):
                path = write_gguf(folder / "plain.gguf", CONFIGS[size], False)
                records = preflight(path, folder, "--context", str(context))[0]
                metrics = next(r["metrics"] for r in records if r["case"].startswith("working_set"))
                ours = [metrics[name] >> 20 for name in ("weight_bytes", "kv_cache_bytes", "compute_bytes")]
                theirs = planned_by_llama_cpp(path, context)
                error = sum(ours) / sum(theirs) - 1
                print(f"{size:<5}{context:>7} tokens: predicted {ours}, llama.cpp {theirs}, {error:+.1%} in all")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
