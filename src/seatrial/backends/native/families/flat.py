"""What the kernels with no reduction share: a thread for each item, in workgroups of any size."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from seatrial.backends.native.capabilities import Capabilities
from seatrial.backends.native.dispatch import Dispatch
from seatrial.backends.native.gpu import Buffer, Gpu
from seatrial.backends.native.kernel import Kernel, Variant
from seatrial.backends.native.shader import ceil_div

_THREADS = {"flat-256": 256, "flat-64": 64}


class FlatKernel(Kernel):
    template: ClassVar[str]
    variant_names = tuple(_THREADS)

    @abstractmethod
    def constants(self) -> dict[str, Any]: ...

    def variants(self, device: Capabilities) -> list[Variant]:
        return [
            Variant(name, (device.shader(self.template, THREADS=threads, **self.constants()),))
            for name, threads in _THREADS.items()
        ]

    @staticmethod
    def dispatch(gpu: Gpu, variant: Variant, items: int, buffers: Mapping[str, Buffer], **params: float) -> Dispatch:
        (shader,) = variant.shaders
        return Dispatch(gpu, shader, ceil_div(items, shader["THREADS"]), buffers, items=items, **params)
