// What matvec and matmul share, which includes the order of their sums. A row's runs are cut into
// at most SLICES slices. Each is one chain of multiply-adds, and they are added up in order.
# include "batch.wgsl"
# include "weights.wgsl"

struct Given {
    x: Rows,
    out: Rows,
    residual: Rows,  // Rows of no floats if there is none.
    tokens: u32,  // The section with an entry for each row of x.
    first_quad: u32,
    quads: u32,
    row_words: u32,
    runs: u32,
    width: u32,
    biased: u32,
    activation: u32,
    gated: u32,
# if norm
    norm_size: u32,
    epsilon: f32,
# endif
}
var<storage, read> x: array<vec4f>;
var<storage, read> bias: array<vec4f>;
var<storage, read> residual: array<vec4f>;
var<storage, read_write> out: array<vec2f>;

const SLICES = 32u;

fn slice_runs() -> u32 {
    return (given.runs + SLICES - 1) / SLICES;
}

fn multiply_add(w: mat4x4f, x: vec4f, sum: vec4f) -> vec4f {
    let half = fma(w[1], vec4(x.y), fma(w[0], vec4(x.x), sum));
    return fma(w[3], vec4(x.w), fma(w[2], vec4(x.z), half));
}

// Both activations are y * sigmoid(something).
fn activate(y: vec4f) -> vec4f {
    if given.activation == {{ ACTIVATIONS.index(None) }} {
        return y;
    }
    let gelu = 1.5957691216 * y * fma(0.044715 * y, y, vec4(1.0));
    let argument = select(y, gelu, given.activation == {{ ACTIVATIONS.index("gelu") }});
    return y / (1 + exp(min(-argument, vec4(80.0))));
}

// A row's padding stays zero whatever x holds, since the next matrix multiplies it too.
fn store(token: u32, local_quad: u32, sum: vec4f) {
    if token >= count(given.tokens) || local_quad >= given.quads {
        return;
    }
    let quad = given.first_quad + local_quad;
    let start = row_start(given.out, token) / 2;
    var y = sum;
    if given.biased != 0 {
        y += bias[quad];
    }
    y = activate(y);
    if given.gated != 0 {  // A quad is two rows of the gate, and then the same two of the other.
        let inside = 2 * quad + vec2u(0, 1) < vec2(given.width);
        out[start + quad] = select(vec2f(), y.xy * sum.zw, inside);
        return;
    }
    if given.residual.y != 0 {
        y += residual[row_start(given.residual, token) / 4 + quad];
    }
    y = select(vec4f(), y, 4 * quad + vec4u(0, 1, 2, 3) < vec4(given.width));
    out[start + 2 * quad] = y.xy;
    out[start + 2 * quad + 1] = y.zw;
}
