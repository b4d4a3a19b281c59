"""The cases whose launches are preflighted when the flags name none."""

from collections.abc import Iterable

from seatrial.backends.declare import Declared
from seatrial.ops import get_op
from seatrial.ops.base import Values
from seatrial.ops.suites import expand

OWN_FUNCTION = "preflight"
"""A file may launch its kernels from a function of this name, with inputs of its own."""
# A kernel's tiles grow with the head, and the timed cases have small heads alone.
_HEADS: list[Values] = [{"h": 8, "q": 1024, "d": d, "causal": True} for d in (64, 128, 256)]
_TABLES = {"sdpa": _HEADS, "sdpa_backward": _HEADS}


def default_cases(declared: Iterable[Declared]) -> list[str]:
    """Those that each kernel declares, or else its op's timed cases or its default one, in each of its dtypes."""
    cases: list[str] = []
    for kernel in declared:
        op = get_op(kernel.op)
        table = _TABLES.get(op.name) or list(op.bench()) or [{}]
        if "format" in op.keys:
            table = [values | {"format": format} for values in table for format in kernel.formats]
        table = [{key: value for key, value in values.items() if key != "dtype"} for values in table]
        cases += kernel.preflight or [case.id for case in expand(op, table, kernel.dtypes)]
    return list(dict.fromkeys(cases))
