// The step's batch: a serial number, a table of where each section starts, and the sections.
var<storage, read> batch: array<u32>;

# for section in Section
const {{ section.name }} = {{ section.value }}u;
# endfor

fn count(section: u32) -> u32 {
    return batch[section + 2] - batch[section + 1];
}

fn entry(section: u32, index: u32) -> u32 {
    return batch[batch[section + 1] + index];
}

// Where a matrix of activations lies in its buffer: its first float, and the floats in a row.
alias Rows = vec2u;

fn row_start(rows: Rows, row: u32) -> u32 {
    return rows.x + row * rows.y;
}

// Some drivers' tanh overflows long before its argument does.
fn soft_cap(x: f32, cap: f32) -> f32 {
    return cap * select(tanh(x / cap), sign(x), abs(x) > 10 * cap);
}
