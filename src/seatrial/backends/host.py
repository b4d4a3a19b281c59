"""Facts about the host's processor and memory, for every backend that runs there."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True, timeout=5).stdout.strip()
    return ""


@cache
def cpu_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string") or platform.machine()
    found = re.search(r"^(?:model name|Model)\s*:\s*(.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1].strip() if found else platform.processor() or platform.machine()


@cache
def cache_bytes() -> int:
    """The largest cache, or a generous guess where the system does not say."""
    sizes = [_read(path).strip() for path in _CPUS.glob("cpu0/cache/index*/size")]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=64 << 20)


def available_bytes() -> int:
    """The memory that a process could still take, within its container's limit."""
    limits = [_read(_CGROUP / name).strip() for name in ("memory.max", "memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


@cache
def _flush_buffer() -> np.ndarray:
    return np.ones(min(2 * cache_bytes(), 1 << 30) // 8, np.int64)


def flush_cache() -> None:
    """Reads twice the largest cache. Reading leaves no dirty lines for the timed call to write back."""
    _flush_buffer().max()


class Throttle:
    """Watches Linux's counters of thermal and container throttling."""

    def __init__(self) -> None:
        self._thermal = list(_CPUS.glob("cpu0/thermal_throttle/*_throttle_count"))
        self._last = self._counts()

    def _counts(self) -> dict[str, int]:
        quota = re.search(r"nr_throttled (\d+)", _read(_CGROUP / "cpu.stat"))
        return {
            "the processor was too hot": sum(int(_read(path) or 0) for path in self._thermal),
            "the container used up its CPU quota": int(quota[1]) if quota else 0,
        }

    def __call__(self) -> str | None:
        before, self._last = self._last, self._counts()
        return next((reason for reason, count in self._last.items() if count > before[reason]), None)
