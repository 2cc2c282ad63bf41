// Writes down the number that each thread of a workgroup gives itself.
# include "threads.wgsl"

struct Given {
    threads: u32,
}
var<storage, read_write> out: array<u32>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(local_invocation_id) id: vec3u, builtins: Thread) {
    out[id.x] = min(index_of(builtins), given.threads);
}
