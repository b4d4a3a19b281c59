// The activations of matvec.wgsl as floats. Each lane reads them through the cache, once for all its rows.
#from "macros.wgsl" import oct_input
#set OCTS = 1 if FORMAT in ("f32", "f16", "bf16") else 4

{{ oct_input("x", X) }}
alias XBlock = array<Oct, {{ OCTS }}>;

fn request_x(row: u32, thread: u32) {}

fn prepare_x(row: u32, thread: u32) {}

fn x_block(row: u32, block: u32) -> XBlock {
    return XBlock(
#for j in range(OCTS)
        x_oct(row * p.octs + block * BLOCK_OCTS + {{ j }}u),
#endfor
    );
}

fn add_block_dot(xs: XBlock, block: Block, sum: f32) -> f32 {
    var product = 0.0;
#for j in range(OCTS)
    product = add_oct_dot(xs[{{ j }}], decode(block, {{ j }}u), product);
#endfor
    return fma(product, block_scale(block), sum);
}

fn finish(sums: vec2f) -> vec2f {
    return sums;
}
