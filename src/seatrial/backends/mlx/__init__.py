"""The `mlx` backend's entry point. MLX itself is imported only once it is known to be installed."""

from importlib.util import find_spec

from seatrial.backends.base import Backend, Context
from seatrial.core.errors import NotInstalled


def start(context: Context) -> Backend:
    if find_spec("mlx") is None:
        raise NotInstalled("MLX is not installed: pip install mlx, or on Linux pip install 'mlx[cpu]'")
    from seatrial.backends.mlx.backend import MlxBackend

    return MlxBackend(context)
