// The arithmetic of 8da4w: activations quantised to int8 for each token, and their integer products with int4 weights.
//
// An oct of activations becomes two words, its even elements and then its odd ones, which is the order in which a word
// of weights unpacks. With PACKED_DOT it needs packed dot products, and otherwise nothing.

// Weights are widened to 16 times their code, which takes a mask where the code itself would take a sign extension.
const WEIGHT_UNIT = 0.0625;

struct Token {
    scale: f32,
    zero_point: f32,
}

// A range is the bits of its two ends. As integers they order as their magnitudes do, and a NaN beats every number.
const EMPTY_RANGE = vec2u(0x80000000u, 0u);

fn widen_range(range: vec2u, value: Oct) -> vec2u {
    let below = max(bitcast<vec4u>(value[0]), bitcast<vec4u>(value[1]));
    let above = max(bitcast<vec4i>(value[0]), bitcast<vec4i>(value[1]));
    return vec2u(
        max(range.x, max(max(below.x, below.y), max(below.z, below.w))),
        u32(max(i32(range.y), max(max(above.x, above.y), max(above.z, above.w)))),
    );
}

// WGSL's division may be 2.5 ulp off, which would flip codes. One correction makes it exact where fma is fused.
fn divide(a: f32, b: f32) -> f32 {
    let guess = a / b;
    return guess + fma(-guess, b, a) / b;
}

fn token_of(range: vec2u) -> Token {
    let ends = bitcast<vec2f>(range);
    let span = ends.y - ends.x;
    if (bitcast<u32>(span) & 0x7f800000u) == 0x7f800000u {
        return Token(bitcast<f32>(bitcast<u32>(span) | 0x400000u), 0.0);
    }
    let scale = max(divide(span, 255.0), 0x1p-23f);
    return Token(scale, clamp(-128.0 - round(divide(ends.x, scale)), -128.0, 127.0));
}

// Clamping to whole numbers commutes with rounding. Adding 1.5 * 2^23 then rounds to nearest even and leaves the result
// in the low bits, several times faster than `round`. The rest is one sum modulo 2^32, of codes made unsigned.
fn pack_codes(scaled: vec4f, zero_point: f32) -> u32 {
    let bits = bitcast<vec4u>(clamp(scaled, vec4f(-128.0 - zero_point), vec4f(127.0 - zero_point)) + 0x1.8p23f);
    let offset = (u32(zero_point + 128.0) - 0x4b400000u) * 0x01010101u;
    return (offset + bits.x + (bits.y << 8u) + (bits.z << 16u) + (bits.w << 24u)) ^ 0x80808080u;
}

fn quantize(value: Oct, token: Token) -> vec2u {
    let scaled = value * divide(1.0, token.scale);
    return vec2u(
        pack_codes(vec4f(scaled[0].xz, scaled[1].xz), token.zero_point),
        pack_codes(vec4f(scaled[0].yw, scaled[1].yw), token.zero_point),
    );
}

#if NORM | default(false)
// An RMS norm comes first. Codes do not change with a token's size, so the norm's factor goes into the scale alone.
var<storage, read> gain: array<Oct>;

fn gained(value: Oct, by: Oct) -> Oct {
    return Oct(value[0] * by[0], value[1] * by[1]);
}

fn norm_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(p.octs * 8u) + p.eps);
}
#endif

// Two words of weights as four words of int8, in the order of two quantised octs.
fn widen_weights(words: vec2u) -> vec4u {
    return (vec4u(words.x << 4u, words.x, words.y << 4u, words.y) & vec4u(0xf0f0f0f0u)) ^ vec4u(0x80808080u);
}

fn dot_bytes(a: u32, b: u32) -> i32 {
#if PACKED_DOT
    return dot4I8Packed(a, b);
#else
    let up = vec4u(24u, 16u, 8u, 0u);
    return dot(bitcast<vec4i>(vec4u(a) << up) >> vec4u(24u), bitcast<vec4i>(vec4u(b) << up) >> vec4u(24u));
#endif
}

fn add_byte_dot(a: vec4u, b: vec4u, sum: i32) -> i32 {
    return sum + dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w);
}

// A block's integer product as a float. Summing onto the bits of 1.5 * 2^23 saves the conversion.
fn block_dot(x_low: vec4u, x_high: vec4u, low: vec4u, high: vec4u) -> f32 {
    return bitcast<f32>(add_byte_dot(x_high, high, add_byte_dot(x_low, low, 0x4b400000))) - 0x1.8p23f;
}

// The sum of a block's widened weights. Kernels take the zero point off with it block by block, where every term is a
// whole number below 2^24 and so exact.
fn weight_sum(low: vec4u, high: vec4u) -> f32 {
    return f32(add_byte_dot(high, vec4u(0x01010101u), add_byte_dot(low, vec4u(0x01010101u), 0)));
}
