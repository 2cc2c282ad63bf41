// Merges the segments of split attention, in order. A thread takes one chunk of one row.
# set split = false
# include "softmax.wgsl"

var<storage, read> partials: array<vec4f>;

fn partial_at(task: Task, segment: u32, head: u32, row: u32, chunk: u32) -> Partial {
    if segment >= task.segments {
        return nothing();
    }
    let at = partial_start(task, segment, head, row);
    let sum = mat2x4f(partials[at + 2 * chunk], partials[at + 2 * chunk + 1]);
    let softmax = partials[at + 2 * given.chunks];
    return Partial(sum, softmax.x, softmax.y);
}

@compute @workgroup_size({{ ROW_THREADS }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let task = task_at(id.y);
    let row = task.first_row + id.x / given.chunks;
    let chunk = id.x % given.chunks;
    if row >= min(task.first_row + given.height, task.rows) {
        return;
    }
    var total = nothing();
    for (var segment = 0u; segment < task.segments; segment += 4) {  // Four loads in flight.
# for s in range(4)
        let part{{ s }} = partial_at(task, segment + {{ s }}, id.z, row, chunk);
# endfor
        total = merge(merge(merge(merge(total, part0), part1), part2), part3);
    }
    finish(task, id.z, row, chunk, total);
}
