"""Submits work and reads one word of its result, waiting for that submission alone. It calls wgpu's C library."""

from collections.abc import Iterable
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import _api, ffi, lib

from seatrial.backends.native.gpu import Buffer, Gpu
from seatrial.core.errors import DeviceLost

_WORD_BYTES = 4
_statuses: dict[int, int] = {}


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _on_mapped(status: int, message: Any, ticket: Any, unused: Any) -> None:
    """It outlives every Readback, as wgpu may call it after one has gone."""
    _statuses[int(ffi.cast("uintptr_t", ticket))] = status


class Readback:
    """Holds one result at a time: `encode`, then `submit`, then `read`."""

    def __init__(self, gpu: Gpu) -> None:
        self._device = gpu.device
        self._staging = gpu.device.create_buffer(size=16, usage=wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ)
        self._index = ffi.new("WGPUSubmissionIndex *")
        self._ticket = id(self)
        fields = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _on_mapped}
        self._request = ffi.new("WGPUBufferMapCallbackInfo *", fields | {"userdata1": ffi.cast("void *", self._ticket)})
        self.pending = False

    def encode(self, encoder: Any, source: Buffer) -> None:
        """Adds a copy of the buffer's first word."""
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            encoder._internal, source.handle._internal, 0, self._staging._internal, 0, _WORD_BYTES
        )

    def submit(self, commands: Any) -> None:
        handles = ffi.new("WGPUCommandBuffer[]", [commands._internal])
        self._index[0] = _api.libf.wgpuQueueSubmitForIndex(self._device.queue._internal, 1, handles)
        _statuses.pop(self._ticket, None)
        _api.libf.wgpuBufferMapAsync(self._staging._internal, lib.WGPUMapMode_Read, 0, _WORD_BYTES, self._request[0])
        self.pending = True

    def read(self) -> int:
        while self._ticket not in _statuses:
            _api.libf.wgpuDevicePoll(self._device._internal, True, self._index)
        self.pending = False
        if (status := _statuses.pop(self._ticket)) != lib.WGPUMapAsyncStatus_Success:
            raise DeviceLost(f"the device could not hand over a token (map status {status})")
        word = ffi.cast("uint32_t *", lib.wgpuBufferGetConstMappedRange(self._staging._internal, 0, _WORD_BYTES))[0]
        lib.wgpuBufferUnmap(self._staging._internal)
        return int(word)


def drain(readbacks: Iterable[Readback]) -> None:
    for readback in readbacks:
        if readback.pending:
            readback.read()
