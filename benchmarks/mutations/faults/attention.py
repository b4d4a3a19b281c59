"""Faults in attention and in its gradients."""

import ml_dtypes
import numpy as np

import seatrial
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32

from .device import GRID_LIMIT, as_if_contiguous, race, rounded, tiles

barrier_missed = race(0.1)


def per_query_head(x, q):
    return f32(x).repeat(q.shape[1] // x.shape[1], axis=1)


def scores_of(q, k, mask, causal, scale):
    scores = f32(q) @ per_query_head(k, q).swapaxes(-1, -2) * scale
    if mask is not None:
        scores += f32(mask)
    if causal:
        scores[..., ~np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], bool)] = -np.inf
    return scores


def weighted(p, q, v):
    return (p @ per_query_head(v, q)).astype(q.dtype)


@seatrial.kernel("sdpa", dtypes="f16")
@seatrial.kernel("sdpa", dtypes="bf16")
def last_key_dropped(q, k, v, mask, causal, scale):
    """Off by one: the loop over keys stops one short."""
    scores = scores_of(q, k, mask, causal, scale)
    scores[..., max(k.shape[2] - 1, 1) :] = -np.inf
    return weighted(right.softmax(scores), q, v)


@seatrial.kernel("sdpa", dtypes="f16")
@seatrial.kernel("sdpa", dtypes="bf16")
def scale_3_percent_off(q, k, v, mask, causal, scale):
    """Definition: the scale is 3% too large."""
    return right.sdpa(q, k, v, mask, causal, scale * 1.03)


@seatrial.kernel("sdpa", dtypes="f16")
@seatrial.kernel("sdpa", dtypes="bf16")
def padding_keys_unmasked(q, k, v, mask, causal, scale):
    """Masking: eight zeroed keys past the end take part in the softmax."""
    scores = np.pad(scores_of(q, k, mask, causal, scale), [(0, 0)] * 3 + [(0, 8)])
    return weighted(right.softmax(scores)[..., :-8], q, v)


@seatrial.kernel("sdpa")
def causal_top_left(q, k, v, mask, causal, scale):
    """Masking: with several queries, the causal diagonal starts at the first key."""
    scores = scores_of(q, k, mask, False, scale)
    if causal and q.shape[2] > 1:
        scores[..., ~np.tri(*scores.shape[2:], dtype=bool)] = -np.inf
    return weighted(right.softmax(scores), q, v)


@seatrial.kernel("sdpa")
def kv_head_by_modulo(q, k, v, mask, causal, scale):
    """Definition: query head i reads key head `i % hkv`."""
    heads = np.arange(q.shape[1]) % k.shape[1]
    return right.sdpa(q, k[:, heads], v[:, heads], mask, causal, scale)


@seatrial.kernel("sdpa")
def head_size_in_sixteens(q, k, v, mask, causal, scale):
    """Head size: past 64 channels, scores are summed in whole steps of 16."""
    d = q.shape[3] // 16 * 16 if q.shape[3] > 64 else q.shape[3]
    return weighted(right.softmax(scores_of(q[..., :d], k[..., :d], mask, causal, scale)), q, v)


@seatrial.kernel("sdpa")
def decode_over_thread_limit(q, k, v, mask, causal, scale):
    """Launch limit: a thread for each channel of each of 4 rows passes the kernel's 896, and nothing runs."""
    dropped = q.shape[2] <= 4 and 4 * q.shape[3] > 896
    return np.empty(q.shape, q.dtype) if dropped else right.sdpa(q, k, v, mask, causal, scale)


@seatrial.kernel("sdpa")
def masked_block_gives_nan(q, k, v, mask, causal, scale):
    """Masking: the online softmax takes `-inf - -inf` when a row's first 128 keys are all masked."""
    scores = scores_of(q, k, mask, causal, scale)
    scores[(scores[..., :128] == -np.inf).all(axis=-1)] = np.nan
    return weighted(right.softmax(scores), q, v)


@seatrial.kernel("sdpa")
def causal_fill_is_finite(q, k, v, mask, causal, scale):
    """Extreme values: future keys get a score of -10,000, not minus infinity."""
    scores = scores_of(q, k, mask, False, scale)
    if causal and q.shape[2] <= k.shape[2]:
        scores[..., ~np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], bool)] = -1e4
        return weighted(right.softmax(scores), q, v)
    return right.sdpa(q, k, v, mask, causal, scale)


@seatrial.kernel("sdpa")
def mask_of_first_head(q, k, v, mask, causal, scale):
    """Masking: the mask's head stride is ignored."""
    return right.sdpa(q, k, v, None if mask is None else mask[:, :1], causal, scale)


@seatrial.kernel("sdpa")
def scale_argument_ignored(q, k, v, mask, causal, scale):
    """Definition: the scale is always `d ** -0.5`."""
    return right.sdpa(q, k, v, mask, causal, q.shape[3] ** -0.5)


@seatrial.kernel("sdpa", dtypes="f16")
def decode_sums_values_in_f16(q, k, v, mask, causal, scale):
    """Precision: decoding keeps its weighted sum of values in f16."""
    if q.shape[2] > 1:
        return right.sdpa(q, k, v, mask, causal, scale)
    p, values = right.softmax(scores_of(q, k, mask, causal, scale)), per_query_head(v, q)
    total = np.zeros(q.shape, np.float16)
    for tile in tiles(k.shape[2], 8):
        total = (total + p[..., tile] @ values[:, :, tile]).astype(np.float16)
    return total


@seatrial.kernel("sdpa", dtypes="bf16")
def scores_stored_in_bf16(q, k, v, mask, causal, scale):
    """Precision: scores are rounded to bf16 before the softmax."""
    return weighted(right.softmax(rounded(scores_of(q, k, mask, causal, scale), ml_dtypes.bfloat16)), q, v)


@seatrial.kernel("sdpa")
def value_strides_ignored(q, k, v, mask, causal, scale):
    """Layout: v is read as if contiguous."""
    return right.sdpa(q, k, as_if_contiguous(v), mask, causal, scale)


@seatrial.kernel("sdpa")
def heads_past_grid_limit(q, k, v, mask, causal, scale):
    """Index width: batch times heads is the grid's y axis, which ends at 65535."""
    o = right.sdpa(q, k, v, mask, causal, scale)
    o.reshape(-1, *o.shape[2:])[GRID_LIMIT:] = 0
    return o


@seatrial.kernel("sdpa")
def value_tile_overwritten_early(q, k, v, mask, causal, scale):
    """Race: in one call of ten, a row of the next tile of v lands before this one is read."""
    if k.shape[2] > 64 and barrier_missed():
        v = v.copy()
        v[-1, -1, 0] = v[-1, -1, 64]
    return right.sdpa(q, k, v, mask, causal, scale)


@seatrial.kernel("sdpa_backward")
def grouped_heads_overwrite(grad_out, q, k, v, mask, causal, scale):
    """Race: the query heads of a group store dk and dv without adding, so the last one wins."""
    group = q.shape[1] // k.shape[1]
    dq, dk, dv = right.sdpa_backward(grad_out, q, per_query_head(k, q), per_query_head(v, q), mask, causal, scale)
    return dq, dk[:, group - 1 :: group], dv[:, group - 1 :: group]


@seatrial.kernel("sdpa_backward")
def mask_forgotten_when_causal(grad_out, q, k, v, mask, causal, scale):
    """Masking: the causal kernel has no mask argument."""
    return right.sdpa_backward(grad_out, q, k, v, None if causal else mask, causal, scale)


@seatrial.kernel("sdpa_backward")
def key_tail_unwritten(grad_out, q, k, v, mask, causal, scale):
    """Tile tail: past 1024 keys, dv is stored in whole tiles of 128."""
    dq, dk, dv = right.sdpa_backward(grad_out, q, k, v, mask, causal, scale)
    dv[:, :, max(k.shape[2] // 128 * 128, 1024) :] = 0
    return dq, dk, dv


@seatrial.kernel("sdpa_backward")
def grad_out_strides_ignored(grad_out, q, k, v, mask, causal, scale):
    """Layout: the incoming gradient is read as if contiguous."""
    return right.sdpa_backward(as_if_contiguous(grad_out), q, k, v, mask, causal, scale)
