// Takes a token's queries, keys and values from their one product to where attention reads them, a pair at a time: it
// turns queries and keys by RoPE, and writes q and the f16 caches.
// Layout: the product is [tokens, heads + 2 * key_heads, d], with the two elements that RoPE turns side by side. `y` is
// q, [tokens, heads, d]. Each cache is [key_heads, length, d], and `turns` is [length, d / 2] of (cos, sin).
// Needs: `heads`, `key_heads`, `pairs` (d / 2) and `length` in Params.

var<storage, read> position: array<u32>;
var<storage, read> turns: array<vec2f>;
#if BIAS
var<storage, read> bias: array<vec2f>;
#endif
var<storage, read_write> y: array<vec2f>;
var<storage, read_write> k: array<u32>;
var<storage, read_write> v: array<u32>;

struct Turn {
    slot: u32,  // in the cache
    by: vec2f,
}

fn turn_of(token: u32, pair: u32) -> Turn {
    let slot = position[0] + token;
    return Turn(slot, turns[slot * p.pairs + pair % p.pairs]);
}

fn biased(pair: u32, value: vec2f) -> vec2f {
    return value{{ " + bias[pair]" if BIAS else "" }};
}

fn place_pair(token: u32, pair: u32, value: vec2f, turn: Turn) {
    let head = pair / p.pairs;
    let within = turn.slot * p.pairs + pair % p.pairs;
    let turned = value * turn.by.x + vec2f(-value.y, value.x) * turn.by.y;
    if head < p.heads {
        y[token * p.heads * p.pairs + pair] = turned;
    } else if head < p.heads + p.key_heads {
        k[(head - p.heads) * p.length * p.pairs + within] = narrow_f16(turned);
    } else {
        v[(head - p.heads - p.key_heads) * p.length * p.pairs + within] = narrow_f16(value);
    }
}
