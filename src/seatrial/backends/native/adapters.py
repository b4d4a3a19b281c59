"""Finds the adapters that `native` can run on. OpenGL is never one, and a software adapter comes last."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import ffi
from wgpu.backends.wgpu_native.extras import set_instance_extras

from seatrial.backends.native.type_names import skip_reparsing
from seatrial.core.errors import NotInstalled, unknown_name

_RANK = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_SOFTWARE_NAMES = ("llvmpipe", "swiftshader", "basic render driver")
_INSTALL = (
    "Install your GPU's Vulkan driver, or a software one: scripts/setup-vulkan.sh fetches it, and so does "
    "`apt install mesa-vulkan-drivers`."
)


def _offer_fetched_vulkan() -> None:
    """Adds the driver that scripts/setup-vulkan.sh fetched, unless the user has chosen the drivers."""
    for root in (Path(sys.prefix).parent, *Path(__file__).parents[4:5]):
        prefix = root / ".tools" / "vulkan"
        if manifest := next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"), None):
            os.environ.setdefault("VK_ADD_DRIVER_FILES", str(manifest))
            # Once a loader is in the process, wgpu's own search for that name finds it.
            for loader in ("libvulkan.so.1", prefix / "lib" / "libvulkan.so.1"):
                with suppress(OSError):
                    ctypes.CDLL(str(loader))
                    return


def is_software(adapter: Any) -> bool:
    name = adapter.info["device"].lower()
    return adapter.info["adapter_type"] == "CPU" or any(known in name for known in _SOFTWARE_NAMES)


@cache
def adapters() -> list[Any]:
    """Best first."""
    skip_reparsing(ffi)
    if sys.platform == "linux":
        _offer_fetched_vulkan()
    # This fails if the process has used wgpu already, and then the filter below does the same job.
    with suppress(RuntimeError):
        set_instance_extras(backends=("Vulkan", "Metal", "DX12"))
    found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] in ("Vulkan", "Metal", "D3D12")]
    return sorted(found, key=lambda a: (is_software(a), _RANK.get(a.info["adapter_type"], 2)))


def find_adapter(name: str | None) -> Any:
    """`name` is an index, `gpu`, `software`, an API (`vulkan`, `metal`, `d3d12`) or part of an adapter's name."""
    found = adapters()
    if not found:
        raise NotInstalled(f"There is no Vulkan, Metal or DirectX 12 adapter, and OpenGL is not used. {_INSTALL}")
    if name is None:
        return found[0]
    wanted = name.lower()
    for index, adapter in enumerate(found):
        aliases = (str(index), "software" if is_software(adapter) else "gpu", adapter.info["backend_type"].lower())
        if wanted in aliases or (len(wanted) > 2 and wanted in adapter.info["device"].lower()):
            return adapter
    present = ", ".join(f"{index}: {adapter.info['device']}" for index, adapter in enumerate(found))
    if wanted in ("gpu", "software", "vulkan", "metal", "d3d12") or wanted.isdigit():
        raise NotInstalled(f"There is no adapter {name!r} on this machine, which has {present}.")
    raise unknown_name("adapter", name, ["gpu", "software", *(adapter.info["device"] for adapter in found)])
