"""The arithmetic of ExecuTorch's kernels and delegates, as their sources have it."""

from collections.abc import Mapping

from seatrial.core.arithmetic import Arithmetic
from seatrial.core.case import Case


def declare(delegate: str, case: Case, delegated: Mapping[str, int]) -> Arithmetic:
    return Arithmetic()
