// A matmul's input, made ready by a workgroup a round at a time: a thread has one group of one run,
// for each of HEIGHT tokens. With `int8`, each run is rounded to signed bytes with one scale.
//
// An RMS norm's weight is applied here. Its other factor needs the whole row, so it waits for the
// matmul's result, and no weight's load has to wait for it.
var<storage, read> x: array<vec4f>;
# if normalized
var<storage, read> norm_weight: array<vec4f>;
# endif

const ROUND = THREADS / 8;  // Runs.

struct Summary { scale: f32, squares: f32 }
struct Extent { peak: u32, squares: f32 }

var<workgroup> groups: array<array<{{ "u32" if int8 else "vec4f" }}, THREADS>, HEIGHT>;
var<workgroup> extents: array<array<Extent, THREADS>, HEIGHT>;
var<workgroup> summaries: array<array<Summary, ROUND>, HEIGHT>;

struct Input { norm_weight: vec4f, x: array<vec4f, HEIGHT> }

// Zeros past the row's end.
fn load_input(starts: array<u32, HEIGHT>, index: u32) -> Input {
    var input = Input();
    if index < 8 * given.runs {
# if normalized
        input.norm_weight = norm_weight[index];
# endif
# for t in range(height)
        input.x[{{ t }}] = x[starts[{{ t }}] + index];
# endfor
    }
    return input;
}

// The peak is kept as bits, among which NaN is the largest: so it reaches the scale and the logits.
fn extent_of(x: vec4f, y: vec4f) -> Extent {
    let sizes = bitcast<vec4u>(y) & vec4(0x7FFFFFFF);
    let squares = fma(x.w, x.w, fma(x.z, x.z, fma(x.y, x.y, x.x * x.x)));
    return Extent(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), squares);
}

// Adding 1.5 * 2^23 leaves the nearest integer in a float's lowest bits.
fn rounded(y: vec4f, peak: f32) -> u32 {
    let inverse = select(0, 127 / peak, peak > 1e-30);
    let codes = bitcast<vec4u>(fma(y, vec4(inverse), vec4(12582912.0))) & vec4(255);
    return codes.x | (codes.y << 8) | (codes.z << 16) | (codes.w << 24);
}

// Fills `groups` and `summaries`. Reading `summaries` takes a further barrier.
fn share_input(input: Input, thread: u32) {
# for t in range(height)
    let y{{ t }} = input.x[{{ t }}]{{ " * input.norm_weight" if normalized }};
#   if not int8
    groups[{{ t }}][thread] = y{{ t }};
#   endif
#   if int8 or normalized
    extents[{{ t }}][thread] = extent_of(input.x[{{ t }}], y{{ t }});
#   endif
# endfor
    workgroupBarrier();
# for t in range(height if int8 or normalized else 0)
    {
        var whole = extents[{{ t }}][thread / 8 * 8];
#   for group in range(1, 8)
        let part{{ group }} = extents[{{ t }}][thread / 8 * 8 + {{ group }}];
        whole = Extent(max(whole.peak, part{{ group }}.peak), whole.squares + part{{ group }}.squares);
#   endfor
        let peak = bitcast<f32>(whole.peak);
#   if int8
        groups[{{ t }}][thread] = rounded(y{{ t }}, peak);
#   endif
        if thread % 8 == 0 {
            summaries[{{ t }}][thread / 8] = Summary(peak * (1.0 / 127), whole.squares);
        }
    }
# endfor
# if int8
    workgroupBarrier();
# endif
}

fn norm_factor(squares: f32) -> f32 {
    return {{ "inverseSqrt(fma(squares, given.inverse_width, given.epsilon))" if normalized else 1 }};
}

# if int8
fn run_codes(token: u32, run: u32) -> array<vec4u, 2> {
    return array(
#   for half in range(2)
        vec4({% for group in range(4) %}groups[token][8 * run + {{ 4 * half + group }}], {% endfor %}),
#   endfor
    );
}

// Of each half of a run, for the types whose weights have offsets.
fn code_sums(codes: array<vec4u, 2>) -> vec2f {
    var sums = vec2i();
#   for group in range(8)
    sums[{{ group // 4 }}] += dot4I8Packed(codes[{{ group // 4 }}][{{ group % 4 }}], 0x01010101u);
#   endfor
    return vec2f(sums);
}
# endif
