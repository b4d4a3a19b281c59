"""The step of a decoder between its product for q, k and v and its attention: bias, head norms, RoPE and the cache."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seatrial.backends.native.dispatch import Dispatch
from seatrial.backends.native.families.flat import FlatKernel
from seatrial.backends.native.gpu import Gpu
from seatrial.backends.native.kernel import Sample, Sampler, Variant
from seatrial.backends.native.tensor import Tensor


def turns_of(frequencies: np.ndarray, length: int) -> np.ndarray:
    """RoPE's table, from angles in float64."""
    angles = np.outer(np.arange(length), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(length, -1).astype(np.float32)


@dataclass(frozen=True)
class Heads(FlatKernel):
    """kernels/heads.wgsl gives the layouts. `position` holds the first token's place in the cache."""

    x: Tensor
    position: Tensor
    turns: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    gains: Tensor | None = None
    eps: float = 0.0

    name = template = "heads"

    def constants(self) -> dict[str, Any]:
        return {"BIAS": self.bias is not None, "NORM": self.gains is not None}

    def dispatches(self, gpu: Gpu, variant: Variant) -> list[Dispatch]:
        buffers = {name: tensor.buffer for name, tensor in vars(self).items() if isinstance(tensor, Tensor)}
        key_heads, length, d = self.k.shape[-3:]
        params = {"heads": self.q.shape[1], "key_heads": key_heads, "quads": d // 4, "length": length, "eps": self.eps}
        return [self.dispatch(gpu, variant, self.x.rows * self.x.cols // 4, buffers, **params)]

    def sample(self, sampler: Sampler) -> Sample:
        tokens, first, length, d = 3, 5, 9, 40
        x, values = sampler.random(self.x, tokens, 8 * d)
        bias, offsets = sampler.random(self.x, 8 * d)
        gains, factors = sampler.random(self.x, 2, d)
        (k, keys), (v, kept) = (sampler.random(self.k, 2, length, d) for _ in "kv")
        frequencies = 0.7 ** np.arange(d // 2)
        heads = (values + offsets if self.bias else values).reshape(tokens, 8, d)
        turning = heads[:, :6]
        if self.gains:
            turning = turning / np.sqrt(np.square(turning).mean(-1, keepdims=True) + 0.25) * factors[[0] * 4 + [1] * 2]
        angles = np.outer(first + np.arange(tokens), frequencies)[:, None]
        turned = (turning[..., : d // 2] + 1j * turning[..., d // 2 :]) * np.exp(1j * angles)
        right = np.concatenate([turned.real, turned.imag], axis=-1)
        keys[:, first : first + tokens] = right[:, 4:].swapaxes(0, 1)
        kept[:, first : first + tokens] = heads[:, 6:].swapaxes(0, 1)
        position, turns = sampler.tensor(self.position, np.array([first])), turns_of(frequencies, length)
        sample = Heads(x, position, sampler.tensor(self.turns, turns), sampler.result(self.q, tokens, 4, d), k, v)
        sample = replace(sample, bias=self.bias and bias, gains=self.gains and gains, eps=0.25)
        return sample, {sample.q: right[:, :4], k: keys, v: kept}
