"""The PyTorch HUD's v3 benchmark records, as the `oss_ci_benchmark_v3` table in pytorch/test-infra holds them.

PyTorch's upload action adds the commit, the workflow and the time.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from seatrial.core.record import Record
from seatrial.results.compare.measures import is_right
from seatrial.results.folder import Run


def _strings(**values: object) -> dict[str, str]:
    """The table's `extra_info` columns are maps of strings."""
    return {key: str(value) for key, value in values.items() if value is not None}


def _runner(run: Run, record: Record) -> dict[str, Any]:
    machine = run.info.machine
    runner = {"name": record.device or machine.get("name", ""), "type": machine.get("os", "")}
    if run.info.request.get("command") in ("watch", "triage", "merge") or "job" in record.details:
        # The machine that kept the results need not be the one that did the work.
        return {"name": record.device or "", "type": ""}
    runner |= {"cpu_info": machine.get("architecture", ""), "cpu_count": machine.get("cores") or 0}
    return runner | ({"gpu_info": record.device or ""} if record.details.get("device_kind") == "gpu" else {})


def _entries(run: Run, record: Record) -> Iterator[dict[str, Any]]:
    keys = dict(re.findall(r"(\w+)=([^,]+)", record.case or ""))
    details = record.details
    shared = {
        "benchmark": {
            "name": "Seatrial",
            "mode": "training" if record.op == "sdpa_backward" else "inference",
            "dtype": str(details.get("quant") or keys.get("format") or keys.get("dtype", "")),
            "extra_info": _strings(device=record.device, clock=details.get("clock"), cache=details.get("cache")),
        },
        "model": {
            "name": (record.model if record.kind == "llm" else None) or record.case or "",
            "type": "OSS model" if record.kind == "llm" else "micro-benchmark",
            "backend": record.backend or "",
            "origins": ["seatrial"],
            "extra_info": _strings(op=record.op, case=record.case, model=record.model, target=record.target),
        },
        "runners": [_runner(run, record)],
    }
    extra = _strings(status=record.status.value)
    for name, value in record.metrics.items():
        yield {**shared, "metric": {"name": name, "benchmark_values": [value], "extra_info": extra}}


def write_hud(runs: Sequence[Run], out: TextIO) -> None:
    """One entry for each metric of each timing that was right. A dashboard would rank the speed of a wrong result."""
    separator = "\n"
    out.write("[")
    for run in runs:
        for record in run.records():
            if record.kind in ("bench", "llm") and is_right(record.status):
                for entry in _entries(run, record):
                    out.write(separator + json.dumps(entry))
                    separator = ",\n"
    out.write("\n]\n")
