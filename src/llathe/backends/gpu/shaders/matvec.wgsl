// A matrix times a few tokens, which is bound by bandwidth. A workgroup takes a panel of 32 rows,
// and a thread one slice of one quad. A run's loads are all in flight at once.
# include "linear.wgsl"
# set subgroups = subgroups and norm
# include "threads.wgsl"
# if norm
#   include "statistics.wgsl"

fn four_at(column: u32) -> vec4f {
    return x[column / 4];
}
# endif

const HEIGHT = {{ tokens }}u;
var<workgroup> slices: array<vec4f, HEIGHT * SLICES * QUADS>;

@compute @workgroup_size(SLICES * QUADS)
fn main(@builtin(workgroup_id) id: vec3u, builtins: Thread) {
    let thread = index_of(builtins);
    let quad = id.y * QUADS + thread % QUADS;
    let first_token = id.x * HEIGHT;
# for t in range(tokens)
    let x{{ t }} = row_start(given.x, min(first_token + {{ t }}, count(given.tokens) - 1));
    var sum{{ t }} = vec4f();
# endfor
# if norm
    let statistics = measure(builtins, x0);
# endif

    let first_run = thread / QUADS * slice_runs();
    for (var run = first_run; run < min(first_run + slice_runs(), given.runs); run++) {
        var scales: Scales;
# for group in range(8)
        {
#   if group == 0 or group == 4 and type.name in ("Q2_K", "Q3_K", "Q6_K")
            scales = scales_of(quad, run, {{ group }});
#   endif
            let w = weights_of(quad, run, {{ group }}, scales);
            let column = 32 * run + {{ 4 * group }};
#   for t in range(tokens)
#     if norm
            sum0 = multiply_add(w, normalized(statistics, x0, column), sum0);
#     else
            sum{{ t }} = multiply_add(w, x[(x{{ t }} + column) / 4], sum{{ t }});
#     endif
#   endfor
        }
# endfor
    }

    // In order, as matmul adds them. A subgroup's tree would round differently.
# for t in range(tokens)
    slices[{{ t }} * SLICES * QUADS + thread] = sum{{ t }};
# endfor
    workgroupBarrier();
    let token = thread / QUADS;
    if token < HEIGHT {
        var total = vec4f();
        for (var slice = 0u; slice < SLICES; slice++) {
            total += slices[(token * SLICES + slice) * QUADS + thread % QUADS];
        }
        store(first_token + token, quad, total);
    }
}
