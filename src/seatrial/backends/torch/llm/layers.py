"""A model's matrices as PyTorch modules: plain, through torchao, or through PyTorch's own 4-bit kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.backends.grouped_codes import Codes
from seatrial.models.model import GROUP_SIZE

# int4mm.cu works on tiles of 16 columns, 2, 4 or 8 at a time. The kernels want rows in eights, sixteens or 32s.
_TILE_WIDTH, _INNER_TILES, _ROW_MULTIPLE = 16, (8, 4, 2), 32


def tensor_of(array: np.ndarray) -> Tensor:
    """The same memory. NumPy's bf16 is unknown to PyTorch."""
    array = np.require(array, requirements=["C", "W"])
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def torchao_weight(values: Tensor, scales: Tensor, bits: int, quantises_activations: bool) -> Tensor:
    """The tensor that torchao's `quantize_` would make, holding these codes and scales unchanged."""
    from torchao.quantization import IntxUnpackedToInt8Tensor

    zeros = torch.zeros_like(scales, dtype=torch.int8)
    activations = "int8_asym_per_token" if quantises_activations else None
    target = getattr(torch, f"int{bits}")
    return IntxUnpackedToInt8Tensor(values, scales, zeros, target, (1, GROUP_SIZE), scales.dtype, activations)


class CodedEmbedding(nn.Module):
    """Dequantises the rows that are asked for, where torchao would dequantise the whole table for each token."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.values, self.scales = nn.Buffer(values), nn.Buffer(scales)

    def forward(self, ids: Tensor) -> Tensor:
        return (self.values[ids].unflatten(-1, (-1, GROUP_SIZE)) * self.scales[ids].unsqueeze(-1)).flatten(-2)


class Int4Linear(nn.Module):
    """`_weight_int4pack_mm`, the kernel behind torchao's 4-bit weights with float activations."""

    def __init__(self, codes: Codes, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._rows, width = codes.values.shape
        padding = ((0, -self._rows % _ROW_MULTIPLE), (0, 0))
        unsigned = torch.from_numpy(np.pad(codes.unsigned(), padding))
        tiles = next(count for count in _INNER_TILES if width % (count * _TILE_WIDTH) == 0)
        self._on_cpu = device.type == "cpu"
        if self._on_cpu:
            packed = torch._convert_weight_to_int4pack_for_cpu(unsigned.int(), tiles)
        else:
            packed = torch._convert_weight_to_int4pack((unsigned[:, ::2] << 4 | unsigned[:, 1::2]).to(device), tiles)
        # The kernel computes (code - 8) * scale + zero.
        scales = torch.from_numpy(np.pad(codes.scales, padding)).T
        self.packed = nn.Buffer(packed)
        self.scales_and_zeros = nn.Buffer(torch.stack([scales, torch.zeros_like(scales)], dim=-1).to(device, dtype))
        self.bias: Any = None

    def forward(self, x: Tensor) -> Tensor:
        multiply = torch._weight_int4pack_mm_for_cpu if self._on_cpu else torch._weight_int4pack_mm
        y = multiply(x.flatten(0, -2).contiguous(), self.packed, GROUP_SIZE, self.scales_and_zeros)
        y = y[:, : self._rows].unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias
