// Looks up rows of a packed matrix, or of one part of it. A thread takes four columns.
# include "batch.wgsl"
# include "weights.wgsl"

struct Given {
    out: Rows,
    indices: u32,
    first_quad: u32,
    quads: u32,
    row_words: u32,
    runs: u32,
    scale: f32,
}
var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size({{ ROW_THREADS }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = entry(given.indices, id.y);
    let quad = row / 4 - given.first_quad;  // Before the part, this wraps around.
    let run = id.x / 8;
    let group = id.x % 8;
    if quad < given.quads && run < given.runs {
        let scales = scales_of(scale_words(quad, run), run, group / 4);
        let rows = transpose(weights_of(code_words(quad, run, group), run, group, scales));
        out[row_start(given.out, id.y) / 4 + id.x] = given.scale * rows[row % 4];
    }
}
