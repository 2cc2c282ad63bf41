// As much reading, or as many multiply-adds, as a device can do.
struct Given {
    rounds: u32,
    factor: f32,
    codes: u32,
}
var<storage, read> memory: array<vec4f>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
# for chain in range(chains)
#   if kind == "reads"
    var sum{{ chain }} = vec4f();
#   else
    var sum{{ chain }} = {{ "vec4i" if kind == "int8" else "vec4f" }}(4 * ({{ chain }} * 256 + thread) + vec4u(0, 1, 2, 3));
#   endif
# endfor
    for (var repeat = 0u; repeat < given.rounds; repeat++) {
        let start = (id.x * given.rounds + repeat) * {{ chains }} * 256;
# for chain in range(chains)
#   if kind == "reads"
        sum{{ chain }} += memory[start + {{ chain }} * 256 + thread];
#   else
#     for _ in range(depth)
#       if kind == "int8"
        sum{{ chain }} += vec4({% for c in "xyzw" %}dot4I8Packed(u32(sum{{ chain }}.{{ c }}), given.codes), {% endfor %});
#       else
        sum{{ chain }} = fma(sum{{ chain }}, vec4(given.factor), vec4(1.0));
#       endif
#     endfor
#   endif
# endfor
    }
    let total = {% for chain in range(chains) %}sum{{ chain }} + {% endfor %}0;
    out[id.x * 256 + thread] = dot(vec4f(total), vec4(1.0));
}
