"""A device profile: the limits and features of one device, as a versioned TOML file."""

from pathlib import Path

import msgspec

from seatrial.core.errors import UsageError, unknown_name
from seatrial.core.text import read_versioned_toml

FORMAT = 1
_BUILT_IN = Path(__file__).parent / "profiles"


class Profile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A limit or feature that is left out is unknown."""

    format: int = FORMAT
    name: str
    device: str
    api: str
    limits: dict[str, int] = {}
    """`buffer_bytes`, `binding_bytes`, `working_set_bytes`, `workgroup_memory_bytes`, `workgroup_threads`, ..."""
    features: dict[str, bool] = {}
    """`f16`, `bf16`, `subgroups`, `subgroup_matrix`, `packed_dot`, `timestamps`, ..."""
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
    return read_versioned_toml(path, Profile, FORMAT, "profile")
