"""The named sets of cases."""

from collections.abc import Iterable, Iterator
from itertools import chain

from seatrial.core.case import Case
from seatrial.core.dtypes import FLOATS
from seatrial.core.errors import unknown_name
from seatrial.ops import all_ops, sdpa
from seatrial.ops.base import Op, Values

SUITES = ("smoke", "quick", "full", "bench", "sdpa-table")
# Coprime to the number of dtypes, so that the smoke suite still visits each.
_SMOKE_STEP = 5


def expand(op: Op, table: Iterable[Values], dtypes: Iterable[str] = FLOATS) -> list[Case]:
    """A row that names no dtype gives a case in each of `dtypes`."""
    return list(dict.fromkeys(op.case({"dtype": dtype} | values) for values in table for dtype in dtypes))


def suite_cases(name: str) -> Iterator[Case]:
    ops = all_ops()
    if name not in SUITES:
        raise unknown_name("suite", name, SUITES)
    if name == "sdpa-table":
        return (ops[op].case(values) for values in sdpa.table() for op in ("sdpa", "sdpa_backward"))
    if name == "bench":
        return chain.from_iterable(expand(op, op.bench()) for op in ops.values())
    step = _SMOKE_STEP if name == "smoke" else 1
    quick = chain.from_iterable(expand(op, op.quick())[::step] for op in ops.values())
    return chain(quick, *(expand(op, op.full()) for op in ops.values() if name == "full"))
