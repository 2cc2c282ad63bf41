// The KV cache, in chunks of eight columns. A head's page holds keys as [chunk][position], for
// threads that each score a key, and then values as [position][chunk], for threads that each sum
// a chunk. Either way neighbouring threads load neighbouring chunks.
const PAGE = {{ PAGE_SIZE }}u;
const CHUNKS = {{ chunks }}u;
alias Chunk = mat2x4f;

// It is written as integers, since a driver that assumes no float is NaN may fold one away.
# if kv == "f16" and f16 and access == "read"
struct Stored { @align(16) low: vec4<f16>, high: vec4<f16> }
# else
alias Stored = {{ {"f32": "array<vec4u, 2>", "q8_0": "u32"}.get(kv, "vec4u") }};
# endif
var<storage, {{ access }}> cache: array<Stored>;

// `scales` is for q8_0, whose page ends with a key's and a value's scale for each four chunks.
struct Place { codes: u32, scales: u32, is_value: bool }

fn place_of(head: u32, page: u32, slot: u32, chunk: u32, is_value: bool) -> Place {
    let index = select(chunk * PAGE + slot, (PAGE + slot) * CHUNKS + chunk, is_value);
# if kv == "q8_0"
    let start = (head * given.pages + page) * PAGE * (4 * CHUNKS + (CHUNKS + 3) / 4);
    return Place(start + 2 * index, start + (4 * CHUNKS + chunk / 4) * PAGE + slot, is_value);
# else
    return Place((head * given.pages + page) * PAGE * 2 * CHUNKS + index, 0, is_value);
# endif
}

# if access == "read"
fn load(place: Place) -> Chunk {
    let stored = cache[place.codes];
# if kv == "f32"
    return Chunk(bitcast<vec4f>(stored[0]), bitcast<vec4f>(stored[1]));
# elif kv == "f16" and f16
    return Chunk(vec4f(stored.low), vec4f(stored.high));
# elif kv == "f16"
    return Chunk(
        vec4(unpack2x16float(stored.x), unpack2x16float(stored.y)),
        vec4(unpack2x16float(stored.z), unpack2x16float(stored.w)),
    );
# elif kv == "bf16"
    return Chunk(bitcast<vec4f>(stored << vec4(16)), bitcast<vec4f>(stored & vec4(0xFFFF0000)));
# else
    let scale = unpack2x16float(cache[place.scales])[u32(place.is_value)];
    return Chunk(vec4f(unpack4xI8(stored)), vec4f(unpack4xI8(cache[place.codes + 1]))) * scale;
# endif
}
# endif
