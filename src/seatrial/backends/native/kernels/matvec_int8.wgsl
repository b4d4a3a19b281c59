// The activations of matvec.wgsl as int8.
//
// With FUSED_K, each workgroup quantises the token itself while its first weights are on their way, which saves a
// dispatch. That needs FUSED_K bytes of workgroup memory, and k no larger. Otherwise quantize.wgsl has run before.
// NORM needs x in f32.
#from "macros.wgsl" import oct_input, team_reduce
#include "int8.wgsl"

alias XBlock = array<vec4u, 2>;
var<private> token: Token;

#if FUSED_K
#set HELD = ceil_div(FUSED_K // 8, THREADS)
#set PLANE = FUSED_K // 32 + 4
{{ oct_input("x", X) }}
{{ team_reduce("row_range", "vec2u", "max(a, b)", THREADS, THREADS, RANGE_SHUFFLE, once=true) }}
// Plane j holds oct j of every block, so that neighbouring lanes read neighbouring words.
var<workgroup> x_codes: array<vec2u, {{ 4 * PLANE }}>;
var<private> x_held: array<x_stored, {{ HELD }}>;
#set NORMED = NORM | default(false)
#if NORMED
{{ team_reduce("row_squares", "f32", "a + b", THREADS, THREADS, RANGE_SHUFFLE, once=true) }}
var<private> gain_held: array<Oct, {{ HELD }}>;
#endif

fn request_x(row: u32, thread: u32) {
#for h in range(HELD)
    x_held[{{ h }}] = x[row * p.octs + min(thread + {{ h * THREADS }}u, p.octs - 1u)];
    #if NORMED
    gain_held[{{ h }}] = gain[min(thread + {{ h * THREADS }}u, p.octs - 1u)];
    #endif
#endfor
}

fn prepare_x(row: u32, thread: u32) {
#if NORMED
    var squares = 0.0;
    #for h in range(HELD)
    if thread + {{ h * THREADS }}u < p.octs {
        squares = add_oct_dot(x_held[{{ h }}], x_held[{{ h }}], squares);
    }
    x_held[{{ h }}] = gained(x_held[{{ h }}], gain_held[{{ h }}]);
    #endfor
    let factor = norm_factor(row_squares(squares, thread));
#endif
    var range = EMPTY_RANGE;
#for h in range(HELD)
    range = widen_range(range, x_widen(x_held[{{ h }}]));
#endfor
    token = token_of(row_range(range, thread));
#for h in range(HELD)
    if thread + {{ h * THREADS }}u < {{ FUSED_K // 8 }}u {
        let at = thread % 4u * {{ PLANE }}u + thread / 4u + {{ h * THREADS // 4 }}u;
        x_codes[at] = quantize(x_widen(x_held[{{ h }}]), token);
    }
#endfor
#if NORMED
    token.scale *= factor;
#endif
    workgroupBarrier();
}

fn x_block(row: u32, block: u32) -> XBlock {
    return XBlock(
        vec4u(x_codes[block], x_codes[block + {{ PLANE }}u]),
        vec4u(x_codes[block + {{ 2 * PLANE }}u], x_codes[block + {{ 3 * PLANE }}u]),
    );
}
#else
var<storage, read> x_codes: array<XBlock>;
var<storage, read> tokens: array<Token>;

fn request_x(row: u32, thread: u32) {
    token = tokens[row];
}

fn prepare_x(row: u32, thread: u32) {}

fn x_block(row: u32, block: u32) -> XBlock {
    return x_codes[row * p.blocks + block];
}
#endif

fn add_block_dot(xs: XBlock, block: Block, sum: f32) -> f32 {
    let low = widen_weights(block.codes.xy);
    let high = widen_weights(block.codes.zw);
    let product = block_dot(xs[0], xs[1], low, high) - token.zero_point * weight_sum(low, high);
    return fma(product, block_scale(block), sum);
}

fn finish(sums: vec2f) -> vec2f {
    return sums * (token.scale * WEIGHT_UNIT);
}
