// The stage and the products of matmul.wgsl in int8, after quantize.wgsl. A unit of k is a block of 32, which takes
// eight packed dot products and three float operations for each result. Weights are widened as they are staged.
// The stage has a plane for each 16 elements of k, padded so that staging has no bank conflicts.
#include "int8.wgsl"
#set X_LOADS = BM * DEPTH // THREADS
#set W_LOADS = BN * DEPTH // THREADS
#set PAD = 4 // DEPTH

var<storage, read> x_codes: array<array<vec4u, 2>>;
var<storage, read> tokens: array<Token>;
var<workgroup> x_stage: array<vec4u, {{ 2 * DEPTH * (BM + PAD) }}>;
var<workgroup> w_stage: array<vec4u, {{ 2 * DEPTH * (BN + PAD) }}>;
// Each block's scale and the sum of its weights.
var<workgroup> w_facts: array<vec2f, {{ DEPTH * (BN + 4 * PAD) }}>;
var<private> x_start: array<u32, {{ X_LOADS }}>;
var<private> w_start: array<u32, {{ W_LOADS }}>;
var<private> x_held: array<array<vec4u, 2>, {{ X_LOADS }}>;
var<private> w_held: array<Block, {{ W_LOADS }}>;
var<private> zero_points: array<f32, {{ TM }}>;

fn units() -> u32 {
    return p.blocks;
}

fn begin(thread: u32, down: u32) {
#for load in range(X_LOADS)
    x_start[{{ load }}] = x_row_of((thread + {{ load * THREADS }}u) / {{ DEPTH }}u) * p.blocks;
#endfor
#for load in range(W_LOADS)
    w_start[{{ load }}] = first_block_of((thread + {{ load * THREADS }}u) / {{ DEPTH }}u);
#endfor
#for i in range(TM)
    zero_points[{{ i }}] = tokens[x_row_of(down + {{ i * DOWN }}u)].zero_point;
#endfor
}

fn request(thread: u32, first: u32) {
    let at = min(first + thread % {{ DEPTH }}u, p.blocks - 1u);
#for load in range(X_LOADS)
    x_held[{{ load }}] = x_codes[x_start[{{ load }}] + at];
#endfor
#for load in range(W_LOADS)
    w_held[{{ load }}] = fetch(w_start[{{ load }}] + at);
#endfor
}

// A block past the end of k gets a scale of zero.
fn stage(thread: u32, first: u32) {
    let unit = thread % {{ DEPTH }}u;
#for load in range(X_LOADS)
    {
        let at = unit * {{ 2 * (BM + PAD) }}u + thread / {{ DEPTH }}u + {{ load * THREADS // DEPTH }}u;
        x_stage[at] = x_held[{{ load }}][0];
        x_stage[at + {{ BM + PAD }}u] = x_held[{{ load }}][1];
    }
#endfor
#for load in range(W_LOADS)
    {
        let column = thread / {{ DEPTH }}u + {{ load * THREADS // DEPTH }}u;
        let low = widen_weights(w_held[{{ load }}].codes.xy);
        let high = widen_weights(w_held[{{ load }}].codes.zw);
        let scale = select(0.0, block_scale(w_held[{{ load }}]), first + unit < p.blocks);
        w_stage[unit * {{ 2 * (BN + PAD) }}u + column] = low;
        w_stage[unit * {{ 2 * (BN + PAD) }}u + column + {{ BN + PAD }}u] = high;
        w_facts[unit * {{ BN + 4 * PAD }}u + column] = vec2f(scale, weight_sum(low, high));
    }
#endfor
}

fn multiply(down: u32, across: u32) {
    for (var unit = 0u; unit < {{ DEPTH }}u; unit++) {
        let x_at = unit * {{ 2 * (BM + PAD) }}u + down;
        let w_at = unit * {{ 2 * (BN + PAD) }}u + across;
#for i in range(TM)
        let x_low{{ i }} = x_stage[x_at + {{ i * DOWN }}u];
        let x_high{{ i }} = x_stage[x_at + {{ i * DOWN + BM + PAD }}u];
#endfor
#for j in range(TN)
        {
            let low = w_stage[w_at + {{ j * ACROSS }}u];
            let high = w_stage[w_at + {{ j * ACROSS + BN + PAD }}u];
            let facts = w_facts[unit * {{ BN + 4 * PAD }}u + across + {{ j * ACROSS }}u];
    #for i in range(TM)
            let product{{ i }} = block_dot(x_low{{ i }}, x_high{{ i }}, low, high) - zero_points[{{ i }}] * facts.y;
            sums[{{ i }}][{{ j }}] = fma(product{{ i }}, facts.x, sums[{{ i }}][{{ j }}]);
    #endfor
        }
#endfor
    }
}

fn row_scale(tile_row: u32) -> f32 {
    return tokens[x_row_of(tile_row)].scale * WEIGHT_UNIT;
}
