"""Faults in activations, arithmetic, casts and RoPE."""

import math

import numpy as np

import seatrial
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32

from .device import GRID_LIMIT, as_if_contiguous, truncated


def turned(x, angle, interleaved):
    half = x.shape[-1] // 2
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    a, b, cos, sin = f32(x[first]), f32(x[second]), np.cos(angle)[:, None], np.sin(angle)[:, None]
    y = np.empty(x.shape, x.dtype)
    y[first], y[second] = a * cos - b * sin, a * sin + b * cos
    return y


@seatrial.kernel("silu")
def sigmoid_overflows(x):
    """Extreme values: the sigmoid is `exp(x) / (1 + exp(x))`."""
    e = np.exp(f32(x))
    return (f32(x) * (e / (1 + e))).astype(x.dtype)


@seatrial.kernel("silu", dtypes="f16")
def odd_element_unwritten(x):
    """Tile tail: elements go in half2 pairs, and an odd last one is left."""
    y = np.empty(x.size, x.dtype)
    y[: x.size // 2 * 2] = right.silu(x).reshape(-1)[: x.size // 2 * 2]
    return y.reshape(x.shape)


@seatrial.kernel("gelu", dtypes="f16")
def always_tanh(x, tanh):
    """Definition: the tanh approximation serves both forms."""
    return right.gelu(x, True)


@seatrial.kernel("gelu")
def fast_tanh_overflows(x, tanh):
    """Extreme values: tanh is `(exp(2z) - 1) / (exp(2z) + 1)`, as fast math has it."""
    if not tanh:
        return right.gelu(x, tanh)
    z = f32(x)
    e = np.exp(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
    return (z * (1 + (e - 1) / (e + 1)) / 2).astype(x.dtype)


@seatrial.kernel("swiglu")
def gate_used_as_scratch(gate, up):
    """Changed input: the activation is written back into the gate."""
    y = right.swiglu(gate, up)
    gate[...] = right.silu(gate)
    return y


@seatrial.kernel("swiglu")
def gate_clamped(gate, up):
    """Extreme values: the gate is clamped to 88 for exp, and the clamped value is used as the factor too."""
    return right.swiglu(np.minimum(f32(gate), 88), up).astype(gate.dtype)


@seatrial.kernel("add")
def broadcast_by_modulo(a, b):
    """Layout: b's index is a's modulo its size, which suits only leading axes."""
    return a + b.reshape(-1)[np.arange(a.size) % b.size].reshape(a.shape)


@seatrial.kernel("add", dtypes="bf16")
def sum_truncated(a, b):
    """Rounding: the float32 sum is shifted right by 16 bits."""
    return truncated(f32(a) + f32(b), 8).astype(a.dtype)


@seatrial.kernel("mul", dtypes="f16")
def subnormals_flushed(a, b):
    """Extreme values: subnormal products become zero, and the kernel does not declare it."""
    y = a * b
    return np.where(np.abs(y) < 2.0**-14, np.float16(0), y)


@seatrial.kernel("mul")
def flat_path_checks_shapes_alone(a, b):
    """Layout: equal shapes take a flat loop, whatever their strides."""
    return as_if_contiguous(a) * as_if_contiguous(b) if a.shape == b.shape else a * b


@seatrial.kernel("mul")
def rows_past_grid_limit(a, b):
    """Index width: rows are the grid's y axis, which ends at 65535."""
    y = a * b
    y[:, GRID_LIMIT:] = 0
    return y


@seatrial.kernel("cast", dtypes="f32")
def bf16_by_truncation(x, to):
    """Rounding: bf16 is the top half of the float."""
    return right.cast(truncated(x, 8) if to == "bf16" else x, to)


@seatrial.kernel("cast")
def f16_saturates(x, to):
    """Extreme values: what overflows f16 becomes 65504."""
    return right.cast(np.clip(f32(x), -65_504, 65_504) if to == "f16" else x, to)


@seatrial.kernel("cast", dtypes="f16")
def subnormals_get_hidden_bit(x, to):
    """Extreme values: the f16 decoder gives subnormals a leading one."""
    z = f32(x)
    return right.cast(np.where((z != 0) & (np.abs(z) < 2.0**-14), np.copysign(2.0**-15 + np.abs(z) / 2, z), z), to)


@seatrial.kernel("rope")
def positions_counted_from_first(x, positions, theta, interleaved):
    """Definition: positions are taken to be consecutive."""
    return right.rope(x, positions[0] + np.arange(len(x)), theta, interleaved)


@seatrial.kernel("rope", dtypes="f16")
def position_in_f16(x, positions, theta, interleaved):
    """Precision: the position is converted to the tensor's dtype, which is exact only to 2048."""
    return right.rope(x, positions.astype(np.float16), theta, interleaved)


@seatrial.kernel("rope")
def position_in_16_bits(x, positions, theta, interleaved):
    """Index width: the position is a short."""
    return right.rope(x, positions.astype(np.int16), theta, interleaved)


@seatrial.kernel("rope")
def frequencies_of_padded_head(x, positions, theta, interleaved):
    """Head size: frequencies use the head size rounded up to a power of two."""
    half = x.shape[-1] // 2
    frequency = f32(theta ** (-np.arange(half) / 2 ** math.ceil(math.log2(half))))
    return turned(x, f32(positions)[:, None] * frequency, interleaved)
