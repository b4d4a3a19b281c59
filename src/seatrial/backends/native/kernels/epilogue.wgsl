// What matvec.wgsl and matmul.wgsl do with their sums. `y_finish(i, value)` takes the i-th run of RUN sums of a slot.
//
// With FINISH "residual" it adds that tensor, which is laid out as y. With "gate" the rows of w alternate between a
// gate and what it gates, and y gets their SwiGLU, so it has half as many columns. Both need y in f32.
#from "macros.wgsl" import output
#set SUMS = "vec%df" % RUN
#if FINISH | default("") == "gate"
var<storage, read_write> y: array<{{ "f32" if RUN == 2 else "vec2f" }}>;
const RUNS_AN_OCT = {{ 16 // RUN }}u;

fn y_finish(at: u32, value: {{ SUMS }}) {
    let gate = value.{{ "x" if RUN == 2 else "xz" }};
    y[at] = gate / (1.0 + exp(-gate)) * value.{{ "y" if RUN == 2 else "yw" }};
}
#else
{{ output("y", Y, RUN) }}
const RUNS_AN_OCT = {{ 8 // RUN }}u;
    #if FINISH | default("") == "residual"
var<storage, read> residual: array<{{ SUMS }}>;
    #endif

fn y_finish(at: u32, value: {{ SUMS }}) {
    y_store(at, value{{ " + residual[at]" if FINISH | default("") else "" }});
}
#endif
