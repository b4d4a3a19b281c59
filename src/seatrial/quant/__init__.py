"""Weight formats: their sizes, random weights in them, and dequantising."""

import math

import numpy as np

from seatrial.quant import blocks, int4
from seatrial.quant.tensor import Quantized

GROUP_SIZES: dict[str, tuple[int, ...]] = {
    "8da4w": (32, 64, 128, 256),
    "mlx4": (32, 64, 128),
    **{name: (layout.size,) for name, layout in blocks.LAYOUTS.items()},
}


def array_bytes(shape: tuple[int, ...], format: str, group_size: int, itemsize: int) -> list[int]:
    """The size of each array of a quantised tensor. `itemsize` is that of the case's dtype."""
    count = math.prod(shape)
    groups = count // group_size
    if format in blocks.LAYOUTS:
        return [groups * blocks.LAYOUTS[format].fields.itemsize]
    return [count // 2, groups * 4] if format == "8da4w" else [count // 2, groups * itemsize, groups * itemsize]


def dequantize(weights: Quantized) -> np.ndarray:
    """The values that the codes stand for, in float32."""
    decode = blocks.decode if weights.format in blocks.LAYOUTS else int4.decode
    return decode(weights).reshape(weights.shape)


def random_weights(
    rng: np.random.Generator, shape: tuple[int, ...], format: str, group_size: int, dtype: np.dtype, scale: float = 1.0
) -> Quantized:
    """Every code is equally likely and every group has its own scale. The values' spread is about `scale`."""
    if format in blocks.LAYOUTS:
        return blocks.random(rng, shape, format, scale)
    return int4.random(rng, shape, format, group_size, dtype, scale)
