"""One exported case, loaded into ExecuTorch's runtime."""

import io
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
from executorch.extension.pybindings import portable_lib

from seatrial.backends.base import Call, Task
from seatrial.backends.executorch import modules
from seatrial.backends.tracing import Tracer
from seatrial.core.dtypes import bits_of
from seatrial.core.errors import Unsupported
from seatrial.core.storage import POISON

_LACKING = re.compile(r"Missing operator: .*|Unhandled dtype .*")


@contextmanager
def explained() -> Iterator[None]:
    """The runtime raises only an error's number, and logs its reason to `sys.stderr`. This joins the two."""
    log = _Tee(sys.stderr)
    try:
        with redirect_stderr(log):
            yield
    except RuntimeError as error:
        if lacking := _LACKING.search(log.getvalue()):
            raise Unsupported(f"ExecuTorch's runtime says: {lacking[0]}") from error
        first = next(iter(log.getvalue().splitlines()), None)
        raise RuntimeError(f"{error}: {first}" if first else str(error)) from error


class _Tee(io.StringIO):
    """Passes text on at once, as the process may abort before the call returns."""

    def __init__(self, stream: Any) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text)
        return super().write(text)


class MethodCall(Call):
    def __init__(self, program: bytes, task: Task, phase: Callable[[str], None]) -> None:
        super().__init__()
        self._phase = phase
        self._arguments = task.inputs
        self._positions = modules.input_positions(task.case.op, task.inputs)
        self._holds_weights = bool(modules.weight_bytes(task.case.op, task.inputs))
        self._inputs = [modules.to_torch(task.inputs[index]) for index in self._positions]
        phase("load")
        start = time.perf_counter_ns()
        self._program = program
        self._load(etdump=False)
        self.metrics["load_us"] = (time.perf_counter_ns() - start) / 1e3

    def _load(self, etdump: bool) -> Any:
        self.close()
        with explained():
            # The runtime borrows the bytes, and the method borrows the program.
            self._loaded: Any = portable_lib._load_program_from_buffer(self._program, enable_etdump=etdump)
            self._method: Any = self._loaded.load_method("forward")
        self._method.set_inputs(self._inputs)
        return self._loaded

    def tracer(self) -> Tracer:
        from seatrial.backends.executorch.tracing import EtDumpTracer

        return EtDumpTracer(self._load)

    def launch(self) -> None:
        if "forward_us" in self.metrics:
            self._execute()
            return
        self._phase("forward")
        start = time.perf_counter_ns()
        with explained():
            self._execute()
        self.metrics["forward_us"] = (time.perf_counter_ns() - start) / 1e3

    def _execute(self) -> None:
        # The runtime refuses to run again until the inputs are set again. That passes pointers and copies nothing.
        self._method.set_inputs(self._inputs)
        self._method.execute()

    def read(self) -> tuple[np.ndarray, ...]:
        return tuple(modules.to_numpy(output.contiguous()) for output in self._method.get_outputs(True))

    def poison(self) -> bool:
        for output in self._method.get_outputs(False):
            modules.to_numpy(output).reshape(-1).view(np.uint8).fill(POISON)
        return True

    def changed_inputs(self) -> list[int]:
        return [
            index
            for index, tensor in zip(self._positions, self._inputs, strict=True)
            if not np.array_equal(bits_of(modules.to_numpy(tensor)), bits_of(self._arguments[index]))
        ]

    def refill(self, inputs: tuple[Any, ...]) -> bool:
        if self._holds_weights:
            return False
        self._arguments = inputs
        for index, tensor in zip(self._positions, self._inputs, strict=True):
            tensor.copy_(modules.to_torch(inputs[index]))
        return True

    def close(self) -> None:
        self._method = None
        self._loaded = None
