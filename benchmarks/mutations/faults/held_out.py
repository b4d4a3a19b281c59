"""Twenty faults that were written once the suite caught all the others, to measure how far it generalises."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

import seatrial
from seatrial import quant
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32
from seatrial.quant import int4

from .attention import per_query_head, scores_of, weighted
from .device import as_if_contiguous, persistent


@seatrial.kernel("linear")
def split_k_counter_not_reset(x, w):
    """Stale state: the arrival counter is left full, so a second call at that shape ends before its last split."""
    key, k = (x.shape, w.shape, x.dtype), x.shape[1]
    if k >= 4096 and persistent.get("counter") == key:
        return right.linear(x[:, : k - k // 8], w[:, : k - k // 8])
    persistent["counter"] = key
    return right.linear(x, w)


@seatrial.kernel("linear")
def swizzle_misses_last_group(x, w):
    """Tile tail: row tiles of 64 are walked in groups of 8, and a short last group reaches only its first columns."""
    y = right.linear(x, w)
    row_tiles, column_tiles = -(-len(x) // 64), -(-len(w) // 64)
    if row_tiles > 8 and row_tiles % 8:
        y[row_tiles // 8 * 512 :, -(-column_tiles * (row_tiles % 8) // 8) * 64 :] = 0
    return y


@seatrial.kernel("quantized_linear")
def seven_rows_run_as_six(x, w):
    """Dispatch: there is a kernel for each batch of 1 to 8 rows, and case 7 launches the one for 6."""
    y = right.linear(x, w)
    if len(x) == 7:
        y[6] = 0
    return y


@seatrial.kernel("quantized_linear", formats="8da4w")
def group_sum_in_16_bits(x, w):
    """Extreme values: a group's sum of activations, which takes off the weights' offset of 8, is a short."""
    codes, scale, zero = int4.quantize_activations(x)
    sums = (codes - zero).astype(np.int32).reshape(len(x), -1, w.group_size).sum(axis=-1)
    lost = f32(sums - sums.astype(np.int16)) @ w.scales.T
    return (((codes - zero) * scale) @ quant.dequantize(w).T + 8 * scale * lost).astype(x.dtype)


@seatrial.kernel("expert_linear")
def full_last_tile_is_empty(x, w, ids):
    """Tile tail: an expert's last tile has `count % 64` rows, which is none when it is full."""
    y = right.expert_linear(x, w, ids)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        if tokens.size % 64 == 0:
            y[tokens[-64:], slots[-64:]] = 0
    return y


@seatrial.kernel("top_k")
def masked_experts_picked_twice(logits, k):
    """Masking: winners are struck out with minus infinity, and win again when only masked experts are left."""
    left, ids = f32(logits).copy(), np.empty((len(logits), k), np.int32)
    for slot in range(k):
        ids[:, slot] = left.argmax(axis=-1)
        left[np.arange(len(left)), ids[:, slot]] = -np.inf
    return right.top_k(logits, k)[0], ids


@seatrial.kernel("sdpa")
def packed_heads_share_a_mask(q, k, v, mask, causal, scale):
    """Masking: decoding packs a group's heads into one tile, and they all get the first one's mask."""
    group = q.shape[1] // k.shape[1]
    if q.shape[2] == 1 and mask is not None and mask.shape[1] > 1:
        mask = mask[:, ::group].repeat(group, axis=1)
    return right.sdpa(q, k, v, mask, causal, scale)


@seatrial.kernel("sdpa")
def causal_block_count_one_short(q, k, v, mask, causal, scale):
    """Off by one: a tile of queries visits `ceil(last key / 64)` blocks, and skips one that opens with its last key."""
    scores, queries = scores_of(q, k, mask, causal, scale), q.shape[2]
    for end in range(64, queries + 64, 64) if causal else ():
        row = min(end, queries) - 1
        last_key = row + k.shape[2] - queries
        if last_key > 0 and last_key % 64 == 0:
            scores[:, :, row, last_key] = -np.inf
    return weighted(right.softmax(scores), q, v)


@seatrial.kernel("sdpa")
def mask_rows_assumed_packed(q, k, v, mask, causal, scale):
    """Layout: the mask's row stride is taken for kv, though it may be a slice of a longer one."""
    return right.sdpa(q, k, v, None if mask is None else as_if_contiguous(mask), causal, scale)


@seatrial.kernel("sdpa", dtypes="f16")
def scores_overflow_before_scaling(q, k, v, mask, causal, scale):
    """Extreme values: `q @ k.T` is clamped to f16's range before the scale is applied."""
    raw = scores_of(q, k, None, False, 1.0)
    scores = scores_of(q, k, mask, causal, scale) + (np.clip(raw, -65_504, 65_504) - raw) * scale
    return weighted(right.softmax(scores), q, v)


@seatrial.kernel("sdpa_backward")
def delta_of_first_128_channels(grad_out, q, k, v, mask, causal, scale):
    """Head size: the row sums of `grad_out * o` cover 128 channels at most."""
    dq, dk, dv = right.sdpa_backward(*map(f32, (grad_out, q, k, v)), mask, causal, scale)
    if q.shape[3] > 128:
        p = right.softmax(scores_of(q, k, mask, causal, scale))
        ds = p * (f32(grad_out) * (p @ per_query_head(v, q)))[..., 128:].sum(axis=-1, keepdims=True) * scale
        dq += ds @ per_query_head(k, q)
        dk += right.grouped(ds.swapaxes(-1, -2) @ f32(q), k.shape[1]).sum(axis=2)
    return tuple(gradient.astype(q.dtype) for gradient in (dq, dk, dv))


@seatrial.kernel("softmax", dtypes=("f16", "bf16"))
def shared_row_sized_by_input(x):
    """Launch limit: a row goes to 48 KB of shared memory if its 16-bit input fits, but it is kept there as floats."""
    if 12_288 < x.shape[1] <= 24_576:
        return np.empty(x.shape, x.dtype)
    return right.softmax(x)


@seatrial.kernel("rms_norm")
def vector_path_ignores_row_stride(x, weight, eps):
    """Layout: rows of a multiple of 8 elements take a vectorised path, which takes them to be adjacent."""
    vectorised = x.shape[1] % 8 == 0 and x.strides[1] == x.itemsize
    return right.rms_norm(as_if_contiguous(x) if vectorised else x, weight, eps)


@seatrial.kernel("argmax")
def masked_row_gives_minus_one(x):
    """Masking: the best index starts at -1, and only a value above minus infinity replaces it."""
    return np.where(f32(x).max(axis=-1) > -np.inf, right.argmax(x), np.int32(-1))


@seatrial.kernel("rope")
def table_cached_by_head_size(x, positions, theta, interleaved):
    """Stale state: the table of frequencies is cached by head size, without theta."""
    return right.rope(x, positions, persistent.setdefault(x.shape[2], theta), interleaved)


@seatrial.kernel("swiglu")
def up_read_with_gate_strides(gate, up):
    """Layout: one row stride serves both inputs."""
    shared = as_strided(up, up.shape, (min(gate.strides[0], up.strides[0]), up.strides[1]))
    return right.swiglu(as_strided(gate, gate.shape, (shared.strides[0], gate.strides[1])), shared)


@seatrial.kernel("add")
def capped_grid_without_loop(a, b):
    """Launch limit: the grid is capped at 4096 blocks of 256 threads, and the kernel has no loop."""
    y = np.ascontiguousarray(a + b)
    y.reshape(-1)[4096 * 256 :] = 0
    return y


@seatrial.kernel("cast", dtypes="f32")
def rounding_carries_out_of_nan(x, to):
    """Extreme values: bf16 is rounded by an integer add, which turns CUDA's NaN, 0x7FFFFFFF, into minus zero."""
    if to != "bf16":
        return right.cast(x, to)
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(right.cast(x[:0], to).dtype)


@seatrial.kernel("cast", dtypes="f32")
def ties_round_away(x, to):
    """Rounding: a tie between two f16 values goes away from zero, not to the even one."""
    bits = x.view(np.uint32)
    return right.cast(np.where(bits & 0x1FFF == 0x1000, bits + 1, bits).view(np.float32) if to == "f16" else x, to)


@seatrial.kernel("cache_write")
def position_zero_taken_for_padding(cache, values, positions):
    """Off by one: padding tokens have position -1, and the test for them is `position <= 0`."""
    real = positions > 0
    return right.cache_write(cache, values[:, real], positions[real])
