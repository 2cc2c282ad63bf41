// What attention and its merge share. A sequence's rows are its tokens times the query heads
// that read one KV head, so grouped queries share their loads. A task is `height` of those rows.
# include "batch.wgsl"

struct Given {
    out: Rows,
    tasks: u32,  // The section that lists them.
    first_head: u32,
    kv_heads: u32,
    pages: u32,
    group: u32,
    head_size: u32,
    chunks: u32,
    height: u32,
    window: u32,
    soft_cap: f32,  // Zero for none.
}

const SEGMENT = {{ SEGMENT }}u;
const FLOOR = -1e38;

struct Task {
# for field in TASK_FIELDS
    {{ field }}: u32,
# endfor
}

fn task_at(index: u32) -> Task {
    let at = {{ TASK_FIELDS | length }} * index;
    return Task({% for _ in TASK_FIELDS %}entry(given.tasks, at + {{ loop.index0 }}), {% endfor %});
}

// One row's softmax over some keys: sum / mass, with both scaled by exp(-peak).
struct Partial { sum: mat2x4f, peak: f32, mass: f32 }

// Not a constant, since one that holds a matrix may not compile on Metal.
fn nothing() -> Partial {
    return Partial(mat2x4f(), FLOOR, 0);
}

// Exactly 1 if the peak has not moved, so that hidden keys change no bit.
fn shrinkage(peak: f32, higher: f32) -> f32 {
    return select(exp(peak - higher), 1, peak == higher);
}

fn add_scaled(weight: f32, x: mat2x4f, sum: mat2x4f) -> mat2x4f {
    return mat2x4f(fma(vec4(weight), x[0], sum[0]), fma(vec4(weight), x[1], sum[1]));
}

fn merge(a: Partial, b: Partial) -> Partial {
    let peak = max(a.peak, b.peak);
    let old = shrinkage(a.peak, peak);
    let fresh = shrinkage(b.peak, peak);
    return Partial(add_scaled(fresh, b.sum, a.sum * old), peak, fma(fresh, b.mass, a.mass * old));
}

// Where a row's result for a segment starts: its chunks' sums, and then its peak and mass.
fn partial_start(task: Task, segment: u32, head: u32, row: u32) -> u32 {
    let index = (task.partials + segment * task.rows + row) * given.kv_heads + head;
    return index * (2 * given.chunks + 1);
}

# if not split
var<storage, read_write> out: array<f32>;

fn finish(task: Task, head: u32, row: u32, chunk: u32, total: Partial) {
    let query_head = head * given.group + row % given.group;
    let start = row_start(given.out, task.token + row / given.group) + query_head * given.head_size;
    let y = total.sum * (1 / total.mass);
    for (var column = 8 * chunk; column < min(8 * chunk + 8, given.head_size); column++) {
        out[start + column] = select(y[0], y[1], column % 8 >= 4)[column % 4];
    }
}
# endif
