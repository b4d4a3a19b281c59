"""Writes logs in the formats of other tools, and reads them as `triage` does."""

# ruff: noqa: E501 - other tools' lines stay whole.

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import msgspec

from seatrial.core.record import Record
from seatrial.logs.parser import LogParser, Vocabulary

REGISTERS = (
    'load pipeline error: Error Domain=AGXMetalA15 Code=3 "Compute function exceeds available temporary registers"'
)


@cache
def vocabulary() -> Vocabulary:
    return Vocabulary()


def read(log: str | bytes, piece: int = 1 << 18, words: Vocabulary | None = None) -> list[Record]:
    data = log.encode() if isinstance(log, str) else log
    records: list[Record] = []
    parser = LogParser("a.log", words or vocabulary(), records.append)
    for start in range(0, len(data), piece):
        parser.feed(data[start : start + piece])
    parser.finish()
    return records


def of_kind(records: list[Record], kind: str) -> list[Record]:
    return [record for record in records if record.kind == kind]


def findings(log: str | bytes) -> list[tuple[str, str | None]]:
    return [(record.status, record.cause) for record in of_kind(read(log), "finding")]


def seatrial(*arguments: object, cwd: Path, **options) -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-m", "seatrial", *map(str, arguments)]
    options = options or {"stdin": subprocess.DEVNULL}
    return subprocess.run(command, cwd=cwd, capture_output=True, timeout=90, **options)


def parsed(lines: bytes) -> list[Record]:
    return [msgspec.json.decode(line, type=Record) for line in lines.splitlines()]


def case(name: str, event: str) -> str:
    ending = "." if event == "started" else " (2.500 seconds)."
    return f"Test Case '-[Bench {name}]' {event}{ending}\n"


def measured(name: str, title: str, values: list[float]) -> str:
    listed = ", ".join(f"{value:.6f}" for value in values)
    return (
        f"/src/Bench.mm:12: Test Case '-[Bench {name}]' measured [{title}] average: {sum(values) / len(values):.3f}, "
        f'relative standard deviation: 1.000%, values: [{listed}], performanceMetricID:id, baselineName: ""\n'
    )


def suite(event: str, name: str = "All tests") -> str:
    return f"Test Suite '{name}' {event} at 2026-03-01 09:00:00.000.\n"


def observer(prompt: int = 10, generated: int = 50, prefill_ms: int = 200, decode_ms: int = 2000) -> str:
    start = 1_700_000_000_000
    times = {"model_load_start": -500, "model_load_end": 0, "inference_start": 0, "prompt_eval_end": prefill_ms}
    times |= {"first_token": prefill_ms, "inference_end": prefill_ms + decode_ms}
    fields = {"prompt_tokens": prompt, "generated_tokens": generated}
    fields |= {f"{name}_ms": start + value for name, value in times.items()} | {"SCALING_FACTOR_UNITS_PER_SECOND": 1000}
    return f"PyTorchObserver {json.dumps(fields, separators=(',', ':'))}\n"


RESTART = (
    "\nRestarting after unexpected exit, crash, or test timeout; summary will include totals from previous launches.\n"
)
FORWARD, LOAD, GENERATE = (f"test_{step}_tiny_mps_pte_iOS_18_1_iPhone14_7" for step in ("forward", "load", "generate"))
FARM = "".join(
    (
        suite("started"),
        case(FORWARD, "started"),
        "Invalid layer: Tensor dimensions N1D1C70000H1W64 are not within supported range, "
        "N[1-65536]D[1-16384]C[1-65536]H[1-16384]W[1-16384].\n",
        measured(FORWARD, "Memory Peak Physical, kB", [5000.192, 5016.576, 5032.96]),
        measured(FORWARD, "Clock Monotonic Time, s", [0.02, 0.021, 0.03, 0.05, 0.06, 0.061, 0.06, 0.062, 0.061, 0.06]),
        case(FORWARD, "passed"),
        case(LOAD, "started"),
        RESTART,
        suite("started", "Selected tests"),
        case(GENERATE, "started"),
        "Once upon a time" + observer() + observer(),
        "there was** BUILD INTERRUPTED **\nTerminated: 15\n",
    )
)


def bench_result(prompt: int, generated: int, rate: float, **changes: object) -> dict:
    fields = {"build_commit": "abc1234", "build_number": 9, "cpu_info": "Some CPU", "gpu_info": "Apple M2"}
    fields |= {"backends": "Metal,BLAS", "model_filename": "m.gguf", "model_type": "llama 1B Q4_0", "n_batch": 2048}
    fields |= {"n_threads": 4, "n_gpu_layers": 99, "flash_attn": False, "use_mmap": True, "n_prompt": prompt}
    fields |= {"n_gen": generated, "n_depth": 0, "test_time": "2026-03-01T09:00:00Z", "avg_ns": 1}
    ns = round((prompt + generated) * 1e9 / rate)
    return fields | {"avg_ts": rate, "stddev_ts": 0.5, "samples_ns": [ns, ns], "samples_ts": [rate, rate]} | changes


def llama_bench(form: str, results: list[dict] | None = None) -> str:
    results = results or [bench_result(512, 0, 800.25), bench_result(0, 128, 40.5)]
    if form == "json":
        return json.dumps(results, indent=2) + "\n"
    if form == "jsonl":
        return "".join(json.dumps(result) + "\n" for result in results)
    if form == "csv":
        names = [name for name in results[0] if not name.startswith("samples")]
        rows = ([int(row[name]) if isinstance(row[name], bool) else row[name] for name in names] for row in results)
        return ",".join(names) + "\n" + "".join(",".join(f'"{value}"' for value in row) + "\n" for row in rows)
    lines = [
        "| model | size | params | backend | threads | test | t/s |",
        "| --- | --: | --: | --- | --: | --: | --: |",
    ]
    for row in results:
        test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
        lines.append(f"| llama 1B Q4_0 | 727.75 MiB | 1.24 B | Metal,BLAS | 4 | {test} | {row['avg_ts']:.2f} ± 0.50 |")
    return "\n".join(lines) + "\n\nbuild: abc1234 (9)\n"


OPS_START = "Testing 2 devices\n\nBackend 1/2: Metal\n  Device description: Apple M2\n\n"
OPS = (
    f"{OPS_START}  ADD(type=f32,ne=[8,1,1,1]): \x1b[1;32mOK\x1b[0m\n  ADD(type=bf16,ne=[8,1,1,1]): not supported [Metal] \n"
    "[SOFT_MAX] NMSE = 0.250000000 > 0.000001000   SOFT_MAX(type=f32,ne=[7,3,1,1]): \x1b[1;31mFAIL\x1b[0m\n"
    "  1/2 tests passed\n  Backend Metal: FAIL\nBackend 2/2: CPU\n  Skipping CPU backend\n1/2 backends passed\nFAIL\n"
)
OPS_CSV = (
    '"backend_name","op_name","op_params","test_mode","supported","error_message","backend_reg_name"\n'
    '"CUDA0","ADD","type=f32,ne=[8,1,1,1]","test","1","",""\n'
    '"CUDA0","ADD","type=q4_0,ne=[8,1,1,1]","test","0","not supported",""\n'
    '[MUL] ERR = 0.500000000 > 0.000000100 "CUDA0","MUL","type=f32,ne=[9,1,1,1]","test","1","test failed",""\n'
)
SDPA = """\
+------------+-----------+-----------+------------+-----------+-----------+----------------+--------------+---------------+
| batch_size | num_heads | q_seq_len | kv_seq_len | embed_dim | is_causal |     dtype      | forward_time | backward_time |
+------------+-----------+-----------+------------+-----------+-----------+----------------+--------------+---------------+
|     1      |    16     |    128    |    128     |   2048    |   True    | torch.bfloat16 |    21.25     |    180.75     |
|     8      |    16     |   1024    |    1024    |   2048    |   False   | torch.bfloat16 |    310.5     |    990.25     |
+------------+-----------+-----------+------------+-----------+-----------+----------------+--------------+---------------+
"""
METAL = """\
ggml_metal_init: GPU name:   Apple A15 GPU
ggml_metal_init: GPU family: MTLGPUFamilyApple8  (1008)
ggml_metal_init: simdgroup matrix mul. support = true
ggml_metal_init: has bfloat = false
ggml_metal_init: recommendedMaxWorkingSetSize  =  4294.97 MB
ggml_metal_init: loaded kernel_add                 0x11d70a5f0 | th_max = 1024 | th_width =   32
ggml_metal_init: loaded kernel_mul_mm_f16_f32      0x11d70b000 | th_max =  768 | th_width =   32
ggml_metal_init: loaded kernel_flash_attn_ext_h256 0x11d70c000 | th_max =  384 | th_width =   32
"""
CRASH = """\
Incident Identifier: 00000000-0000-0000-0000-000000000000
Hardware Model:      iPhone13,4
Process:             Bench [412]
OS Version:          iPhone OS 17.4 (21E219)

Exception Type:  EXC_BAD_ACCESS (SIGSEGV)
Exception Subtype: KERN_INVALID_ADDRESS at 0x0000000000000010
Termination Reason: SIGNAL 11 Segmentation fault: 11

Thread 0 Crashed:
0   Bench                         \t0x0000000102a4c1f0 ggml_backend_buffer_get_size + 12
1   Bench                         \t0x0000000102a4d000 llama_new_context + 400

Thread 1:
0   libsystem_kernel.dylib        \t0x00000001e0000000 mach_msg2_trap + 8
"""


def ips(bug_type: int, body: dict) -> str:
    """A line of metadata, then the report with each of its keys on a line."""
    head = json.dumps({"bug_type": str(bug_type), "os_version": "iPhone OS 18.1 (22B83)"}, separators=(",", ":"))
    lines = ",\n".join(f'  "{key}" : {json.dumps(value, separators=(",", ":"))}' for key, value in body.items())
    return f"{head}\n{{\n{lines}\n}}\n"


def crash_ips(**fields: object) -> str:
    threads = [
        {"frames": [{"symbol": "idle"}]},
        {"triggered": True, "frames": [{"symbol": "abort"}, {"symbol": "run"}]},
    ]
    body = {"modelCode": "iPhone15,4", "procName": "Bench", "bug_type": "309"}
    return ips(309, body | {"exception": {"type": "EXC_CRASH", "signal": "SIGABRT"}} | fields | {"threads": threads})


def jetsam_ips(*processes: dict, largest: str = "Bench") -> str:
    body = {"product": "iPhone13,4", "memoryStatus": {"pageSize": 16384, "memoryPages": {"free": 900}}}
    head = ips(298, {}).partition("\n")[0]
    body |= {"largestProcess": largest, "processes": processes}
    return f"{head}\n{json.dumps(body, indent=2, separators=(',', ' : '))}\n"


JETSAM = jetsam_ips(
    {"rpages": 90, "reason": "idle-exit", "name": "daemon"},
    {
        "states": ["frontmost"],
        "rpages": 196608,
        "physicalPages": {"internal": [1, 2]},
        "reason": "per-process-limit",
        "name": "Bench",
    },
)

EVERY_TOOL = {
    "xctest": FARM,
    **{f"llama-bench {form}": llama_bench(form) for form in ("md", "csv", "json", "jsonl")},
    "backend-ops": OPS,
    "backend-ops csv": OPS_CSV,
    "sdpa": SDPA,
    "metal": f"{METAL}{REGISTERS}\nAbort trap: 6\n",
    "crash": CRASH,
    "crash ips": crash_ips(),
    "jetsam": JETSAM,
}
