// What matvec.wgsl and matmul.wgsl do with their sums. `y_finish(slot, i, value, early)` takes the i-th run of RUN sums
// of a slot. `y_early(slot, i)` loads what else that needs, so that a kernel can ask for it before it has the sums.
//
// With FINISH "residual" it adds that tensor, which is laid out as y. With "gate" the rows of w alternate between a
// gate and what it gates, and y gets their SwiGLU, so it has half as many columns. With "heads" the product is that of
// placement.wgsl. All three need y in f32.
#from "macros.wgsl" import output
#set SUMS = "vec%df" % RUN
#set KIND = FINISH | default("")
#if KIND == "heads"
    #include "placement.wgsl"
alias Early = array<Turn, {{ RUN // 2 }}>;

fn y_early(slot: u32, run: u32) -> Early {
    return Early({{ "turn_of(slot, run)" if RUN == 2 else "turn_of(slot, 2u * run), turn_of(slot, 2u * run + 1u)" }});
}

fn y_finish(slot: u32, run: u32, value: {{ SUMS }}, early: Early) {
    let pair = run * {{ RUN // 2 }}u;
    place_pair(slot, pair, biased(pair, value.xy), early[0]);
    #if RUN == 4
    place_pair(slot, pair + 1u, biased(pair + 1u, value.zw), early[1]);
    #endif
}
#else
    #if KIND == "gate"
var<storage, read_write> y: array<{{ "f32" if RUN == 2 else "vec2f" }}>;
    #else
{{ output("y", Y, RUN) }}
    #endif
    #if KIND == "residual"
var<storage, read> residual: array<{{ SUMS }}>;
    #endif
alias Early = {{ SUMS }};

fn y_at(slot: u32, run: u32) -> u32 {
    return slot * p.y_octs * {{ (16 if KIND == "gate" else 8) // RUN }}u + run;
}

fn y_early(slot: u32, run: u32) -> Early {
    return {{ "residual[y_at(slot, run)]" if KIND == "residual" else "Early()" }};
}

fn y_finish(slot: u32, run: u32, value: {{ SUMS }}, early: Early) {
    #if KIND == "gate"
    let gate = value.{{ "x" if RUN == 2 else "xz" }};
    y[y_at(slot, run)] = gate / (1.0 + exp(-gate)) * value.{{ "y" if RUN == 2 else "yw" }};
    #else
    y_store(y_at(slot, run), value{{ " + early" if KIND else "" }});
    #endif
}
#endif
