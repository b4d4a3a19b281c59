"""The exceptions that have a meaning of their own to a run."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES = 40


class UsageError(Exception):
    """The user's flags or input are at fault. The message is shown alone, and the exit status is 2."""


class Unsupported(Exception):
    """The backend or kernel does not implement this case. Recorded as `unsupported`, which is no failure."""

    def __init__(
        self, *reason: object, metrics: dict[str, float] | None = None, details: dict[str, object] | None = None
    ) -> None:
        super().__init__(*reason)
        self.metrics = metrics or {}
        self.details = details or {}


class NotInstalled(Exception):
    """A runtime or device is absent. The message is one line and says how to get it."""


class DeviceLost(Exception):
    """The device can take no more work from this process. Recorded as a `crash`; a fresh worker goes on."""


class TooLarge(Exception):
    """A case is over a limit, and this was seen before allocating. Recorded as `skipped` with both numbers."""

    def __init__(self, what: str, required_bytes: int, limit_bytes: int, cause: str = "buffer_too_large") -> None:
        super().__init__(f"{what} needs {required_bytes:,} bytes and the limit is {limit_bytes:,}")
        self.required_bytes = required_bytes
        self.limit_bytes = limit_bytes
        self.cause = cause


def unknown_name(what: str, given: str, choices: Iterable[str], near: str | None = None) -> UsageError:
    """The error for a mistyped name, with the nearest valid one. `near` is the name in our own spelling."""
    names = list(choices)
    spelled = {name.lower(): name for name in names}
    nearest = get_close_matches((near or given).lower(), spelled, n=1, cutoff=0.5)
    hint = f" Did you mean {spelled[nearest[0]]!r}?" if nearest else ""
    shown = [*names[:_MOST_CHOICES], "and more"] if len(names) > _MOST_CHOICES else names
    listing = f" Choose from: {', '.join(shown)}." if names else " There is none to choose from."
    return UsageError(f"unknown {what} {given!r}.{hint}{listing}")
