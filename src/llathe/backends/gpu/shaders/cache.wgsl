// The KV cache, in chunks of eight columns. A head's page holds keys as [chunk][slot % 4][slot / 4],
// for threads that each score four slots in a row, and then values as [slot][chunk], for threads
// that each sum some columns. Either way neighbouring threads load neighbouring chunks.
const PAGE = {{ PAGE_SIZE }}u;
const CHUNKS = {{ chunks }}u;
alias Chunk = mat2x4f;

// It is written as integers, since a driver that assumes no float is NaN may fold one away.
# set halves = kv == "f16" and f16 and access == "read"
# if halves
struct Stored { @align(16) low: vec4<f16>, high: vec4<f16> }
# else
alias Stored = {{ {"f32": "array<vec4u, 2>", "q8_0": "u32"}.get(kv, "vec4u") }};
# endif
var<storage, {{ access }}> cache: array<Stored>;

// `scales` is for q8_0, whose page ends with a key's and a value's scale for each four chunks.
struct Place { codes: u32, scales: u32, is_value: bool }

fn place_of(head: u32, page: u32, slot: u32, chunk: u32, is_value: bool) -> Place {
    let key = chunk * PAGE + slot % 4 * (PAGE / 4) + slot / 4;
    let index = select(key, (PAGE + slot) * CHUNKS + chunk, is_value);
# if kv == "q8_0"
    let start = (head * given.pages + page) * PAGE * (4 * CHUNKS + (CHUNKS + 3) / 4);
    return Place(start + 2 * index, start + (4 * CHUNKS + chunk / 4) * PAGE + slot, is_value);
# else
    return Place((head * given.pages + page) * PAGE * 2 * CHUNKS + index, 0, is_value);
# endif
}

// Two columns as they are stored. Loading is apart from unpacking, so that it can run ahead.
fn load_pair(place: Place, pair: u32) -> vec2u {
# if kv == "f32"
    let at = pair % 2 * 2;
    return vec2(cache[place.codes][pair / 2][at], cache[place.codes][pair / 2][at + 1]);
# elif kv == "q8_0"
    return vec2(cache[place.codes + pair / 2], cache[place.scales]);
# elif not halves
    return vec2(cache[place.codes][pair], 0);
# else
    return vec2u();
# endif
}

fn unpack_pair(words: vec2u, pair: u32, is_value: bool) -> vec2f {
# if kv == "f32"
    return bitcast<vec2f>(words);
# elif kv == "f16"
    return unpack2x16float(words.x);
# elif kv == "bf16"
    return bitcast<vec2f>(vec2(words.x << 16, words.x & 0xFFFF0000));
# elif kv == "q8_0"
    return vec2f(unpack4xI8(words.x >> (pair % 2 * 16)).xy) * unpack2x16float(words.y)[u32(is_value)];
# endif
}

fn load(place: Place) -> Chunk {
    let stored = cache[place.codes];
# if halves
    return Chunk(vec4f(stored.low), vec4f(stored.high));
# elif kv == "f32"
    return Chunk(bitcast<vec4f>(stored[0]), bitcast<vec4f>(stored[1]));
# else
#   for pair in range(4)
#     set words = "load_pair(place, %d)" % pair if kv == "q8_0" else "vec2(stored[%d], 0)" % pair
    let pair{{ pair }} = unpack_pair({{ words }}, {{ pair }}, place.is_value);
#   endfor
    return Chunk(vec4(pair0, pair1), vec4(pair2, pair3));
# endif
}
