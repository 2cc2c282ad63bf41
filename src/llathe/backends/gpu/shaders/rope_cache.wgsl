// Turns queries and keys, and caches keys and values. A thread takes one chunk of a query, or of
// a key and its value. Queries are scaled, and come out as [kv head][token][group][chunk].
# set access = "read_write"
# include "batch.wgsl"
# include "cache.wgsl"

struct Given {
    queries: Rows,
    keys: Rows,
    values: Rows,
    first_head: u32,
    heads: u32,
    pages: u32,
    group: u32,
    head_size: u32,
    angles: u32,  // The section of cosines and sines.
    pairs: u32,
    interleaved: u32,
    scale: f32,
}
var<storage, read> queries: array<f32>;
var<storage, read> keys: array<f32>;
var<storage, read> values: array<f32>;
var<storage, read_write> turned: array<Chunk>;

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

fn fetch(kind: u32, token: u32, column: u32) -> f32 {
    switch kind {
        case QUERY: { return queries[row_start(given.queries, token) + column]; }
        case KEY: { return keys[row_start(given.keys, token) + column]; }
        default: { return values[row_start(given.values, token) + column]; }
    }
}

fn turn(kind: u32, token: u32, head: u32, column: u32) -> f32 {
    let at = head * given.head_size + column;
    let x = fetch(kind, token, at);
    if kind == VALUE || column >= 2 * given.pairs {
        return x;
    }
    let apart = select(given.pairs, 1, given.interleaved != 0);
    let pair = select(column % given.pairs, column / 2, given.interleaved != 0);
    let second = column / apart % 2 == 1;
    let cosine = bitcast<f32>(entry(given.angles, 2 * token * given.pairs + pair));
    let sine = bitcast<f32>(entry(given.angles, (2 * token + 1) * given.pairs + pair));
    let other = fetch(kind, token, select(at + apart, at - apart, second));
    return fma(x, cosine, other * select(-sine, sine, second));
}

fn chunk_of(kind: u32, token: u32, head: u32, chunk: u32) -> Chunk {
    var x = array<f32, 8>();
    for (var column = 8 * chunk; column < min(8 * chunk + 8, given.head_size); column++) {
        x[column % 8] = turn(kind, token, head, column);
    }
    return Chunk(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]);
}

// The largest magnitude, as bits: a driver may assume that no float is infinite or NaN.
fn largest(x: Chunk) -> u32 {
    let m = max(bitcast<vec4u>(x[0]) & vec4(0x7FFFFFFF), bitcast<vec4u>(x[1]) & vec4(0x7FFFFFFF));
    return max(max(m.x, m.y), max(m.z, m.w));
}

// The nearest finite half float. Left to itself, a device may round either way, or overflow.
fn nearest_half(x: vec4f) -> vec4f {
    let within = clamp(x, vec4(-65504.0), vec4(65504.0));
    let exponent = max(bitcast<vec4u>(abs(within)) >> vec4(23), vec4(113)) - 10;
    let spacing = bitcast<vec4f>(exponent << vec4(23));
    return round(within * bitcast<vec4f>((254 - exponent) << vec4(23))) * spacing;
}

// A value that is not finite would spoil even the queries that give it no weight. So it is
// cached as zero, and its key as NaN, which the mask can hide.
fn store(place: Place, x: Chunk, spoiled: bool, scale: f32) {
    let blank = vec4(select(0xFFFFFFFFu, 0, place.is_value));
# if kv == "f32"
    for (var half = 0u; half < 2; half++) {
        cache[place.codes][half] = select(bitcast<vec4u>(x[half]), blank, spoiled);
    }
# elif kv == "f16"
    let a = nearest_half(x[0]);
    let b = nearest_half(x[1]);
    let low = vec2(pack2x16float(a.xy), pack2x16float(a.zw));
    let words = vec4(low, pack2x16float(b.xy), pack2x16float(b.zw));
    cache[place.codes] = select(words, blank, spoiled);
# elif kv == "bf16"
    var words = vec4u();
    for (var half = 0u; half < 2; half++) {
        let raw = bitcast<vec4u>(x[half]);  // The largest floats would round to infinity.
        let bits = min(raw & vec4(0x7FFFFFFF), vec4(0x7F7F0000)) | (raw & vec4(0x80000000));
        words |= ((bits + 0x7FFF + (bits >> vec4(16)) % 2) >> vec4(16)) << vec4(16 * half);
    }
    cache[place.codes] = select(words, blank, spoiled);
# else
    for (var half = 0u; half < 2; half++) {
        let codes = clamp(round(x[half] / select(1, scale, scale > 0)), vec4(-127.0), vec4(127.0));
        cache[place.codes + half] = pack4xI8(vec4i(codes));
    }
# endif
}

@compute @workgroup_size({{ ROW_THREADS }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let token = id.y;
    let chunk = id.x % CHUNKS;
    let member = id.x / CHUNKS % (given.group + 1);
    let local_head = id.x / CHUNKS / (given.group + 1);
    let head = given.first_head + local_head;
    if local_head >= given.heads {
        return;
    }
    if member < given.group {
        let row = (head * count(TOKENS) + token) * given.group + member;
        let query = chunk_of(QUERY, token, head * given.group + member, chunk);
        turned[row * CHUNKS + chunk] = query * given.scale;
        return;
    }

    let key = chunk_of(KEY, token, head, chunk);
    let value = chunk_of(VALUE, token, head, chunk);
    var peaks = vec2(largest(key), largest(value));
# if kv == "q8_0"
    for (var other = 1u; other < 4; other++) {
        peaks.x = max(peaks.x, largest(chunk_of(KEY, token, head, chunk ^ other)));
        peaks.y = max(peaks.y, largest(chunk_of(VALUE, token, head, chunk ^ other)));
    }
# endif
    let spoiled = max(peaks.x, peaks.y) >= 0x7F800000;
    let scales = nearest_half(bitcast<vec2f>(peaks).xyxy / 127).xy;
    let page = entry(PAGE_OF_TOKEN, token);
    let slot = entry(POSITIONS, token) % PAGE;
    let place = place_of(local_head, page, slot, chunk, false);
    store(place, key, spoiled, scales.x);
    store(place_of(local_head, page, slot, chunk, true), value, spoiled, scales.y);
# if kv == "q8_0"
    if chunk % 4 == 0 {
        cache[place.scales] = select(pack2x16float(scales), 0xFFFF, spoiled);
    }
# endif
}
