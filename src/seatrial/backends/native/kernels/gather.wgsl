// y[i] = table[ids[i]], dequantised. Where the table is split, each part serves the ids that fall in it.
// Tiling: a thread for each oct of y. Layout: tensor.py and weights.py. Needs: nothing.
#from "macros.wgsl" import output
#include "common.wgsl"
#include "weights.wgsl"

struct Params {
    workgroups: u32,
    items: u32,
    octs: u32,
    blocks: u32,
    group_shift: u32,
    first_row: u32,
    rows: u32,
}

var<storage, read> ids: array<u32>;
{{ output("y", Y, 8) }}

@compute @workgroup_size({{ THREADS }})
fn main(place: Place) {
    let item = workgroup_index(place) * {{ THREADS }}u + place.thread;
    if item >= p.items {
        return;
    }
    let row = ids[item / p.octs] - p.first_row;
    let at = item % p.octs;
    if row < p.rows {
        y_store(item, dequantize(fetch(row * p.blocks + at / BLOCK_OCTS), at % BLOCK_OCTS));
    }
}
