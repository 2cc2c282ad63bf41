// GGUF's quantized blocks, as the file has them. Each type gives two functions of a block's run:
// `codes_of`, with a group's four codes in the bytes of a word, and `block_scales` for a half.
const RUNS = {{ type.block_size // 32 }}u;
const BLOCK_WORDS = {{ type.block_bytes // 4 }}u;

struct Block { quad: u32, index: u32 }

fn at(block: Block, index: u32) -> vec4u {
    return word(block.quad, block.index * BLOCK_WORDS + index);
}

fn field(words: vec4u, shift: u32, width: u32) -> vec4u {
    return (words >> vec4(shift)) & vec4((1u << width) - 1);
}

// The same field of each byte.
fn fields(words: vec4u, shift: u32, width: u32) -> vec4u {
    return (words >> vec4(shift)) & vec4(((1u << width) - 1) * 0x01010101);
}

fn byte(block: Block, index: u32) -> vec4u {
    return field(at(block, index / 4), index % 4 * 8, 8);
}

// A scale that would leave its block half a word long is kept after the row's last block.
fn lone_scale(block: Block) -> vec4f {
    let pair = halves(word(block.quad, given.runs / RUNS * BLOCK_WORDS + block.index / 2));
    return select(pair[0], pair[1], block.index % 2 == 1);
}

fn around(zero: f32, scale: vec4f) -> Scales {
    return Scales(scale, -zero * scale);
}

fn nibbles(block: Block, first: u32, group: u32) -> vec4u {
    return fields(at(block, first + group % 4), group / 4 * 4, 4);
}

fn level(code: vec4u) -> vec4f {
# if type.name.startswith("IQ4")
    // The sixteen levels, plus 128, a byte each.
    let odd = (code & vec4(4)) != vec4(0);
    let low = select(vec4(0x3F2D1801u), vec4(0x766A5D4Fu), odd);
    let high = select(vec4(0xA6998D81u), vec4(0xF1D9C5B5u), odd);
    return vec4f((select(low, high, code >= vec4(8)) >> (code % 4 * 8)) & vec4(255));
# else
    return vec4f(code);
# endif
}

fn codes_of(block: Block, run: u32, group: u32) -> vec4u {
# if type.name == "Q8_0"
    return at(block, group) ^ vec4(0x80808080);
# elif type.name in ("Q4_0", "Q4_1", "IQ4_NL")
    return nibbles(block, BLOCK_WORDS - 4, group);
# elif type.name in ("Q5_0", "Q5_1")
    // The product puts each of four bits in its own byte.
    let fifth = fields(field(at(block, BLOCK_WORDS - 5), 4 * group, 4) * 0x00204081, 0, 1);
    return nibbles(block, BLOCK_WORDS - 4, group) + 16 * fifth;
# elif type.name == "IQ4_XS"
    return nibbles(block, 2 + 4 * run, group);
# elif type.name == "Q2_K"
    return fields(at(block, 4 + run / 4 * 8 + group), run % 4 * 2, 2);
# elif type.name == "Q3_K"
    let low = fields(at(block, 8 + run / 4 * 8 + group), run % 4 * 2, 2);
    return low + 4 * fields(at(block, group), run, 1);
# elif type.name == "Q4_K"
    return fields(at(block, 4 + run / 2 * 8 + group), run % 2 * 4, 4);
# elif type.name == "Q5_K"
    let low = fields(at(block, 12 + run / 2 * 8 + group), run % 2 * 4, 4);
    return low + 16 * fields(at(block, 4 + group), run, 1);
# elif type.name == "Q6_K"
    let low = fields(at(block, run / 4 * 16 + run % 2 * 8 + group), run / 2 % 2 * 4, 4);
    return low + 16 * fields(at(block, 32 + run / 4 * 8 + group), run % 4 * 2, 2);
# endif
}

fn block_scales(block: Block, run: u32, half: u32) -> Scales {
    let part = 2 * run + half;
# if type.name in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL")
    return around({{ {"Q4_0": 8, "Q5_0": 16}.get(type.name, 128) }}, lone_scale(block));
# elif type.name in ("Q4_1", "Q5_1")
    let both = halves(at(block, 0));
    return Scales(both[0], both[1]);
# elif type.name == "IQ4_XS"
    let head = at(block, 0);
    let scale = field(at(block, 1), 4 * run, 4) + 16 * field(head, 16 + 2 * run, 2);
    return around(128, halves(head)[0] * (vec4f(scale) - 32));
# elif type.name == "Q2_K"
    let both = halves(at(block, 20));
    let pair = byte(block, part);
    return Scales(both[0] * vec4f(pair % 16), -both[1] * vec4f(pair / 16));
# elif type.name == "Q3_K"
    let low = field(byte(block, 96 + part % 8), part / 8 * 4, 4);
    let high = field(byte(block, 104 + part % 4), part / 4 * 2, 2);
    return around(4, lone_scale(block) * (vec4f(low + 16 * high) - 32));
# elif type.name in ("Q4_K", "Q5_K")
    // Six bits each. The later four runs keep their top bits above those of the earlier four.
    let both = halves(at(block, 0));
    let a = byte(block, 4 + run % 4);
    let b = byte(block, 8 + run % 4);
    let c = byte(block, 12 + run % 4);
    let scale = select(a % 64, c % 16 + a / 64 * 16, run >= 4);
    let least = select(b % 64, c / 16 + b / 64 * 16, run >= 4);
    return Scales(both[0] * vec4f(scale), -both[1] * vec4f(least));
# elif type.name == "Q6_K"
    return around(32, lone_scale(block) * (vec4f(byte(block, 192 + part) ^ vec4(128)) - 128));
# endif
}
