"""The most host memory that this process holds during some spans of its life, and not during the others."""

import ctypes
import gc
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def _high_water_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    with suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10  # type: ignore[index]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class PeakMemory:
    """Linux can restart its high-water mark. Elsewhere a peak under an earlier one is missed, and the ends count."""

    def __init__(self) -> None:
        self.peak_bytes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            # What the reference has freed is not the engine's.
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        before = _high_water_bytes()
        yield
        after = _high_water_bytes()
        self.peak_bytes = max(self.peak_bytes, after if after > before else psutil.Process().memory_info().rss)
