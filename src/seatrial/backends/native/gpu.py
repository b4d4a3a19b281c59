"""An open device: its memory, its pipelines and its queue."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api, ffi, lib

from seatrial.backends import host
from seatrial.backends.native.adapters import is_software
from seatrial.backends.native.capabilities import WGPU_LIMITS, Capabilities
from seatrial.backends.native.shader import Shader, ceil_div
from seatrial.core.errors import TooLarge
from seatrial.core.profile import Profile
from seatrial.core.storage import GUARD_BYTES, POISON

WGPU_FEATURES = {
    "f16": "shader-f16",
    "subgroups": "subgroup",
    "timestamps": "timestamp-query",
    "immediates": "immediates",
}
_FINER_TIMESTAMPS = ("timestamp-query-inside-passes", "timestamp-query-inside-encoders")
_USAGE = wgpu.BufferUsage
_TRANSFER_BYTES = 16 << 20
"""Transfers go in pieces of this size, so that their staging stays within the block that wgpu starts with."""
_BINDING_ALIGNMENT = 256


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _allocate(gpu: "Gpu", size_bytes: int, what: str) -> Any:
    try:
        return gpu.device.create_buffer(size=size_bytes, usage=_USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST)
    except wgpu.GPUError as error:
        if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in str(error).lower():
            raise MemoryError(f"the device has no room for the {size_bytes:,} bytes of {what}") from error
        raise


class Arena:
    """One allocation for up to `count` buffers of `size_bytes` in all, which lives as long as any of them.

    wgpu takes smaller buffers from blocks of 256 MiB, and so may hold that much more than is used. It also tracks an
    arena as one buffer, so a kernel must bind all of its parts with the same access.
    """

    def __init__(self, gpu: "Gpu", size_bytes: int, count: int, what: str) -> None:
        wanted = size_bytes + count * (GUARD_BYTES + _BINDING_ALIGNMENT)
        self._size_bytes = wanted if wanted <= min(gpu.capabilities.limits["buffer_bytes"], 1 << 31) else 0
        self._handle = _allocate(gpu, wanted, what) if self._size_bytes else None
        self._used_bytes = 0

    def take(self, size_bytes: int) -> tuple[Any, int] | None:
        """A wgpu buffer and an offset into it, if there is room."""
        offset = ceil_div(self._used_bytes, _BINDING_ALIGNMENT) * _BINDING_ALIGNMENT
        if offset + size_bytes > self._size_bytes:
            return None
        self._used_bytes = offset + size_bytes
        return self._handle, offset


class Buffer:
    """Device memory that starts as zeros and is freed with its last reference.

    A guard zone of poison follows it inside the same binding. wgpu drops a write past a binding, which would hide it.
    """

    def __init__(self, gpu: "Gpu", size_bytes: int, what: str, arena: Arena | None = None) -> None:
        self.size_bytes = ceil_div(size_bytes, 32) * 32
        total = self.size_bytes + GUARD_BYTES
        gpu.require(total, what)
        self.handle, self.offset = (arena and arena.take(total)) or (_allocate(gpu, total, what), 0)
        self.binding = {"buffer": self.handle, "offset": self.offset, "size": total}
        gpu.account(total)
        weakref.finalize(self, gpu.account, -total)
        gpu.write(self, np.full(GUARD_BYTES, POISON, np.uint8), self.size_bytes)


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any


class Gpu:
    """`capabilities` starts as what the adapter claims. `probes.open_gpu` cuts it down to what works."""

    def __init__(self, adapter: Any, profile: Profile | None = None, validate: bool = False) -> None:
        self.adapter = adapter
        self.validate = validate
        claimed = {name for name, theirs in WGPU_FEATURES.items() if theirs in adapter.features}
        limits = {name: adapter.limits[theirs] for name, theirs in WGPU_LIMITS.items()}
        self.claimed = Capabilities(limits, frozenset(claimed), is_software(adapter))
        self.capabilities = self.claimed
        if self.claimed.software:
            # Half, because the host holds a copy of each tensor too.
            limits = limits | {"working_set_bytes": host.available_bytes() // 2}
            self.capabilities = replace(self.claimed, limits=limits)
        if profile:
            self.capabilities = self.capabilities.narrowed_to(profile)
        wanted = [WGPU_FEATURES[name] for name in self.capabilities.features]
        if "timestamps" in self.capabilities.features:
            wanted += [name for name in _FINER_TIMESTAMPS if name in adapter.features]
        self.device = adapter.request_device_sync(
            required_features=wanted,
            required_limits={theirs: self.capabilities.limits[name] for name, theirs in WGPU_LIMITS.items()},
        )
        self.held_bytes = 0
        self._checks_room = True
        self.recorder: Callable[[Any, Any], None] | None = None
        """While tracing, it records each list of dispatches in place of `record_pass`."""
        self._pipelines: dict[Shader, Pipeline] = {}

    def account(self, change_bytes: int) -> None:
        self.held_bytes += change_bytes

    def require(self, size_bytes: int, what: str) -> None:
        """Refuses a buffer before it is allocated."""
        if size_bytes > self.capabilities.tensor_bytes:
            raise TooLarge(what, size_bytes, self.capabilities.tensor_bytes)
        self.require_room(size_bytes, what)

    def require_room(self, size_bytes: int, what: str) -> None:
        limit = self.capabilities.limits.get("working_set_bytes")
        if self._checks_room and limit is not None and self.held_bytes + size_bytes > limit:
            raise TooLarge(f"the working set with {what}", self.held_bytes + size_bytes, limit, "out_of_memory")

    @contextmanager
    def beyond_working_set(self) -> Iterator[None]:
        """For a few small buffers that are soon freed, and are no part of what is being run."""
        self._checks_room = False
        try:
            yield
        finally:
            self._checks_room = True

    def write(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        raw = _bytes_of(data)
        if raw.size % 4:
            raw = np.pad(raw, (0, -raw.size % 4))
        for start in range(0, raw.size, _TRANSFER_BYTES):
            piece = raw[start : start + _TRANSFER_BYTES]
            self.device.queue.write_buffer(buffer.handle, buffer.offset + offset + start, piece)
            if raw.size > _TRANSFER_BYTES:
                self.wait()

    def poison(self, buffer: Buffer) -> None:
        self.write(buffer, np.full(buffer.size_bytes, POISON, np.uint8))

    def read(self, buffer: Buffer) -> np.ndarray:
        """Its bytes, once all submitted work has ended."""
        data = np.empty(buffer.size_bytes, np.uint8)
        for start in range(0, data.size, _TRANSFER_BYTES):
            piece = data[start : start + _TRANSFER_BYTES]
            piece[:] = self.read_ranges([(buffer.handle, buffer.offset + start, piece.size)])
        return data

    def read_ranges(self, ranges: Sequence[tuple[Any, int, int]]) -> np.ndarray:
        """The bytes of several (wgpu buffer, offset, size), end to end, in one round trip."""
        staging = self.device.create_buffer(size=sum(r[2] for r in ranges), usage=_USAGE.COPY_DST | _USAGE.MAP_READ)
        encoder = self.device.create_command_encoder()
        at = 0
        for handle, offset, size in ranges:
            encoder.copy_buffer_to_buffer(handle, offset, staging, at, size)
            at += size
        self.device.queue.submit([encoder.finish()])
        staging.map_sync("READ_NOSYNC")
        return np.frombuffer(staging.read_mapped(), np.uint8)

    def holds(self, buffer: Buffer, data: np.ndarray) -> bool:
        return np.array_equal(self.read(buffer)[: data.nbytes], _bytes_of(data))

    def guards_intact(self, buffers: Sequence[Buffer]) -> bool:
        zones = [(buffer.handle, buffer.offset + buffer.size_bytes, GUARD_BYTES) for buffer in buffers]
        return bool((self.read_ranges(zones) == POISON).all())

    def wait(self) -> None:
        self.device.queue.submit([])
        self.poll()

    def poll(self) -> None:
        """Blocks until the submitted work has ended."""
        _api.libf.wgpuDevicePoll(self.device._internal, True, ffi.NULL)

    def pipeline(self, shader: Shader) -> Pipeline:
        """Compiles on first use. Raises wgpu.GPUError if the kernel does not load."""
        if shader not in self._pipelines:
            kinds = ["storage" if written else "read-only-storage" for written in shader.buffers.values()]
            layout = self.device.create_bind_group_layout(
                entries=[
                    {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                    for index, kind in enumerate([*kinds, "uniform"] if shader.has_uniform else kinds)
                ]
            )
            handle = self.device.create_compute_pipeline(
                label=shader.template,
                layout=self.device.create_pipeline_layout(
                    bind_group_layouts=[layout], immediate_size=shader.immediate_bytes
                ),
                compute={"module": self._module(shader), "entry_point": "main"},
            )
            self._pipelines[shader] = Pipeline(handle, layout)
        return self._pipelines[shader]

    def _module(self, shader: Shader) -> Any:
        """Without `validate`, it leaves out the index clamps and loop counters that wgpu adds to untrusted code."""
        if self.validate:
            return self.device.create_shader_module(label=shader.template, code=shader.source)
        code = ffi.new("char[]", shader.source.encode())
        source = ffi.new("WGPUShaderSourceWGSL *", {"code": {"data": code, "length": len(code) - 1}})
        source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source.chain)})
        handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(self.device._internal, descriptor, 0)
        return _api.GPUShaderModule(shader.template, handle, self.device)
