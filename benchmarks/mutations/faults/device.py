"""What goes wrong on a device, in NumPy: raw pointers, narrow registers, short grids and lost races."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

GRID_LIMIT = 65_535

persistent = {}
"""What a kernel keeps between calls. It is empty when a checker starts."""


def memory(x, extra=0):
    """What a pointer to the first element reaches: as many elements as the tensor has, and `extra` more."""
    return as_strided(x, (x.size + extra,), (x.itemsize,))


def as_if_contiguous(x):
    return memory(x).reshape(x.shape)


def with_unit_stride(x):
    """The outer strides are honoured, and the innermost is taken for 1."""
    return as_strided(x, x.shape, (*x.strides[:-1], x.itemsize))


def aligned_down(x, size_bytes=16):
    """A vector load ignores the low bits of its address."""
    back = x.ctypes.data % size_bytes // x.itemsize
    return as_strided(as_strided(x, (back + 1,), (-x.itemsize,))[back:], x.shape, x.strides)


def rounded(x, dtype):
    return np.asarray(x).astype(dtype).astype(np.float32)


def truncated(x, bits):
    """Float32 values with all but the first `bits` of the significand cleared."""
    return (x.astype(np.float32).view(np.uint32) >> (24 - bits) << (24 - bits)).view(np.float32)


def padded(x, multiple, value=0, axis=-1):
    shape = list(x.shape)
    shape[axis] = -x.shape[axis] % multiple
    return np.concatenate([x, np.full(shape, value, x.dtype)], axis)


def tiles(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


def race(probability):
    """A function that says whether this call loses the race."""
    rng = np.random.default_rng(0)
    return lambda: rng.random() < probability
