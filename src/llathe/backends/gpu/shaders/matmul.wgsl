// A matrix times many tokens, which is bound by arithmetic. A workgroup takes 128 rows by 64
// tokens, and unpacks a run of each into its memory. A thread keeps a quad by 8 tokens in
// registers, for 128 multiply-adds from 12 loads.
# include "linear.wgsl"

const WIDTH = {{ TILE_ROWS // 4 }}u;
const HEIGHT = {{ TILE_TOKENS }}u;
# set tokens = range(TILE_TOKENS // 8)

// Neighbouring threads touch neighbouring quads, or all the same token: no bank conflicts.
var<workgroup> tile_w: array<array<vec4f, WIDTH>, 32>;
var<workgroup> tile_x: array<array<vec4f, 8>, HEIGHT>;

@compute @workgroup_size(8 * WIDTH)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let lane = thread % WIDTH;
    let team = thread / WIDTH;
    let quad = id.y * WIDTH + lane;
    let loaded = min(quad, given.quads - 1);
    let last_token = count(given.tokens) - 1;
# for t in tokens
    var total{{ t }} = vec4f();
# endfor

    for (var first_run = 0u; first_run < given.runs; first_run += slice_runs()) {
# for t in tokens
        var sum{{ t }} = vec4f();
# endfor
        for (var run = first_run; run < min(first_run + slice_runs(), given.runs); run++) {
            let unpacked = weights_of(loaded, run, team, scales_of(loaded, run, team));
# for column in range(4)
            tile_w[4 * team + {{ column }}][lane] = unpacked[{{ column }}];
# endfor
# for first in range(0, TILE_TOKENS, TILE_ROWS // 4)
            {
                let token = {{ first }} + thread / 8;
                let start = row_start(given.x, min(id.x * HEIGHT + token, last_token)) / 4;
                tile_x[token][thread % 8] = x[start + 8 * run + thread % 8];
            }
# endfor
            workgroupBarrier();
            for (var group = 0u; group < 8; group++) {
                let w = mat4x4f(
                    tile_w[4 * group][lane], tile_w[4 * group + 1][lane],
                    tile_w[4 * group + 2][lane], tile_w[4 * group + 3][lane],
                );
# for t in tokens
                sum{{ t }} = multiply_add(w, tile_x[{{ 8 * t }} + team][group], sum{{ t }});
# endfor
            }
            workgroupBarrier();
        }
# for t in tokens
        total{{ t }} += sum{{ t }};
# endfor
    }

    var totals = array({% for t in tokens %}total{{ t }}, {% endfor %});
    for (var t = 0u; t < HEIGHT / 8; t++) {
        store(id.x * HEIGHT + 8 * t + team, quad, totals[t]);
    }
}
