"""Runs a whole model on ExecuTorch: one that Seatrial exports, or a user's own `.pte` file."""

from pathlib import Path
from typing import TYPE_CHECKING

from seatrial.backends.engine import Engine
from seatrial.models.model import Model

if TYPE_CHECKING:
    from seatrial.backends.executorch import ExecuTorchBackend


def open_engine(backend: "ExecuTorchBackend", model: Model, context_tokens: int) -> Engine:
    from seatrial.backends.executorch.llm.engines import ExportedEngine

    return ExportedEngine(backend._name, backend._lowering, model, context_tokens)


def open_program(backend: "ExecuTorchBackend", program: Path, context_tokens: int) -> Engine:
    from seatrial.backends.executorch.llm.engines import ProgramEngine

    return ProgramEngine(backend._name, program, context_tokens)
