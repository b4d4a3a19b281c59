"""Lowering to the delegates whose runtimes need other hardware."""

import sys
from types import SimpleNamespace

import pytest

from seatrial.backends.base import Task
from seatrial.backends.executorch.delegates import DELEGATES
from seatrial.backends.executorch.export import export
from seatrial.ops import get_op, parse_case
from seatrial.ops.operands import make_inputs

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["coreml", "vulkan"])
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


def test_mlx_and_mps_are_lowered_as_their_examples_do(monkeypatch):
    """Linux's wheel has neither exporter, so these are stand-ins with their signatures."""
    for name, module in {
        "mlx.partitioner": SimpleNamespace(MLXPartitioner=lambda: "mlx"),
        "mlx.passes": SimpleNamespace(get_default_passes=lambda: ["fuse"]),
        "apple.mps.partition": SimpleNamespace(MPSPartitioner=lambda compile_specs: compile_specs),
    }.items():
        monkeypatch.setitem(sys.modules, f"executorch.backends.{name}", module)
    mlx = DELEGATES["mlx"].lowering("f16", {})
    assert (mlx["partitioner"], mlx["transform_passes"]) == (["mlx"], ["fuse"])
    for dtype, flag in (("f32", b"\0"), ("f16", b"\1")):
        ((spec,),) = DELEGATES["mps"].lowering(dtype, {})["partitioner"]
        assert (spec.key, spec.value) == ("use_fp16", flag)
