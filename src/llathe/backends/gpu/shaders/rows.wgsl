// The operators that take one float at a time, where no matmul could absorb them.
# include "batch.wgsl"

struct Given {
    x: Rows,
    out: Rows,
# if operator in ("add", "multiply")
    other: Rows,
# elif operator == "soft_cap"
    cap: f32,
# endif
    width: u32,
}
var<storage, read> x: array<f32>;
# if operator in ("add", "multiply")
var<storage, read> other: array<f32>;
# endif
var<storage, read_write> out: array<f32>;

@compute @workgroup_size({{ ROW_THREADS }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < given.width {
        let row = {{ "entry(OUTPUTS, id.y)" if operator == "select_rows" else "id.y" }};
        var y = x[row_start(given.x, row) + id.x];
# if operator == "add"
        y += other[row_start(given.other, row) + id.x];
# elif operator == "multiply"
        y *= other[row_start(given.other, row) + id.x];
# elif operator == "soft_cap"
        y = soft_cap(y, given.cap);
# elif operator != "select_rows"
        {{ no_such_operator }}
# endif
        out[row_start(given.out, id.y) + id.x] = y;
    }
}
