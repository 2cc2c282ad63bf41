// Reads a packed matrix. Everything here is a vector over the four rows of a quad, so one load
// of 16 bytes fetches the same word of four rows, and a panel's eight quads fill a cache line.
// Columns come in runs of 32, and a run in eight groups of four.
var<storage, read> weights: array<vec4u>;

const QUADS = {{ PANEL // 4 }}u;

fn word(quad: u32, index: u32) -> vec4u {
    return weights[(quad / QUADS * given.row_words + index) * QUADS + quad % QUADS];
}

fn halves(words: vec4u) -> mat2x4f {
    return transpose(mat4x2f(
        unpack2x16float(words.x), unpack2x16float(words.y),
        unpack2x16float(words.z), unpack2x16float(words.w),
    ));
}

// weight = code * scale + offset
struct Scales { scale: vec4f, offset: vec4f }

# if not type.quantized
fn scales_of(quad: u32, run: u32, group: u32) -> Scales {
    return Scales();
}

fn weights_of(quad: u32, run: u32, group: u32, scales: Scales) -> mat4x4f {
    let at = (8 * run + group) * {{ type.block_bytes }};
    let a = word(quad, at);
    let b = word(quad, at + 1);
#   if type.name == "F32"
    let c = word(quad, at + 2);
    let d = word(quad, at + 3);
    return mat4x4f(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(c), bitcast<vec4f>(d));
#   elif type.name == "F16"
    return mat4x4f(halves(a)[0], halves(a)[1], halves(b)[0], halves(b)[1]);
#   else
    return mat4x4f(
        bitcast<vec4f>(a << vec4(16)), bitcast<vec4f>(a & vec4(0xFFFF0000)),
        bitcast<vec4f>(b << vec4(16)), bitcast<vec4f>(b & vec4(0xFFFF0000)),
    );
#   endif
}
# else
#   include "quantized.wgsl"

fn weights_of(quad: u32, run: u32, group: u32, scales: Scales) -> mat4x4f {
    let codes = codes_of(Block(quad, run / RUNS), run % RUNS, group);
    return mat4x4f(
#   for column in range(4)
        fma(level(field(codes, {{ 8 * column }}, 8)), scales.scale, scales.offset),
#   endfor
    );
}

fn scales_of(quad: u32, run: u32, group: u32) -> Scales {
    return block_scales(Block(quad, run / RUNS), run % RUNS, group / 4);
}
# endif
