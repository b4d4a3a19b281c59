"""Runs Seatrial on the installed runtimes, each in a process of its own. A missing runtime fails its tests."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).parents[1] / ".tools"
LLAMA_CPP = TOOLS / "llama.cpp"


@dataclass
class Run:
    status: int
    records: list[dict[str, Any]]
    stderr: str

    def of(self, kind: str, backend: str | None = None) -> list[dict[str, Any]]:
        return [r for r in self.records if r["kind"] == kind and backend in (None, r["backend"])]

    def failures(self) -> list[str]:
        tried = [record for record in self.records if record["status"] not in ("pass", "unsupported")]
        return [f"{record['case']}: {record['message']}" for record in tried]


def seatrial(command: str, backends: str | list[str], out: Path, *flags: str, cases: tuple[str, ...] = ()) -> Run:
    named = [f"--backend={backend}" for backend in ([backends] if isinstance(backends, str) else backends)]
    arguments = [command, *named, *flags, *(f"--case={case}" for case in cases), f"--out={out}", "--json"]
    done = subprocess.run([sys.executable, "-m", "seatrial", *arguments], capture_output=True, text=True)
    return Run(done.returncode, [json.loads(line) for line in done.stdout.splitlines()], done.stderr)


def python(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def ggml(device: str = "CPU", *options: str) -> str:
    """The `--backend` for the llama.cpp that `make test` installs. One thread, as tests run side by side."""
    return ",".join([f"ggml:{device}", f"lib={LLAMA_CPP}", "threads=1", *options])


def ggml_on_software_vulkan(*options: str) -> str:
    drivers = [f"env.VK_DRIVER_FILES={path}" for path in TOOLS.glob("vulkan/share/vulkan/icd.d/lvp_icd.*.json")]
    return ggml("Vulkan0", *drivers[:1], "env.GGML_VK_VISIBLE_DEVICES=0", *options)
