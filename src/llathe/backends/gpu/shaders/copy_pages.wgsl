// A thread moves the same 16 bytes of every page that is copied, so the copies happen in order.
# include "batch.wgsl"

struct Given {
    pages: u32,
    page_vectors: u32,
    which_cache: u32,
}
var<storage, read_write> cache: array<vec4u>;

@compute @workgroup_size({{ ROW_THREADS }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < given.page_vectors {
        let start = id.y * given.pages * given.page_vectors + id.x;
        for (var copy = 0u; copy < count(COPIES); copy += 3) {
            if entry(COPIES, copy) == given.which_cache {
                let source = cache[start + entry(COPIES, copy + 1) * given.page_vectors];
                cache[start + entry(COPIES, copy + 2) * given.page_vectors] = source;
            }
        }
    }
}
