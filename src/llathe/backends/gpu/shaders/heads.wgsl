// The arguments of attention's shaders. A sequence's rows are its tokens times the `group` query
// heads that read one KV head, so that those share their loads.
# include "batch.wgsl"

struct Given {
    queries: Rows,
    keys: Rows,
    values: Rows,
    out: Rows,
    tasks: u32,  // The section that lists them.
    first_head: u32,
    heads: u32,  // In this part of the cache.
    kv_heads: u32,
    pages: u32,
    group: u32,
    head_size: u32,
    window: u32,
    which_cache: u32,
    angles: u32,  // The section of cosines and sines.
    pairs: u32,
    interleaved: u32,
    writes_kv: u32,  // Whether attention_split writes the step's keys and values itself.
    scale: f32,
    soft_cap: f32,  // Zero for none.
}
