"""The conformance kit passes the built-in backends and the manual's example, and names what others break."""

import re
from pathlib import Path

import numpy as np
import pytest
from runtime_runs import python

import seatrial
from seatrial.testing.conformance import assert_conforms, broken_rules, main

PAGE = Path(__file__).parents[2] / "docs" / "writing-a-backend.md"
example: dict = {}
exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
ExampleBackend, ExampleCall = example["ExampleBackend"], example["ExampleCall"]


def test_the_example_in_the_manual_conforms():
    assert broken_rules(ExampleBackend) == []


def test_numpy_conforms(capsys):
    assert main(["numpy"]) == 0
    assert capsys.readouterr().out == "numpy conforms.\n"


@pytest.mark.parametrize("backend", ["torch:cpu", "native"])
def test_the_other_built_in_backends_conform(backend):
    done = python("-m", "seatrial.testing.conformance", backend, "linear", "softmax:dtype=f16", "add:layout=padded")
    assert done.returncode == 0, done.stdout + done.stderr


def with_call(**methods):
    call = type("Call", (ExampleCall,), methods)

    class Backend(ExampleBackend):
        def prepare(self, task):
            return call(task)

    return Backend


def with_backend(**methods):
    return type("Backend", (ExampleBackend,), methods)


SHARED = {}


def launch_into_shared(self):
    ExampleCall.launch(self)
    SHARED["y"] = self.y


def keep_the_task(self, task):
    ExampleCall.__init__(self, task)
    self.task = task


def time_and_clear(self, calls, cold):
    self.task.inputs[0][:] = 0
    return [1.0] * calls


@pytest.mark.parametrize(
    ("backend", "rule"),
    [
        (with_call(read=lambda self: (self.y,)), "not a copy"),
        (with_call(read=lambda self: (self.y * 2,)), "its result is wrong"),
        (with_call(read=lambda self: (self.y.astype(np.float64),)), "its result is wrong"),
        (with_call(launch=launch_into_shared, read=lambda self: (SHARED["y"].copy(),)), "another Call"),
        (with_call(time=lambda self, calls, cold: [1.0]), "one time for each call"),
        (with_call(refill=lambda self, inputs: True), "earlier result"),
        (with_call(__init__=keep_the_task, time=time_and_clear), "changed the Task's inputs"),
        (with_call(launch=lambda self: 1 / 0), "ZeroDivisionError"),
        (with_backend(require=lambda self, case: None), "must raise Unsupported"),
        (with_backend(__init__=seatrial.Backend.__init__), "mistyped device"),
        (with_backend(describe=lambda self: seatrial.Device(name="x", kind="fpga", api="y")), "the kind 'fpga'"),
        (with_backend(ops=lambda self: ["linear", "matmul"]), "'matmul', which is no op"),
        (with_backend(__init__=lambda self, context: 1 / 0), "it cannot start"),
        (with_backend(healthy=lambda self: False), "healthy"),
    ],
)
def test_a_broken_rule_is_named(backend, rule):
    with pytest.raises(AssertionError, match=rule):
        assert_conforms(backend, ["linear"])


def test_a_backend_that_runs_nothing_does_not_conform():
    assert broken_rules(ExampleBackend, ["softmax"]) == ["no case ran to its end: name some that the backend supports"]


def test_a_mistyped_backend_is_bad_usage(capsys):
    assert main(["numpi"]) == main(["numpy,threads=2"]) == 2
    assert "Did you mean 'numpy'" in capsys.readouterr().err
