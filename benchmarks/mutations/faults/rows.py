"""Faults in the ops that reduce a row: softmax, the norms and argmax."""

import numpy as np

import seatrial
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32

from .device import GRID_LIMIT, padded, rounded, with_unit_stride


def normalised(e, dtype):
    return (e / e.sum(axis=-1, keepdims=True)).astype(dtype)


def mean(x):
    return x.mean(axis=-1, keepdims=True)


@seatrial.kernel("softmax")
def maximum_starts_at_zero(x):
    """Extreme values: the running maximum starts at 0."""
    return normalised(np.exp(f32(x) - f32(x).max(axis=-1, keepdims=True, initial=0)), x.dtype)


@seatrial.kernel("softmax")
def maximum_of_first_block(x):
    """Extreme values: the maximum is taken over the first 1024 columns alone."""
    return normalised(np.exp(f32(x) - f32(x[:, :1024]).max(axis=-1, keepdims=True)), x.dtype)


@seatrial.kernel("softmax")
def nan_swallowed(x):
    """Extreme values: the exponent is clamped with fmax, which turns NaN into a probability of zero."""
    below = f32(x) - np.fmax.reduce(f32(x), axis=-1, keepdims=True)
    return normalised(np.exp(np.fmax(below, -200)), x.dtype)


@seatrial.kernel("softmax")
def subgroups_of_16(x):
    """Subgroup width: 32 partial sums are kept, and 1024 threads in subgroups of 16 make 64."""
    e = np.exp(f32(x) - f32(x).max(axis=-1, keepdims=True))
    return (e / e[:, np.arange(x.shape[1]) % 1024 < 512].sum(axis=-1, keepdims=True)).astype(x.dtype)


@seatrial.kernel("rms_norm")
def eps_outside_the_root(x, weight, eps):
    """Definition: it divides by `rms + eps`."""
    return (f32(x) / (np.sqrt(mean(np.square(f32(x)))) + eps) * f32(weight)).astype(x.dtype)


@seatrial.kernel("rms_norm", dtypes="bf16")
def eps_fixed(x, weight, eps):
    """Definition: eps is always 1e-5."""
    return right.rms_norm(x, weight, 1e-5)


@seatrial.kernel("rms_norm", dtypes="f16")
def squares_in_f16(x, weight, eps):
    """Extreme values: elements are squared before they are widened."""
    return (f32(x) / np.sqrt(mean(f32(x * x)) + eps) * f32(weight)).astype(x.dtype)


@seatrial.kernel("rms_norm")
def row_in_16_bits(x, weight, eps):
    """Index width: the row is a ushort."""
    return right.rms_norm(x[np.arange(len(x)).astype(np.uint16)], weight, eps)


@seatrial.kernel("layer_norm")
def variance_in_one_pass(x, weight, bias, eps):
    """Precision: the variance is `mean(x^2) - mean(x)^2`, which cancels."""
    z = f32(x)
    variance = np.maximum(mean(z * z) - mean(z) ** 2, 0)
    return ((z - mean(z)) / np.sqrt(variance + eps) * f32(weight) + f32(bias)).astype(x.dtype)


@seatrial.kernel("layer_norm")
def padding_counts_in_variance(x, weight, bias, eps):
    """Tile tail: lanes past the row's end each add `(0 - mean)^2` to the variance."""
    z = f32(x)
    variance = np.square(padded(z, 4) - mean(z)).sum(axis=-1, keepdims=True) / x.shape[1]
    return ((z - mean(z)) / np.sqrt(variance + eps) * f32(weight) + f32(bias)).astype(x.dtype)


@seatrial.kernel("layer_norm", dtypes="bf16")
def unbiased_variance(x, weight, bias, eps):
    """Definition: the variance divides by `cols - 1`."""
    centred = f32(x) - mean(f32(x))
    variance = np.square(centred).sum(axis=-1, keepdims=True) / max(x.shape[1] - 1, 1)
    return (centred / np.sqrt(variance + eps) * f32(weight) + f32(bias)).astype(x.dtype)


@seatrial.kernel("layer_norm")
def bias_stride_ignored(x, weight, bias, eps):
    """Layout: the bias is read as if contiguous."""
    return right.layer_norm(x, weight, with_unit_stride(bias), eps)


@seatrial.kernel("argmax")
def index_in_16_bits(x):
    """Index width: the index shares a 32-bit word with the value."""
    return right.argmax(x) & GRID_LIMIT


@seatrial.kernel("argmax")
def floats_compared_as_integers(x):
    """Extreme values: an integer atomic maximum on the bits orders negative values backwards."""
    return np.ascontiguousarray(f32(x)).view(np.int32).argmax(axis=-1).astype(np.int32)


@seatrial.kernel("argmax", dtypes="f32")
def compared_in_f16(x):
    """Precision: candidates are kept in f16 shared memory."""
    return right.argmax(rounded(x, np.float16))


@seatrial.kernel("argmax")
def subgroups_of_64(x):
    """Subgroup width: the shuffle starts at 16, so lanes 32 to 63 of a 64-wide subgroup are never heard."""
    return right.argmax(np.where(np.arange(x.shape[1]) % 64 < 32, f32(x), -np.inf))
