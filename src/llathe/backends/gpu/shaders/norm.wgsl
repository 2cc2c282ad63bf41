// A workgroup normalizes a row, or one head of a row.
# include "batch.wgsl"
# include "threads.wgsl"
# include "statistics.wgsl"

struct Given {
    x: Rows,
    out: Rows,
    norm_size: u32,
    epsilon: f32,
}
var<storage, read> x: array<f32>;
var<storage, read_write> out: array<f32>;

// A head need not start at a multiple of four.
fn four_at(column: u32) -> vec4f {
    return vec4(x[column], x[column + 1], x[column + 2], x[column + 3]);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, builtins: Thread) {
    let head = id.x * given.norm_size;
    let start = row_start(given.x, id.y) + head;
    let statistics = measure(builtins, start);
    for (var column = 4 * index_of(builtins); column < given.norm_size; column += 4 * 256) {
        let y = normalized(statistics, start, column);
        for (var i = 0u; i < min(4, given.norm_size - column); i++) {
            out[row_start(given.out, id.y) + head + column + i] = y[i];
        }
    }
}
