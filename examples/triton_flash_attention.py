"""Flash attention in Triton, tiled for an H100.

    seatrial preflight examples/triton_flash_attention.py --target sm_90 --target sm_86
    seatrial check --backend examples/triton_flash_attention.py --op sdpa
    seatrial bench --backend examples/triton_flash_attention.py --case sdpa:b=4,h=16,q=4096,d=64/128/256,dtype=bf16

The first needs no GPU, and shows that the tiles for a head of 256 are too large for an RTX 30.
"""

import torch
import triton
import triton.language as tl

import seatrial

# By the padded head size: queries and keys in a tile, warps, and how many tiles of keys are in flight.
TILES = {
    64: (128, 64, 4, 3),
    128: (128, 64, 8, 3),
    256: (128, 64, 8, 2),
}


@triton.jit
def tile(base, strides, rows, row_count, HEAD: tl.constexpr, PADDED: tl.constexpr):
    """The addresses of some rows of one head, and which of them exist."""
    channels = tl.arange(0, PADDED)
    addresses = base + rows[:, None] * strides[2] + channels[None, :] * strides[3]
    return addresses, (rows[:, None] < row_count) & (channels[None, :] < HEAD)


@triton.jit
def load_tile(base, strides, rows, row_count, HEAD: tl.constexpr, PADDED: tl.constexpr):
    addresses, exist = tile(base, strides, rows, row_count, HEAD, PADDED)
    return tl.load(addresses, exist, 0.0)


@triton.jit
def attend(
    q, k, v, mask, out, q_strides, k_strides, v_strides, mask_strides, out_strides, heads, group, queries, keys, scale,
    HEAD: tl.constexpr, PADDED: tl.constexpr, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # The grid has one axis, because the others end at 65535.
    tiles = tl.cdiv(queries, QUERIES)
    first = tl.program_id(0) % tiles * QUERIES
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head = pair // heads, pair % heads
    q += batch * q_strides[0] + head * q_strides[1]
    k += batch * k_strides[0] + head // group * k_strides[1]
    v += batch * v_strides[0] + head // group * v_strides[1]
    out += batch * out_strides[0] + head * out_strides[1]

    rows = first + tl.arange(0, QUERIES)
    query = load_tile(q, q_strides, rows, queries, HEAD, PADDED)
    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, PADDED], tl.float32)

    # A causal mask aligns bottom-right: the last query sees the last key.
    end = tl.minimum(keys, first + QUERIES + keys - queries) if CAUSAL else keys
    for start in range(0, end, KEYS):
        columns = start + tl.arange(0, KEYS)
        scores = tl.dot(query, tl.trans(load_tile(k, k_strides, columns, keys, HEAD, PADDED))) * scale
        seen = columns[None, :] < keys
        if mask is not None:
            offsets = rows[:, None].to(tl.int64) * mask_strides[2] + columns[None, :] * mask_strides[3]
            offsets += batch * mask_strides[0] + head * mask_strides[1]
            scores += tl.load(mask + offsets, seen & (rows[:, None] < queries), 0.0).to(tl.float32)
        if CAUSAL:
            seen = seen & (columns[None, :] <= rows[:, None] + keys - queries)
        scores = tl.where(seen, scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        # A row that has seen no key yet would take infinity from infinity.
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        weights, fade = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        values = load_tile(v, v_strides, columns, keys, HEAD, PADDED)
        result = tl.dot(weights.to(query.dtype), values, result * fade[:, None])

    addresses, exist = tile(out, out_strides, rows, queries, HEAD, PADDED)
    tl.store(addresses, (result / total[:, None]).to(query.dtype), exist)


@seatrial.kernel(
    "sdpa",
    framework="torch",
    device="cuda",
    dtypes=["f16", "bf16"],
    preflight="h=16,q=1024,d=64/128/256,causal=1,dtype=f16",
)
def sdpa(q, k, v, mask, causal, scale):
    batches, heads, queries, head = q.shape
    keys, padded = k.shape[2], max(triton.next_power_of_2(head), 64)
    if padded not in TILES:
        raise seatrial.Unsupported(f"the largest head is {max(TILES)}")
    tile_queries, tile_keys, warps, stages = TILES[padded]
    if mask is not None:
        # The tiles of a mask take shared memory too.
        mask, stages = mask.expand(batches, heads, queries, keys), 2
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    attend[(batches * heads * triton.cdiv(queries, tile_queries),)](
        q, k, v, mask, out, q.stride(), k.stride(), v.stride(), None if mask is None else mask.stride(), out.stride(),
        heads, heads // k.shape[1], queries, keys, scale,
        HEAD=head, PADDED=padded, CAUSAL=causal, QUERIES=tile_queries, KEYS=tile_keys,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
