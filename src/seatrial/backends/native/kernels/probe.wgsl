// A small test of one feature, named by FEATURE. Each thread turns its word of x into a word of y, and probes.py
// knows what should come out.
// Tiling: one workgroup. Layout: a word a thread. Needs: the feature that it tests.
#if FEATURE == "f16"
enable f16;
#endif

struct Params {
    workgroups: u32,
    count: u32,
}

var<storage, read> x: array<u32>;
var<storage, read_write> y: array<u32>;

@compute @workgroup_size({{ THREADS }})
fn main(
    @builtin(local_invocation_index) thread: u32,
#if FEATURE == "subgroups"
    @builtin(subgroup_size) width: u32,
#endif
) {
    let word = x[thread];
#if FEATURE == "f16"
    let pair = vec2<f16>(f16(word & 31u), f16((word >> 8u) & 31u));
    y[thread] = u32(fma(pair.x, pair.y, 1.0h));
#elif FEATURE == "subgroups"
    // The width in the top byte, and below it the sum over this thread's run of that many threads.
    var sum = word & 0xffffu;
    for (var distance = 1u; distance < min(width, {{ THREADS }}u); distance *= 2u) {
        sum += subgroupShuffleXor(sum, distance);
    }
    y[thread] = (width << 24u) | sum;
#elif FEATURE == "packed_dot"
    y[thread] = bitcast<u32>(dot4I8Packed(word, x[thread ^ 1u]));
#elif FEATURE == "f16_subnormals"
    y[thread] = bitcast<u32>(unpack2x16float(word & 0x3ffu).x);
#elif FEATURE == "long_loops"
    var value = word;
    for (var step = 0u; step < p.count; step++) {
        value = (value ^ step) * 3u;
    }
    y[thread] = value;
#else
    y[thread] = word + p.count;
#endif
}
