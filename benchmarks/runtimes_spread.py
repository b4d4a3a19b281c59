"""Prints 200 cases, spread evenly over those of the quick suite that can be exported, as flags for `seatrial check`.

seatrial check --backend executorch:xnnpack --backend executorch:portable $(python benchmarks/runtimes_spread.py)
"""

from seatrial.core.case import Case
from seatrial.ops.suites import suite_cases

COUNT = 200


def exportable(case: Case) -> bool:
    weights = case.get("format", "none")
    return (
        case.op != "sdpa_backward"
        and case["layout"] == "contiguous"
        and case.get("to") != case.dtype
        and (weights == "none" or (weights == "8da4w" and case.op != "expert_linear"))
    )


def spread() -> list[Case]:
    cases = [case for case in suite_cases("quick") if exportable(case)]
    return [cases[index * len(cases) // COUNT] for index in range(COUNT)]


if __name__ == "__main__":
    print("\n".join(f"--case={case}" for case in spread()))
