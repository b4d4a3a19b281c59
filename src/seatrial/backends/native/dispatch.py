"""Binds a kernel to its buffers and sizes, and sends lists of such dispatches to the queue."""

import copy
import ctypes
from collections.abc import Iterable, Mapping
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import ffi, lib_path

from seatrial.backends.native.gpu import Buffer, Gpu
from seatrial.backends.native.shader import Shader, ceil_div, with_fixed_sizes
from seatrial.core.errors import Unsupported

# Recording is most of the host's time in decoding. ctypes, keeping the GIL, takes half the time of wgpu's own cffi.
_LIBRARY = ctypes.PyDLL(lib_path)


def _pass_call(name: str) -> Any:
    function = getattr(_LIBRARY, f"wgpuComputePassEncoder{name}")
    function.restype = None
    return function


_set_pipeline, _set_group, _set_immediates, _dispatch = map(
    _pass_call, ("SetPipeline", "SetBindGroup", "SetImmediates", "DispatchWorkgroups")
)


def _pointer(wgpu_object: Any) -> Any:
    return ctypes.c_void_p.from_param(int(ffi.cast("uintptr_t", wgpu_object._internal)))


def fold(workgroups: int, limit: int) -> tuple[int, int, int]:
    """A grid of at least that many workgroups with no side over `limit`. Kernels skip the few that are extra."""
    if workgroups > min(limit**3, 1 << 31):
        raise Unsupported(f"the grid needs {workgroups:,} workgroups, more than the device can launch.")
    depth = max(ceil_div(workgroups, limit * limit), 1)
    height = max(ceil_div(workgroups, limit * depth), 1)
    return ceil_div(workgroups, height * depth), height, depth


class Dispatch:
    """One launch, ready to be recorded any number of times. It keeps its buffers alive."""

    label = ""
    """Its role in a model, for traces."""

    def __init__(
        self, gpu: Gpu, shader: Shader, workgroups: int, buffers: Mapping[str, Buffer], **params: float
    ) -> None:
        self.buffers = {name: buffers[name] for name in shader.buffers}
        self.grid = fold(workgroups, gpu.capabilities.limits["workgroups_per_dimension"])
        self._params = shader.pack({"workgroups": workgroups, **params})
        self._bind(gpu, shader)

    def _bind(self, gpu: Gpu, shader: Shader) -> None:
        self.shader = shader
        self._pipeline = gpu.pipeline(shader)
        resources = [buffer.binding for buffer in self.buffers.values()]
        if shader.has_uniform:
            uniform = gpu.device.create_buffer_with_data(data=self._params, usage=wgpu.BufferUsage.UNIFORM)
            resources.append({"buffer": uniform})
        entries = [{"binding": index, "resource": resource} for index, resource in enumerate(resources)]
        self._group = gpu.device.create_bind_group(layout=self._pipeline.layout, entries=entries)
        immediates = (self._params, ctypes.c_size_t(len(self._params))) if shader.immediate_bytes else None
        self.launch = _pointer(self._pipeline.handle), _pointer(self._group), immediates, *self.grid

    def fixed_shader(self) -> Shader:
        return with_fixed_sizes(self.shader, self._params, self.grid[1:] != (1, 1))

    def with_fixed_sizes(self, gpu: Gpu) -> "Dispatch":
        """The same launch through a pipeline of its own, which has the sizes as constants."""
        fixed = copy.copy(self)
        fixed._bind(gpu, self.fixed_shader())
        return fixed

    def on(self, gpu: Gpu, others: Mapping[Buffer, Buffer]) -> "Dispatch":
        """The same launch with some of its buffers replaced."""
        moved = copy.copy(self)
        moved.buffers = {name: others.get(buffer, buffer) for name, buffer in self.buffers.items()}
        moved._bind(gpu, self.shader)
        return moved


def record(compute_pass: Any, dispatches: Iterable[Dispatch]) -> None:
    """Calls wgpu's C library directly. Errors surface when the encoder ends."""
    handle = _pointer(compute_pass)
    for dispatch in dispatches:
        pipeline, group, immediates, x, y, z = dispatch.launch
        _set_pipeline(handle, pipeline)
        # The count of dynamic offsets is a size_t, which None fills with zeros as it does their pointer.
        _set_group(handle, 0, group, None, None)
        if immediates:
            _set_immediates(handle, 0, *immediates)
        _dispatch(handle, x, y, z)


def record_pass(encoder: Any, dispatches: Iterable[Dispatch], timestamps: Mapping[str, Any] | None = None) -> None:
    """wgpu puts a barrier between two dispatches of a pass wherever one writes a buffer that the other uses."""
    compute_pass = encoder.begin_compute_pass(timestamp_writes=timestamps)
    record(compute_pass, dispatches)
    compute_pass.end()


def submit(gpu: Gpu, dispatches: Iterable[Dispatch]) -> None:
    """Returns without waiting."""
    encoder = gpu.device.create_command_encoder()
    (gpu.recorder or record_pass)(encoder, dispatches)
    gpu.device.queue.submit([encoder.finish()])
