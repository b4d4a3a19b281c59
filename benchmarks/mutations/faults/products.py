"""Faults in `linear` and `bmm`."""

import numpy as np

import seatrial
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32

from .device import GRID_LIMIT, aligned_down, as_if_contiguous, memory, padded, race, rounded, tiles, truncated

atomic_lost = race(0.05)


@seatrial.kernel("linear", dtypes="f16")
@seatrial.kernel("linear", dtypes="bf16")
def last_k_dropped(x, w):
    """Off by one: the loop over k stops one short."""
    return right.linear(x[:, :-1], w[:, :-1])


@seatrial.kernel("linear", dtypes="f16")
@seatrial.kernel("linear", dtypes="bf16")
def one_output_unwritten(x, w):
    """Unwritten memory: the last element of a zeroed result is never stored."""
    y = right.linear(x, w)
    y[-1, -1] = 0
    return y


@seatrial.kernel("linear")
def split_k_remainder(x, w):
    """Tile tail: a long k is split four ways, and the remainder belongs to no split."""
    k = x.shape[1] // 4 * 4 if x.shape[1] >= 2048 else x.shape[1]
    return right.linear(x[:, :k], w[:, :k])


@seatrial.kernel("linear")
def tail_reads_past_weights(x, w):
    """Out of bounds: the last 8-wide load of w runs past its row, and only x is masked with zeros."""
    w, wide = (w if w.flags.c_contiguous else np.ascontiguousarray(padded(w, 8))), padded(x, 8)
    n, k = w.shape
    return right.linear(wide, memory(w, wide.shape[1] - k)[np.arange(n)[:, None] * k + np.arange(wide.shape[1])])


@seatrial.kernel("linear", dtypes="f32")
def undeclared_tf32(x, w):
    """Precision: float32 products of 64 rows or more go to TF32 matrix units."""
    return right.linear(truncated(x, 11), truncated(w, 11)) if len(x) >= 64 else right.linear(x, w)


@seatrial.kernel("linear", dtypes="f16")
def f16_accumulator(x, w):
    """Precision: the running sum is an f16 fragment, rounded after each tile of k."""
    total = np.zeros((len(x), len(w)), np.float16)
    for tile in tiles(x.shape[1], 64):
        total = (total + right.product(x[:, tile], w[:, tile])).astype(np.float16)
    return total


@seatrial.kernel("linear", dtypes="bf16")
def split_k_partials_in_bf16(x, w):
    """Precision: the two halves of a long k meet in the bf16 result."""
    if x.shape[1] < 1024:
        return right.linear(x, w)
    return np.add(*(right.linear(x[:, half], w[:, half]) for half in tiles(x.shape[1], (x.shape[1] + 1) // 2)))


@seatrial.kernel("linear")
def weight_strides_ignored(x, w):
    """Layout: w is read as if contiguous."""
    return right.linear(x, as_if_contiguous(w))


@seatrial.kernel("linear")
def misaligned_vector_load(x, w):
    """Layout: 16-byte loads of x round their address down."""
    return right.linear(aligned_down(x), w)


@seatrial.kernel("linear")
def split_k_add_not_atomic(x, w):
    """Race: in one call of twenty, a split's share of one element is overwritten."""
    y = right.product(x, w)
    if x.shape[1] >= 512 and atomic_lost():
        y[0, 0] -= right.product(x[:1, :64], w[:1, :64])[0, 0]
    return y.astype(x.dtype)


@seatrial.kernel("linear")
def matvec_column_in_16_bits(x, w):
    """Index width: the one-row kernel keeps its column in a ushort."""
    return right.linear(x, w[np.arange(len(w)).astype(np.uint16)] if len(x) == 1 else w)


@seatrial.kernel("bmm")
def batch_past_grid_limit(a, b):
    """Index width: the batch is the grid's z axis, which ends at 65535."""
    y = right.bmm(a, b)
    y[GRID_LIMIT:] = 0
    return y


@seatrial.kernel("bmm")
def batch_stride_assumed(a, b):
    """Layout: the batch stride is taken for rows times the row stride."""
    if a.strides[0] < a.strides[1]:
        a = as_if_contiguous(a)
    return right.bmm(a, b)


@seatrial.kernel("bmm")
def beta_zero_reads_result(a, b):
    """Unwritten memory: the epilogue computes `ab + 0 * y` on a result that nobody cleared."""
    y = np.empty((*a.shape[:2], b.shape[2]), a.dtype)
    return (f32(a) @ f32(b) + 0 * f32(y)).astype(a.dtype)


@seatrial.kernel("bmm", dtypes="bf16")
def bf16_staged_as_f16(a, b):
    """Extreme values: bf16 tiles are staged in f16 shared memory."""
    return (rounded(f32(a), np.float16) @ rounded(f32(b), np.float16)).astype(a.dtype)
