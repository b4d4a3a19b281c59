"""Seatrial in a project's own tests. These three names are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seatrial.testing.conformance import assert_conforms, broken_rules
    from seatrial.testing.suite import kernel_tests

__all__ = ["assert_conforms", "broken_rules", "kernel_tests"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, as one module needs pytest and the other is also run as a script.
    if name not in __all__:
        raise AttributeError(f"module 'seatrial.testing' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'suite' if name == 'kernel_tests' else 'conformance'}"), name)
