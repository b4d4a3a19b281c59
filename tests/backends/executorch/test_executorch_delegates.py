"""Lowering to the delegates whose runtimes need other hardware. Their exporters run anywhere."""

import pytest

from seatrial.backends.base import Task
from seatrial.backends.executorch.delegates import DELEGATES
from seatrial.backends.executorch.export import export
from seatrial.ops import get_op, parse_case
from seatrial.ops.operands import make_inputs


@pytest.mark.parametrize("name", ["coreml", "mlx", "vulkan"])
def test_a_linear_is_lowered_to_a_program_that_names_the_delegate(name):
    case = parse_case("linear:m=2,n=8,k=16")
    task = Task(case, make_inputs(case, get_op("linear").operands(case), 0), ())
    exported = export(task, DELEGATES[name], {"compute_units": "all"})
    assert exported.delegated
    assert not exported.left
    assert DELEGATES[name].runtime_name.encode() in exported.program


def test_the_metal_partitioner_is_made_for_the_runtimes_name():
    (partitioner,) = DELEGATES["metal"].lowering("f32", {})["partitioner"]
    assert partitioner.delegation_spec.backend_id == DELEGATES["metal"].runtime_name
