"""The kernels that reduce each row: softmax, the norms, argmax and top-k."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from seatrial.backends.native.capabilities import Capabilities
from seatrial.backends.native.dispatch import Dispatch
from seatrial.backends.native.gpu import Buffer, Gpu
from seatrial.backends.native.kernel import Kernel, Sample, Sampler, Variant
from seatrial.backends.native.shader import Shader, ceil_div, power_of_two
from seatrial.backends.native.tensor import Tensor


class Team(NamedTuple):
    threads: int
    lanes: int
    plain: bool = False

    @property
    def name(self) -> str:
        return "team-plain" if self.plain else f"team-{self.lanes}"


TEAMS = (Team(1024, 1024), Team(256, 256), Team(128, 32), Team(64, 8), Team(64, 16, plain=True))
_SAMPLE = (5, 1099)


class RowKernel(Kernel):
    x: Tensor
    variant_names = tuple(team.name for team in TEAMS)

    @abstractmethod
    def shader(self, device: Capabilities, **team: int) -> Shader: ...

    def variants(self, device: Capabilities) -> list[Variant]:
        """The widest team that leaves each lane two octs comes first. On a CPU, a team is best one vector wide."""
        wanted = 8 if device.software else max(self.x.octs // 2, 8)
        variants = []
        for team in sorted(TEAMS, key=lambda team: (team.lanes > wanted and not team.plain, team.plain)):
            shuffle = device.shuffle_width(team.lanes, not team.plain)
            shader = self.shader(device, THREADS=team.threads, LANES=team.lanes, SHUFFLE=shuffle)
            variants.append(Variant(team.name, (shader,), not team.plain and team.lanes <= max(self.x.octs, 8)))
        return variants

    def shape_class(self) -> tuple[Any, ...] | None:
        x = self.x
        return (x.dtype, power_of_two(x.rows), power_of_two(x.cols)) if x.rows * x.cols >= 1 << 19 else None

    def streamed(self) -> list[Buffer]:
        return [self.x.buffer]

    def dispatch(self, gpu: Gpu, variant: Variant, tensors: dict[str, Tensor | None], **params: float) -> Dispatch:
        x, (shader,) = self.x, variant.shaders
        buffers = {name: tensor.buffer for name, tensor in tensors.items() if tensor}
        workgroups = ceil_div(x.rows, shader["THREADS"] // shader["LANES"])
        return Dispatch(gpu, shader, workgroups, buffers, rows=x.rows, cols=x.cols, octs=x.octs, **params)


@dataclass(frozen=True)
class Normalize(RowKernel):
    """Softmax with no `weight`, RMS norm with one, and layer norm with a `bias` too."""

    x: Tensor
    y: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0

    @property
    def name(self) -> str:
        return "layer_norm" if self.bias else "rms_norm" if self.weight else "softmax"

    def shader(self, device: Capabilities, **team: int) -> Shader:
        weight = (self.weight or self.x).dtype
        return device.shader("rows", OP=self.name, X=self.x.dtype, WEIGHT=weight, Y=self.y.dtype, **team)

    def dispatches(self, gpu: Gpu, variant: Variant) -> list[Dispatch]:
        tensors = {"x": self.x, "weight": self.weight, "bias": self.bias, "y": self.y}
        return [self.dispatch(gpu, variant, tensors, eps=self.eps)]

    def sample(self, sampler: Sampler) -> Sample:
        x, values = sampler.random(self.x, *_SAMPLE)
        y = sampler.result(self.y, *_SAMPLE)
        if not self.weight:
            return Normalize(x, y), {y: np.exp(values) / np.exp(values).sum(axis=-1, keepdims=True)}
        weight, gains = sampler.random(self.weight, x.cols)
        if self.bias:
            values = values - values.mean(axis=-1, keepdims=True)
        right = values / np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + 0.25) * gains
        return Normalize(x, y, weight, weight if self.bias else None, 0.25), {y: right + gains if self.bias else right}


@dataclass(frozen=True)
class Largest(RowKernel):
    """`ids` has k entries for each row of `x`, and `values`, which is f32, has what they point at."""

    x: Tensor
    ids: Tensor
    values: Tensor | None = None

    @property
    def name(self) -> str:
        return "top_k" if self.values else "argmax"

    def shader(self, device: Capabilities, **team: int) -> Shader:
        return device.shader("largest", X=self.x.dtype, VALUES=self.values is not None, **team)

    def dispatches(self, gpu: Gpu, variant: Variant) -> list[Dispatch]:
        k = self.ids.rows * self.ids.cols // self.x.rows
        return [self.dispatch(gpu, variant, {"x": self.x, "ids": self.ids, "values": self.values}, k=k)]

    def sample(self, sampler: Sampler) -> Sample:
        x, values = sampler.random(self.x, *_SAMPLE)
        order = np.argsort(-values, axis=-1, kind="stable")[:, :9]
        sample = Largest(x, sampler.result(self.ids, *order.shape))
        if not self.values:
            return sample, {sample.ids: order}
        picked = sampler.result(self.values, *order.shape)
        return replace(sample, values=picked), {sample.ids: order, picked: np.take_along_axis(values, order, -1)}
