// Reads a packed matrix. Everything here is a vector over the four rows of a quad, so one load
// of 16 bytes fetches the same word of four rows, and a panel's eight quads fill a cache line.
// Columns come in runs of 32, and a run in eight groups of four.
//
// Loading (`code_words`, `scale_words`) is apart from unpacking (`scales_of`, `weights_of`), so
// that a kernel can have its next loads in flight while it computes.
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

# if type.quantized
#   include "quantized.wgsl"

fn weights_of(words: CodeWords, run: u32, group: u32, scales: Scales) -> mat4x4f {
    let codes = bitcast<vec4i>(codes_of(words, run, group));
    return mat4x4f(
#   for column in range(4)
#     set code = "vec4f((codes << vec4(%d)) >> vec4(24))" % (24 - 8 * column)
#     if has_offsets(type)
        fma({{ code }}, scales.scale, scales.offset),
#     else
        {{ code }} * scales.scale,
#     endif
#   endfor
    );
}
# else
alias CodeWords = array<vec4u, {{ type.block_bytes }}>;
alias ScaleWords = u32;

fn code_words(quad: u32, run: u32, group: u32) -> CodeWords {
    let at = (8 * run + group) * {{ type.block_bytes }};
    return CodeWords({% for index in range(type.block_bytes) %}word(quad, at + {{ index }}), {% endfor %});
}

fn scale_words(quad: u32, run: u32) -> ScaleWords {
    return 0;
}

fn scales_of(words: ScaleWords, run: u32, half: u32) -> Scales {
    return Scales();
}

fn weights_of(words: CodeWords, run: u32, group: u32, scales: Scales) -> mat4x4f {
    let a = words[0];
    let b = words[1];
#   if type.name == "F32"
    let c = words[2];
    let d = words[3];
    return mat4x4f(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(c), bitcast<vec4f>(d));
#   elif type.name == "F16"
    return mat4x4f(halves(a)[0], halves(a)[1], halves(b)[0], halves(b)[1]);
#   elif type.name == "BF16"
    return mat4x4f(
        bitcast<vec4f>(a << vec4(16)), bitcast<vec4f>(a & vec4(0xFFFF0000)),
        bitcast<vec4f>(b << vec4(16)), bitcast<vec4f>(b & vec4(0xFFFF0000)),
    );
#   endif
}
# endif
