"""A device profile: the limits and features of one device, as a versioned TOML file."""

from pathlib import Path

import msgspec

from seatrial.core.errors import UsageError, unknown_name
from seatrial.core.text import read_versioned_toml

FORMAT = 1
LIMITS = (
    *("buffer_bytes", "binding_bytes", "working_set_bytes", "storage_buffers", "subgroup_width"),
    *("workgroup_memory_bytes", "workgroup_threads", "workgroup_size_x", "workgroups_per_dimension"),
    *("workgroup_size_y", "workgroup_size_z", "neural_engine_channels", "neural_engine_side"),
)
FEATURES = (
    *("f16", "bf16", "f16_subnormals", "subgroups", "subgroup_matrix"),
    *("packed_dot", "timestamps", "immediates"),
)
_BUILT_IN = Path(__file__).parent / "profiles"


class Profile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A limit or feature that is left out is unknown."""

    format: int = FORMAT
    name: str
    device: str
    api: str
    limits: dict[str, int] = {}
    """By the names in LIMITS, which docs/profiles.md explains."""
    features: dict[str, bool] = {}
    """By the names in FEATURES."""
    sources: dict[str, str] = {}
    """Where each limit and feature comes from, by its key."""

    def save(self, path: Path) -> None:
        try:
            with path.open("xb") as file:
                file.write(msgspec.toml.encode(self))
        except OSError as error:
            raise UsageError(f"cannot write the profile {path}: {error.strerror}.") from error


def built_in_profiles() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_profile(name_or_path: str) -> Profile:
    names = built_in_profiles()
    path = _BUILT_IN / f"{name_or_path}.toml" if name_or_path in names else Path(name_or_path)
    if not path.is_file():
        raise unknown_name("profile", name_or_path, names)
    profile = read_versioned_toml(path, Profile, FORMAT, "profile")
    # A mistyped key would otherwise count as unknown, and its limit would go unenforced.
    for what, given, known in (("limit", profile.limits, LIMITS), ("feature", profile.features, FEATURES)):
        if mistyped := [key for key in given if key not in known]:
            raise unknown_name(f"{what} in the profile {path},", mistyped[0], known)
    for key, value in profile.limits.items():
        if not 0 < value < 1 << 63 or (key == "subgroup_width" and value & (value - 1)):
            wanted = "a power of two" if key == "subgroup_width" else "a positive 64-bit number"
            raise UsageError(f"the profile {path} gives {key} as {value}, and it must be {wanted}.")
    return profile
