"""MLX times none of its kernels, but on Metal it can write a capture."""

from pathlib import Path

import mlx.core as mx

from seatrial.backends.tracing import Tracer, Work


class MetalTracer(Tracer):
    metal = "MLX"

    def capture(self, work: Work, path: Path) -> None:
        mx.metal.start_capture(str(path))
        try:
            work()
            mx.synchronize()
        finally:
            mx.metal.stop_capture()
