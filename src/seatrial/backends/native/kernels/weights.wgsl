// Reads a weight matrix in any format. weights.py describes the layouts.
//
// `fetch(i)` loads block i of the matrix, counted row after row, and computes nothing, so that it can be issued early.
// A block is BLOCK_OCTS octs, and oct j of it is `decode(block, j) * block_scale(block)`.
#from "macros.wgsl" import element_input, oct_input
// Nothing writes them. With PINNED they are bound as if something might, which limits how a compiler moves the loads.
#set ACCESS = "read_write" if PINNED | default(false) else "read"

#if FORMAT in ("f32", "f16", "bf16")
const BLOCK_OCTS = 1u;
{{ oct_input("codes", FORMAT) }}
alias Block = codes_stored;

fn fetch(at: u32) -> Block {
    return codes[at];
}

fn decode(block: Block, j: u32) -> Oct {
    return codes_widen(block);
}
#else
const BLOCK_OCTS = 4u;
var<storage, {{ ACCESS }}> codes: array<vec4u>;

struct Block {
    codes: vec4u,
    extra: vec4u,
    scale: u32,
    scale_at: u32,
}

// The word's eight 4-bit codes, less `offset`. Each code is left where it is and given the exponent that makes its
// lowest bit worth 1: a mask and a subtraction, where converting an integer is several times slower on most GPUs.
fn nibbles(word: u32, offset: f32) -> Oct {
    let mask = vec4u(0xfu, 0xf0u, 0xf00u, 0xf000u);
    let exponent = vec4u(0x4b000000u, 0x49000000u, 0x47000000u, 0x45000000u);
    let bias = vec4f(0x1p23f, 0x1p19f, 0x1p15f, 0x1p11f) + offset;
    return Oct(
        bitcast<vec4f>((vec4u(word) & mask) | exponent) - bias,
        bitcast<vec4f>((vec4u(word >> 16u) & mask) | exponent) - bias,
    );
}
#endif

#if FORMAT in ("8da4w", "q4_0", "iq4_nl", "q8_0")
{{ element_input("scales", SCALES, ACCESS) }}

fn fetch(at: u32) -> Block {
    let group = at >> p.group_shift;
#if FORMAT == "q8_0"
    return Block(codes[2u * at], codes[2u * at + 1u], scales_word(group), group);
#else
    return Block(codes[at], vec4u(), scales_word(group), group);
#endif
}

fn block_scale(block: Block) -> f32 {
    return scales_of(block.scale, block.scale_at);
}
#else
fn block_scale(block: Block) -> f32 {
    return 1.0;
}
#endif

#if FORMAT in ("8da4w", "q4_0")
fn decode(block: Block, j: u32) -> Oct {
    return nibbles(block.codes[j], 8.0);
}
#elif FORMAT == "iq4_nl"
// ggml's 16 levels, each plus 128, are the bytes of four words.
fn levels(four: u32) -> vec4f {
    let code = vec4u(four) >> vec4u(0u, 4u, 8u, 12u);
    let odd_word = (code & vec4u(4u)) != vec4u();
    let low = select(vec4u(0x3f2d1801u), vec4u(0x766a5d4fu), odd_word);
    let high = select(vec4u(0xa6998d81u), vec4u(0xf1d9c5b5u), odd_word);
    let level = select(low, high, (code & vec4u(8u)) != vec4u()) >> ((code & vec4u(3u)) * 8u);
    return bitcast<vec4f>((level & vec4u(0xffu)) | vec4u(0x4b000000u)) - (0x1p23f + 128.0);
}

fn decode(block: Block, j: u32) -> Oct {
    return Oct(levels(block.codes[j]), levels(block.codes[j] >> 16u));
}
#elif FORMAT == "q8_0"
// As `nibbles`, for signed bytes.
fn bytes(word: u32) -> vec4f {
    let placed = vec4u(word, word, word >> 16u, word >> 16u) & vec4u(0xffu, 0xff00u, 0xffu, 0xff00u);
    let biased = placed ^ vec4u(0x4b000080u, 0x47008000u, 0x4b000080u, 0x47008000u);
    return bitcast<vec4f>(biased) - (vec4f(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f) + 128.0);
}

fn decode(block: Block, j: u32) -> Oct {
    let words = select(block.codes, block.extra, j >= 2u);
    let pair = select(words.xy, words.zw, (j & 1u) == 1u);
    return Oct(bytes(pair.x), bytes(pair.y));
}
#elif FORMAT == "mlx4"
var<storage, read> scales: array<{{ "vec2u" if SCALES == "f32" else "u32" }}>;

fn fetch(at: u32) -> Block {
    return Block(codes[at], vec4u(vec2u(scales[at >> p.group_shift]), 0u, 0u), 0u, 0u);
}

fn decode(block: Block, j: u32) -> Oct {
    let line = {{ "bitcast<vec2f>(block.extra.xy)" if SCALES == "f32" else "widen_" ~ SCALES ~ "(block.extra.x)" }};
    return add_scaled(nibbles(block.codes[j], 0.0), line.x, splat(line.y));
}
#elif FORMAT == "q4_k"
var<storage, read> scales: array<vec4u>;

fn fetch(at: u32) -> Block {
    return Block(codes[at], scales[at >> 3u], 0u, at & 7u);
}

// The header holds two f16 factors, then a 6-bit scale and minimum for each of eight blocks.
fn decode(block: Block, j: u32) -> Oct {
    let bytes = block.extra.yzw >> vec3u((block.scale_at & 3u) * 8u);
    let early = bytes.xy & vec2u(63u);
    let late = (vec2u(bytes.z, bytes.z >> 4u) & vec2u(15u)) | ((bytes.xy >> vec2u(2u)) & vec2u(48u));
    let line = vec2f(select(early, late, block.scale_at >= 4u)) * widen_f16(block.extra.x);
    return add_scaled(nibbles(block.codes[j], 0.0), line.x, splat(-line.y));
}
#elif FORMAT == "q6_k"
var<storage, read> scales: array<u32>;

fn fetch(at: u32) -> Block {
    let header = (at >> 3u) * 21u;
    let own = at & 7u;
    let top_bits = vec2u(scales[header + 2u * own], scales[header + 2u * own + 1u]);
    return Block(codes[at], vec4u(top_bits, scales[header + 16u + (own >> 1u)], 0u), scales[header + 20u], own);
}

// Four codes less 32, as `nibbles` does it. The two parts of a code are joined as integers: NVIDIA's compiler
// reorders float additions, which would lose their low bits against the biases.
fn six_bits(low: u32, top: u32) -> vec4f {
    let spread = vec4u(top << 4u, top << 6u, top << 8u, top << 10u) & vec4u(0x30u, 0x300u, 0x3000u, 0x30000u);
    let placed = (vec4u(low) & vec4u(0xfu, 0xf0u, 0xf00u, 0xf000u)) | spread;
    let exponent = vec4u(0x4b000000u, 0x49000000u, 0x47000000u, 0x45000000u);
    return bitcast<vec4f>(placed | exponent) - (vec4f(0x1p23f, 0x1p19f, 0x1p15f, 0x1p11f) + 32.0);
}

fn decode(block: Block, j: u32) -> Oct {
    let top = select(block.extra.x, block.extra.y, j >= 2u) >> ((j & 1u) * 16u);
    let sub_scale = extractBits(bitcast<i32>(block.extra.z), (block.scale_at & 1u) * 16u + (j >> 1u) * 8u, 8u);
    let code = Oct(six_bits(block.codes[j], top), six_bits(block.codes[j] >> 16u, top >> 8u));
    return code * (widen_f16(block.scale).x * f32(sub_scale));
}
#endif

fn dequantize(block: Block, j: u32) -> Oct {
    return decode(block, j){{ " * block_scale(block)" if FORMAT in ("8da4w", "q4_0", "iq4_nl", "q8_0") else "" }};
}
