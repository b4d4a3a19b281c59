"""Holds preflight's predictions for Triton kernels to what Triton reports and does on this machine's NVIDIA GPU.

The predictions are made with the GPU hidden and a cache of their own. Each configuration is then compiled, loaded and
launched for real. They must agree on whether it loads, and on its shared memory, registers, spills and resident blocks.

    python benchmarks/preflight_triton.py           # on the GPU
    python benchmarks/preflight_triton.py sm_90     # with none: the predictions alone
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from triton_flash_attention import attend

# Head, queries, keys, warps, stages.
ATTENTION = [
    *((64, 128, 64, 4, 3), (64, 64, 64, 4, 2), (64, 128, 128, 8, 4), (64, 64, 128, 4, 8), (128, 128, 64, 8, 3)),
    *((128, 64, 32, 4, 2), (128, 128, 128, 8, 3), (128, 128, 128, 8, 4), (128, 128, 64, 4, 2), (256, 128, 64, 8, 2)),
    *((256, 128, 64, 8, 3), (256, 64, 64, 4, 3), (256, 64, 128, 8, 2), (256, 64, 32, 8, 4)),
]
# Rows, columns, depth, warps, stages, and the elements by which the inputs are off their alignment.
PRODUCTS = [
    *((64, 64, 32, 4, 2, 0), (128, 128, 64, 8, 3, 0), (128, 256, 64, 8, 4, 0), (128, 256, 64, 8, 5, 0)),
    *((128, 256, 64, 8, 5, 1), (128, 128, 128, 8, 4, 0), (256, 256, 32, 8, 2, 0), (128, 128, 64, 32, 2, 0)),
    *((32, 32, 32, 1, 1, 0), (128, 128, 32, 64, 2, 0)),
]
SIDE = 1024


@triton.jit
def multiply(x, w, y, side, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OFFSET: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, side, K):
        depth = start + tl.arange(0, K)
        left = tl.load(x + rows[:, None] * side + depth[None, :])
        total = tl.dot(left, tl.load(w + depth[:, None] * side + columns[None, :]), total)
    tl.store(y + rows[:, None] * side + columns[None, :], total.to(tl.float16))


def attention(head, queries, keys, warps, stages, **how):
    q = torch.zeros(1, 4, SIDE, head, dtype=torch.float16, device="cuda")
    strides, out = q.stride(), torch.empty_like(q)
    sizes = {"HEAD": head, "PADDED": head, "CAUSAL": True, "QUERIES": queries, "KEYS": keys}
    arguments = q, q, q, None, out, strides, strides, strides, None, strides, 4, 1, SIDE, SIDE, 0.1
    return attend.run(*arguments, grid=(4 * SIDE // queries,), **sizes, num_warps=warps, num_stages=stages, **how)


def product(m, n, k, warps, stages, offset, **how):
    x = torch.zeros(SIDE * SIDE + 1, dtype=torch.float16, device="cuda")[offset:]
    sizes = {"M": m, "N": n, "K": k, "OFFSET": offset, "num_warps": warps, "num_stages": stages}
    return multiply.run(x, x, torch.empty_like(x), SIDE, grid=(SIDE // m, SIDE // n), **sizes, **how)


LAUNCHES = [*(partial(attention, *row) for row in ATTENTION), *(partial(product, *row) for row in PRODUCTS)]
SHARDS = max(min((os.cpu_count() or 1) // 2, 8), 1)


def own_share():
    return LAUNCHES[int(os.environ.get("SHARD", 0)) :: SHARDS if "SHARD" in os.environ else 1]


def preflight():
    for launch in own_share():
        launch(warmup=False)


def observe(launch) -> dict:
    found = {}
    try:
        kernel = launch(warmup=True)
        found["shared_bytes"] = kernel.metadata.shared
        launch(warmup=False)
        torch.cuda.synchronize()
    except (triton.OutOfResources, triton.runtime.errors.PTXASError) as error:
        limits = {"limit_bytes": error.limit} if getattr(error, "name", "") == "shared memory" else {}
        return found | limits | {"loads": False}
    blocks, threads = ctypes.c_int(), 32 * kernel.metadata.num_warps
    ask = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor
    assert not ask(
        ctypes.byref(blocks), ctypes.c_void_p(kernel.function), threads, ctypes.c_size_t(found["shared_bytes"])
    )
    figures = {"registers": kernel.n_regs, "spill_bytes": 4 * kernel.n_spills, "resident_blocks": blocks.value}
    return found | figures | {"loads": True}


def lines_of(command: list[str], shard: int, **variables: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"SHARD": str(shard), "TRITON_CACHE_DIR": folder} | variables
        out = ["--out", f"{folder}/run"] * ("preflight" in command)
        done = subprocess.run([sys.executable, *command, *out], env=environment, capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    assert len(lines) == len(LAUNCHES[shard::SHARDS]), done.stdout + done.stderr
    return lines


def main() -> int:
    on_gpu = len(sys.argv) == 1
    target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if on_gpu else sys.argv[1]
    predict = partial(
        lines_of, ["-m", "seatrial", "preflight", __file__, "--target", target, "--json"], CUDA_VISIBLE_DEVICES=""
    )
    with ThreadPoolExecutor(2 * SHARDS) as pool:
        predicted = pool.map(predict, range(SHARDS))
        observed = pool.map(partial(lines_of, [__file__, "--observe"]), range(SHARDS if on_gpu else 0))
        records, facts = ([line for lines in shards for line in lines] for shards in (predicted, observed))
    agreed = 0
    for record, real in zip(records, facts or [{}] * len(records), strict=True):
        ours = record["metrics"] | {"loads": record["status"] in ("pass", "warning")}
        wrong = {name: (ours.get(name), value) for name, value in real.items() if ours.get(name) != value}
        agreed += not wrong
        figures = (
            f"{ours.get(name, '-'):>7}" for name in ("shared_bytes", "registers", "spill_bytes", "resident_blocks")
        )
        print(f"{record['status']:<8}{''.join(figures)}  {record['case'].partition(' ')[2]}", wrong or "")
    misfits = sum(record["status"] == "misfit" for record in records)
    outcome = f"{agreed} agree with {torch.cuda.get_device_name()}" if on_gpu else "none was run"
    print(f"Triton {triton.__version__}, {target}: {len(records)} configurations, {misfits} too large; {outcome}")
    return int(on_gpu and agreed < len(records))


if __name__ == "__main__":
    if sys.argv[1:] == ["--observe"]:
        for each in own_share():
            print(json.dumps(observe(each)), flush=True)
    else:
        sys.exit(main())
