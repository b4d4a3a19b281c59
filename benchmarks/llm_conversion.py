"""Converts a model for each engine from an empty cache, and holds the host's peak memory to its target: 3 GB.

python benchmarks/llm_conversion.py [MODEL [BACKEND ...]]
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from multiprocessing import get_context

from seatrial.backends.base import Context
from seatrial.models.model import open_model
from seatrial.trials.llm.memory import PeakMemory

TARGET_BYTES = 3e9
CONTEXT_TOKENS = 2048


def convert(name: str, backend: str) -> tuple[float, int]:
    """The seconds of processor time, and the peak. Quantising, which all engines share, is not timed."""
    model = open_model(name, "8da4w").prepared(lambda text: None)
    engine = entry_points(group="seatrial.backends")[backend].load()(Context()).engine(model, CONTEXT_TOKENS)
    memory = PeakMemory()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"], memory.watching():
        started = time.process_time()
        engine.convert(lambda text: None)
        seconds = time.process_time() - started
    return seconds, memory.peak_bytes


def main() -> int:
    name, peaks = sys.argv[1] if len(sys.argv) > 1 else "llama-3.2-1b", []
    for backend in sys.argv[2:] or ["ggml", "mlx", "executorch"]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak = pool.submit(convert, name, backend).result()
        print(f"{name} for {backend}: {seconds:.1f} s of processor time, {peak / 1e9:.2f} GB", flush=True)
        peaks.append(peak)
    return int(max(peaks) > TARGET_BYTES)


if __name__ == "__main__":
    sys.exit(main())
