"""Seatrial's public API. Every module and name that is not exported here is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from seatrial.backends.base import Backend, Call, Device, Task
    from seatrial.backends.declare import kernel
    from seatrial.core.arithmetic import Arithmetic
    from seatrial.core.errors import Unsupported
    from seatrial.quant.tensor import Quantized

__all__ = ["Arithmetic", "Backend", "Call", "Device", "Quantized", "Task", "Unsupported", "kernel"]

# Names load on first use, so that `seatrial --help` does not wait for NumPy.
_HOMES = {
    "Arithmetic": "core.arithmetic",
    "Backend": "backends.base",
    "Call": "backends.base",
    "Device": "backends.base",
    "Quantized": "quant.tensor",
    "Task": "backends.base",
    "Unsupported": "core.errors",
    "kernel": "backends.declare",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seatrial' has no attribute {name!r}")
    return getattr(import_module(f"seatrial.{_HOMES[name]}"), name)
