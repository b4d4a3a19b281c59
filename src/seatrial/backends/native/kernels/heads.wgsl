// Takes each token's queries, keys and values from their one product to where attention reads them: it adds their
// BIAS, with NORM gives each query and key head an RMS norm, turns them by RoPE, and writes q and the f16 caches.
// Tiling: a thread for four elements of a head: two neighbours, and the two that RoPE pairs them with.
// Layout: x is [tokens, heads + 2 * key_heads, d], q is [tokens, heads, d], each cache is [key_heads, length, d], and
// `turns` is [length, d / 2] of (cos, sin). `gains` is the queries' and then the keys'. Needs: d a multiple of 8.
#include "common.wgsl"

struct Params {
    workgroups: u32,
    items: u32,
    heads: u32,
    key_heads: u32,
    quads: u32,  // d / 4
    length: u32,
    eps: f32,
}

var<storage, read> x: array<vec2f>;
var<storage, read> position: array<u32>;
var<storage, read> turns: array<vec4f>;
#if BIAS
var<storage, read> bias: array<vec2f>;
#endif
#if NORM
var<storage, read> gains: array<vec2f>;
#endif
var<storage, read_write> q: array<vec2f>;
var<storage, read_write> k: array<u32>;
var<storage, read_write> v: array<u32>;

fn two(token_start: u32, at: u32) -> vec2f {
    return x[token_start + at]{{ " + bias[at]" if BIAS else "" }};
}

@compute @workgroup_size({{ THREADS }})
fn main(place: Place) {
    let item = workgroup_index(place) * {{ THREADS }}u + place.thread;
    if item >= p.items {
        return;
    }
    let all_heads = p.heads + 2u * p.key_heads;
    let quad = item % p.quads;
    let head = item / p.quads % all_heads;
    let token = item / p.quads / all_heads;
    let twos = 2u * p.quads;
    let start = token * all_heads * twos;
    let slot = position[0] + token;
    var low = two(start, head * twos + quad);
    var high = two(start, head * twos + p.quads + quad);

    if head >= p.heads + p.key_heads {
        let at = ((head - p.heads - p.key_heads) * p.length + slot) * twos + quad;
        v[at] = narrow_f16(low);
        v[at + p.quads] = narrow_f16(high);
        return;
    }
#if NORM
    var squares = vec2f();
    for (var at = head * twos; at < (head + 1u) * twos; at++) {
        squares = fma(two(start, at), two(start, at), squares);
    }
    let factor = inverseSqrt((squares.x + squares.y) / f32(2u * twos) + p.eps);
    let gain_at = select(0u, twos, head >= p.heads) + quad;
    low *= gains[gain_at] * factor;
    high *= gains[gain_at + p.quads] * factor;
#endif
    let turn = turns[slot * p.quads + quad];
    let turned_low = low * turn.xz - high * turn.yw;
    let turned_high = high * turn.xz + low * turn.yw;
    if head < p.heads {
        let at = (token * p.heads + head) * twos + quad;
        q[at] = turned_low;
        q[at + p.quads] = turned_high;
    } else {
        let at = ((head - p.heads) * p.length + slot) * twos + quad;
        k[at] = narrow_f16(turned_low);
        k[at + p.quads] = narrow_f16(turned_high);
    }
}
