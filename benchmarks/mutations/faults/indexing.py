"""Faults in `gather` and `cache_write`."""

import numpy as np

import seatrial
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32

from .device import as_if_contiguous, memory


@seatrial.kernel("gather")
def id_in_16_bits(table, ids):
    """Index width: token ids are ushorts."""
    return table[ids.astype(np.uint16)]


@seatrial.kernel("gather")
def one_thread_a_column(table, ids):
    """Launch limit: a workgroup of at most 1024 threads copies a row, with no loop."""
    y = np.empty((len(ids), table.shape[1]), table.dtype)
    y[:, :1024] = table[ids, :1024]
    return y


@seatrial.kernel("gather")
def last_row_clamped_away(table, ids):
    """Off by one: the bounds check clamps ids to `rows - 2`."""
    return table[np.minimum(ids, max(len(table) - 2, 0))]


@seatrial.kernel("cache_write")
def vector_store_overruns(cache, values, positions):
    """Out of bounds: a store of four elements runs past the end of the last head's last position."""
    if cache.flags.c_contiguous and cache.shape[1] - 1 in positions:
        memory(cache, -cache.shape[2] % 4)[cache.size :] = 0
    return right.cache_write(cache, values, positions)


@seatrial.kernel("cache_write")
def written_as_one_run(cache, values, positions):
    """Definition: the tokens are copied as one run from the lowest position."""
    return right.cache_write(cache, values, positions.min() + np.arange(len(positions)))


@seatrial.kernel("cache_write")
def cache_strides_ignored(cache, values, positions):
    """Layout: the cache is written as if contiguous."""
    as_if_contiguous(cache)[:, positions] = values
    return cache


@seatrial.kernel("cache_write")
def blended_not_stored(cache, values, positions):
    """Extreme values: a slot becomes `old * 0 + new`, so stale NaN survives."""
    return right.cache_write(cache, (f32(cache[:, positions]) * 0 + f32(values)).astype(cache.dtype), positions)
