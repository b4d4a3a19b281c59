"""The 4-bit formats with separate scales: 8da4w as torchao defines it, and MLX's affine format."""

import numpy as np

from seatrial.quant.tensor import Quantized

# torchao's floor for a scale: the machine epsilon of float32.
SMALLEST_SCALE = np.float32(2.0**-23)


def pack(codes: np.ndarray) -> np.ndarray:
    """Codes 0 to 15, two to a byte, the even one in the low half."""
    codes = codes.astype(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(data: np.ndarray) -> np.ndarray:
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)


def _grouped(array: np.ndarray, group_size: int) -> np.ndarray:
    return array.astype(np.float32).reshape(*array.shape[:-1], -1, group_size)


def quantize_8da4w(weights: np.ndarray, group_size: int) -> Quantized:
    groups = _grouped(weights, group_size)
    scales = np.maximum(np.abs(groups).max(axis=-1) / np.float32(7.5), SMALLEST_SCALE)
    # Dividing by the scale would round some ties the other way, and give other codes than torchao's.
    codes = np.clip(np.rint(groups * (np.float32(1) / scales)[..., None]), -8, 7)
    return Quantized("8da4w", weights.shape, group_size, pack(codes.reshape(weights.shape) + 8), scales)


def activation_range(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's lower end and scale, in float32."""
    x = x.astype(np.float32)
    low = np.minimum(x.min(axis=-1, keepdims=True), 0)
    high = np.maximum(x.max(axis=-1, keepdims=True), 0)
    return low, np.maximum((high - low) / np.float32(255), SMALLEST_SCALE)


def quantize_activations(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """8da4w's activations: int8 codes as floats, with each token's scale and zero point."""
    low, scale = activation_range(x)
    zero = np.clip(-128 - np.rint(low / scale), -128, 127)
    return np.clip(np.rint(x.astype(np.float32) * (np.float32(1) / scale)) + zero, -128, 127), scale, zero


def decode(weights: Quantized) -> np.ndarray:
    codes = _grouped(unpack(weights.data), weights.group_size)
    scales = weights.scales.astype(np.float32)[..., None]
    if weights.format == "8da4w":
        return (codes - 8) * scales
    return codes * scales + weights.biases.astype(np.float32)[..., None]


def random(
    rng: np.random.Generator, shape: tuple[int, ...], format: str, group_size: int, dtype: np.dtype, scale: float
) -> Quantized:
    data = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    groups = (*shape[:-1], shape[-1] // group_size)
    # Eight significant bits and f16's normal range, so that f16 and bf16 both hold a scale exactly.
    exponent = max(round(np.log2(scale / 4.6)), -13) - rng.integers(0, 2, groups)
    scales = np.ldexp(rng.integers(128, 256, groups) / 128, exponent).astype(np.float32)
    if format == "8da4w":
        return Quantized(format, shape, group_size, data, scales)
    # MLX's quantiser gives scales of either sign.
    scales *= rng.choice(np.array([-1, 1], np.float32), groups)
    biases = -scales * rng.uniform(6.5, 8.5, groups)
    return Quantized(format, shape, group_size, data, scales.astype(dtype), biases.astype(dtype))
