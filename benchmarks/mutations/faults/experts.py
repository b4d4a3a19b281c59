"""Faults in routing and in mixtures of experts."""

import numpy as np

import seatrial
from seatrial.backends.numpy import kernels as right
from seatrial.backends.numpy.kernels import f32, product

from .device import padded


def mixed(x, shares, ids, gate, up, down):
    y = np.zeros(x.shape, np.float32)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        hidden = right.swiglu(product(x[tokens], gate[expert]), product(x[tokens], up[expert]))
        y[tokens] += shares[tokens, slots, None] * product(hidden, down[expert])
    return y.astype(x.dtype)


@seatrial.kernel("expert_linear")
def empty_expert_shifts_the_rest(x, w, ids):
    """Empty experts: the batched path numbers its groups without the experts that have no token."""
    groups = np.searchsorted(np.unique(ids), ids) if len(x) >= 32 else ids
    return right.expert_linear(x, w, groups)


@seatrial.kernel("expert_linear")
def expert_id_in_a_byte(x, w, ids):
    """Index width: expert ids are packed into 8 bits."""
    return right.expert_linear(x, w, ids.astype(np.uint8))


@seatrial.kernel("expert_linear")
def row_list_overflows(x, w, ids):
    """Launch limit: the shared list of an expert's rows holds 4096, and later ones are not computed."""
    y = right.expert_linear(x, w, ids)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        y[tokens[4096:], slots[4096:]] = 0
    return y


@seatrial.kernel("expert_linear", formats="8da4w")
def scales_of_first_expert(x, w, ids):
    """Layout: the expert's offset is added to the codes and not to the scales."""
    scales = np.broadcast_to(w.scales[:1], w.scales.shape)
    return right.expert_linear(x, seatrial.Quantized(w.format, w.shape, w.group_size, w.data, scales), ids)


@seatrial.kernel("moe")
def shares_not_renormalised(x, router, gate, up, down, top):
    """Definition: the softmax is over all experts, not the chosen ones."""
    logits = product(x, router)
    ids = right.top_k(logits, top)[1]
    return mixed(x, np.take_along_axis(right.softmax(logits), ids, -1), ids, gate, up, down)


@seatrial.kernel("moe")
def tokens_over_capacity_dropped(x, router, gate, up, down, top):
    """Launch limit: an expert takes twice its even share of tokens, rounded up to 16, and drops the rest."""
    shares, ids = right.top_k(product(x, router), top)
    capacity = -(-2 * ids.size // len(router) // 16) * 16
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        shares[tokens[capacity:], slots[capacity:]] = 0
    return mixed(x, shares, ids, gate, up, down)


@seatrial.kernel("moe", dtypes="f32")
def shares_in_f16(x, router, gate, up, down, top):
    """Precision: the routing weights pass through an f16 buffer."""
    shares, ids = right.top_k(product(x, router), top)
    return mixed(x, f32(shares.astype(np.float16)), ids, gate, up, down)


@seatrial.kernel("top_k")
def ties_picked_twice(logits, k):
    """Ties: each of the k values is looked up again, which finds the first of two equals both times."""
    shares, ids = right.top_k(logits, k)
    values = np.take_along_axis(f32(logits), ids, -1)
    return shares, (f32(logits)[:, None] == values[..., None]).argmax(-1).astype(np.int32)


@seatrial.kernel("top_k")
def sort_padded_with_zeros(logits, k):
    """Tile tail: the sort pads each row to a multiple of 32 with zeros."""
    return right.top_k(padded(logits, 32), k) if logits.shape[1] > 32 else right.top_k(logits, k)


@seatrial.kernel("top_k")
def winners_struck_out_in_place(logits, k):
    """Changed input: each winner is overwritten with minus infinity in the caller's logits."""
    shares, ids = right.top_k(logits, k)
    np.put_along_axis(logits, ids, -np.inf, -1)
    return shares, ids
