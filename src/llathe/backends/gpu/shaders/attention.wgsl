// Flash attention, a page at a time. Each segment of pages gets a softmax of its own, and those
// are merged in order: here, or if they are `split` among workgroups, by attention_merge.
//
// A thread has two jobs. It scores KEYS keys against SCORED rows, and then sums one chunk of the
// values for SUMMED rows. Keys and values go straight from the cache to registers as f32, and
// only the softmax's weights pass through workgroup memory.
# set access = "read"
# set keys = 1 if split else 4
# set ahead = (4 if chunks % 4 == 0 else 2 if chunks % 2 == 0 else 1) if split else 1
# set scored = height // keys
# set teams = PAGE_SIZE // chunks
# set summed = (height + teams - 1) // teams
# macro score(r, k)
scores[{{ r * keys + k }}]
{%- endmacro %}
# include "softmax.wgsl"
# include "threads.wgsl"
# include "cache.wgsl"

var<storage, read> turned: array<Chunk>;
# if split
var<storage, read_write> partials: array<vec4f>;
# endif

const HEIGHT = {{ height }}u;
const KEYS = {{ keys }}u;
const SCORED = {{ scored }}u;
const SUMMED = {{ summed }}u;
const LANES = PAGE / KEYS;

var<workgroup> peaks: array<atomic<i32>, HEIGHT>;
var<workgroup> weights: array<array<f32, PAGE + 1>, HEIGHT>;  // Padded: each row on its own bank.

// Between floats' bits and integers that sort as the floats do.
fn sortable(bits: i32) -> i32 {
    return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}

fn peak_of(row: u32) -> f32 {
    return bitcast<f32>(sortable(atomicLoad(&peaks[row])));
}

fn raise_peak(builtins: Thread, row: u32, score: f32) {
    var bits = sortable(bitcast<i32>(score));
# if subgroups
    if builtins.lanes <= LANES {  // Then the whole subgroup has the same row.
        bits = subgroupMax(bits);
        if builtins.lane != subgroupBroadcastFirst(builtins.lane) {
            return;
        }
    }
# endif
    atomicMax(&peaks[row], bits);
}

fn add_products(a: Chunk, b: Chunk, start: f32) -> f32 {
    var sum = start;
# for column in range(8)
    sum = fma(a[{{ column // 4 }}][{{ column % 4 }}], b[{{ column // 4 }}][{{ column % 4 }}], sum);
# endfor
    return sum;
}

fn masked(score: f32, query: u32, key: u32) -> f32 {
    if query - key >= given.window {  // For a later key, this wraps around.
        return FLOOR;
    }
    if given.soft_cap != 0 {
        return soft_cap(score, given.soft_cap);
    }
    return score;
}

fn weight_of(score: f32, peak: f32) -> f32 {
    return select(exp(score - peak), 0, bitcast<u32>(score) == bitcast<u32>(f32(FLOOR)));
}

fn rescaled(part: Partial, peak: f32) -> Partial {
    let factor = shrinkage(part.peak, peak);
    return Partial(part.sum * factor, peak, part.mass * factor);
}

fn with_value(part: Partial, weight: f32, value: Chunk) -> Partial {
    return Partial(add_scaled(weight, value, part.sum), part.peak, part.mass + weight);
}

@compute @workgroup_size(PAGE)
fn main(@builtin(workgroup_id) id: vec3u, builtins: Thread) {
    let thread = index_of(builtins);
    let task = task_at(id.x);
    let head = given.first_head + id.z;
# for k in range(keys)
    let slot{{ k }} = thread % LANES + {{ k }} * LANES;
# endfor
    let scored = thread / LANES * SCORED;
    let chunk = thread % CHUNKS;
    let summed = thread / CHUNKS * SUMMED;
# for r in range(summed)
    let sum{{ r }} = min(summed + {{ r }}, HEIGHT - 1);
# endfor

    // Rows past the sequence's end repeat its last. No row sees a key outside start..stop.
    let last_row = min(task.first_row + HEIGHT, task.rows) - 1;
    let start = max(task.position + task.first_row / given.group + 1, given.window) - given.window;
    let stop = task.position + last_row / given.group + 1;
# for r in range(scored)
    let row{{ r }} = min(task.first_row + scored + {{ r }}, last_row);
    let query{{ r }} = ((head * count(TOKENS) + task.token) * given.group + row{{ r }}) * CHUNKS;
    let position{{ r }} = task.position + row{{ r }} / given.group;
# endfor

# if split
    if id.y >= task.segments {
        return;
    }
    {
        let segment = task.first_segment + id.y;
# else
    var totals = array({{ "nothing(), " * summed }});
    for (var segment = start / SEGMENT; segment * SEGMENT < stop; segment++) {
# endif
        var parts = array({{ "nothing(), " * summed }});
        if thread < HEIGHT {
            atomicStore(&peaks[thread], sortable(bitcast<i32>(f32(FLOOR))));
        }
        workgroupBarrier();

        let end = min(stop, (segment + 1) * SEGMENT);
        for (var base = max(start / PAGE * PAGE, segment * SEGMENT); base < end; base += PAGE) {
            let page = entry(PAGES, task.table + base / PAGE);

            // Score the page's keys. A thread with only one loads several of its chunks at once.
            var scores = array<f32, SCORED * KEYS>();
            for (var c = 0u; c < select(0, CHUNKS, base + slot0 < stop); c += {{ ahead }}) {
# for a in range(ahead)
#   for k in range(keys)
                let key{{ k }}_{{ a }} =
                    load(place_of(id.z, page, slot{{ k }}, c + {{ a }}, false));
#   endfor
# endfor
# for a in range(ahead)
#   for r in range(scored)
                let q{{ r }}_{{ a }} = turned[query{{ r }} + c + {{ a }}];
#     for k in range(keys)
                {{ score(r, k) }} =
                    add_products(q{{ r }}_{{ a }}, key{{ k }}_{{ a }}, {{ score(r, k) }});
#     endfor
#   endfor
# endfor
            }
# for r in range(scored)
            var best{{ r }} = FLOOR;
#   for k in range(keys)
            {{ score(r, k) }} = masked({{ score(r, k) }}, position{{ r }}, base + slot{{ k }});
            best{{ r }} = max(best{{ r }}, {{ score(r, k) }});
#   endfor
            raise_peak(builtins, scored + {{ r }}, best{{ r }});
# endfor
            workgroupBarrier();

            // Weigh them, and bring what has been summed so far to the new peaks.
# for r in range(scored)
            let peak{{ r }} = peak_of(scored + {{ r }});
#   for k in range(keys)
            weights[scored + {{ r }}][slot{{ k }}] = weight_of({{ score(r, k) }}, peak{{ r }});
#   endfor
# endfor
# for r in range(summed)
            parts[{{ r }}] = rescaled(parts[{{ r }}], peak_of(sum{{ r }}));
# endfor
            workgroupBarrier();

            // Sum its values, with four loads in flight.
            let slots = select(0, min(stop - base, PAGE), summed < HEIGHT);
            for (var slot = (max(start, base) - base) / 4 * 4; slot < slots; slot += 4) {
# for k in range(4)
                let value{{ k }} = load(place_of(id.z, page, slot + {{ k }}, chunk, true));
#   for r in range(summed)
                let w{{ r }}_{{ k }} = weights[sum{{ r }}][slot + {{ k }}];
                parts[{{ r }}] = with_value(parts[{{ r }}], w{{ r }}_{{ k }}, value{{ k }});
#   endfor
# endfor
            }
        }

# for r in range(summed)
#   if split
        if task.first_row + summed + {{ r }} <= last_row {
            let at = partial_start(task, id.y, head, task.first_row + summed + {{ r }});
            partials[at + 2 * chunk] = parts[{{ r }}].sum[0];
            partials[at + 2 * chunk + 1] = parts[{{ r }}].sum[1];
            if chunk == 0 {
                partials[at + 2 * CHUNKS] = vec4(parts[{{ r }}].peak, parts[{{ r }}].mass, 0, 0);
            }
        }
#   else
        totals[{{ r }}] = merge(totals[{{ r }}], parts[{{ r }}]);
#   endif
# endfor
    }
# for r in range(0 if split else summed)
    if task.first_row + summed + {{ r }} <= last_row {
        finish(task, head, task.first_row + summed + {{ r }}, chunk, totals[{{ r }}]);
    }
# endfor
}
