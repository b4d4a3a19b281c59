"""A registered backend that dies on purpose: `faulty,way=abort,phase=run` does so on the cases with 13 columns."""

import ctypes
import os
import signal
import sys
import time

import numpy as np

import seatrial


def die(way):
    print(f"about to {way}", flush=True)
    if way == "abort":
        os.abort()
    if way == "segfault":
        ctypes.string_at(0)
    if way == "exit":
        os._exit(7)
    if way == "sys_exit":
        sys.exit(0)
    if way == "hang":
        # PyDLL keeps the GIL, as a driver call that never returns may.
        while True:
            ctypes.PyDLL(None).sleep(60)
    if way == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    if way == "memory":
        held = [np.ones(50 << 20, np.uint8) for _ in range(8)]
        time.sleep(60 * bool(held))
    if way == "lost":
        raise seatrial.DeviceLost("the queue is gone")
    raise RuntimeError("it broke")


class FaultyCall(seatrial.Call):
    def __init__(self, backend, task):
        super().__init__()
        self.strike = backend.strike if task.case["cols"] == 13 else lambda phase: None
        self.strike("allocate")
        self.x, self.launched = task.inputs[0], False
        self.claim = "the fake accepted it"

    def launch(self):
        self.strike("run" if self.launched else "compile")
        self.launched = True
        e = np.exp(self.x - self.x.max(-1, keepdims=True))
        self.y = e / e.sum(-1, keepdims=True)

    def read(self):
        self.strike("read")
        return (self.y,)

    def time(self, calls, cold):
        self.strike("measure")
        return super().time(calls, cold)

    def close(self):
        self.strike("free")


class FaultyBackend(seatrial.Backend):
    options = ("way", "phase", "buffer")

    def __init__(self, context):
        super().__init__(context)
        self.strike("start")

    def strike(self, phase):
        if self.context.options.get("phase") == phase:
            die(self.context.options["way"])

    def describe(self):
        limit = int(self.context.options.get("buffer", 0)) or None
        name = self.context.device or "fake"
        return seatrial.Device(name=name, kind="gpu", api="none", buffer_bytes=limit, memory_bytes=1 << 30)

    def devices(self):
        return ["other", "fake"]

    def engine(self, model, context_tokens):
        from seatrial.backends.numpy.llm import NumpyEngine

        class Stalling(NumpyEngine):
            def generate(engine, token, count):
                while self.context.options.get("way") == "babble":
                    yield token
                    time.sleep(0.001)
                yield from super().generate(token, 4)
                self.strike("decode")

        return Stalling(model)

    def prepare(self, task):
        if task.case.op != "softmax":
            raise seatrial.Unsupported("softmax alone")
        return FaultyCall(self, task)
