// What linear attention and the gated scans share: a state that stays in registers. Mirrors ops/recurrent/strips.rs.
//
// The columns of a state do not mix, so a workgroup takes a strip of them. A thread has four columns, and SLICES
// threads share their args.depth rows, with HELD blocks of four rows each. STEPS steps are taken together. Their inputs
// along the rows are staged in workgroup memory, while the next are on their way to the threads' registers. Along the
// columns, each of the first STEPS slices loads one step's inputs, and gets that step's sums.
//
// The kernel's file defines:
//
//   fetch_rows(vector, step, row)   the bits of four elements of one of ROW_VECTORS inputs
//   rows_from(vector, bits, row)    their values

const STRIP_QUADS = THREADS / SLICES;
const DEPTH_QUADS = HELD * SLICES;

struct Strip { s: Sequence, head: u32, state: u32, first_column: u32 }
var<private> strip: Strip;
// Each block's rows.
var<private> state_blocks: array<mat4x4f, HELD>;

// Rows too long for workgroup memory are loaded where they are used.
var<workgroup> staged_rows: array<vec4f, select(1u, ROW_VECTORS * STEPS * DEPTH_QUADS, STAGES_ROWS != 0u)>;
// The inputs along the columns. The pitch keeps neighbouring steps in different banks.
const STEP_PITCH = STRIP_QUADS + 2u;
var<workgroup> staged_columns: array<vec4f, SLOTS * STEPS * STEP_PITCH>;

// Each four threads are a square if they can be. Their reads then come in equal pairs, which a GPU serves as one.
const PAIRED = select(1u, 2u, STRIP_QUADS > 1u && SLICES <= 16u);
fn own_slice() -> u32 { return thread / PAIRED % SLICES; }
fn own_quad() -> u32 { return thread / (PAIRED * SLICES) * PAIRED + thread % PAIRED; }
fn strip_column() -> u32 { return strip.first_column + 4u * own_quad(); }
fn own_step() -> u32 { return own_slice() % STEPS; }
fn held_row(block: u32) -> u32 { return 4u * (block * SLICES + own_slice()); }
fn sum_slices(terms: vec4f) -> vec4f { return sum_across(terms, PAIRED * SLICES, PAIRED); }

// This thread's step among those that are staged, and its first column. That is past the end if it has no step.
fn own_place() -> vec2u { return vec2u(own_step(), select(args.width, strip_column(), own_slice() < STEPS)); }

// The four rows or columns of a block that are dense in `carry`: where one starts, and how many elements it has.
fn carried_line(block: u32, line: u32) -> vec2u {
    let start = strip.state * args.depth * args.width;
    var place = vec2u(held_row(block), strip_column());
    var size = vec2u(args.depth, args.width);
    if args.is_transposed != 0u {
        place = place.yx;
        size = size.yx;
    }
    let left = select(0u, columns_left(place.y, size.y), place.x + line < size.x);
    return vec2u(start + (place.x + line) * size.y + place.y, left);
}

// False if the strip has no steps in this dispatch.
fn find_strip(group: u32, columns: u32) -> bool {
    let strips = (args.width + columns - 1u) / columns;
    let state = group / strips;
    strip = Strip(sequence_at(state / args.heads), state % args.heads, state, group % strips * columns);
    return args.first_step < strip.s.length;
}

fn load_state_blocks() {
    for b in 0..HELD {
        for i in 0..4 { state_blocks[b][i] = carry_get4(carried_line(b, i).x, carried_line(b, i).y); }
        if args.is_transposed != 0u { state_blocks[b] = transpose(state_blocks[b]); }
    }
}

fn store_state_blocks() {
    for b in 0..HELD {
        if args.is_transposed != 0u { state_blocks[b] = transpose(state_blocks[b]); }
        for i in 0..4 { carry_set4(carried_line(b, i).x, carried_line(b, i).y, state_blocks[b][i]); }
    }
}

var<private> fetched_rows: array<vec4u, ROW_VECTORS * max(ROW_LOADS, 1u)>;
// The first of the steps that are on their way, and of those that are staged.
var<private> fetched_step: u32;
var<private> staged_step: u32;

// Four elements past the end are fetched from the last four, and steps past the end from the last.
fn nearest_quad(place: u32, size: u32) -> u32 { return min(place, (size - 1u) / 4u * 4u); }
fn nearest_step(step: u32) -> u32 { return min(step, strip.s.length - 1u); }

fn row_values(vector: u32, bits: vec4u, row: u32) -> vec4f {
    return first_of(rows_from(vector, bits, row), columns_left(row, args.depth));
}

fn fetch_steps(first: u32) {
    fetched_step = first;
    for i in 0..ROW_LOADS {
        let at = i * THREADS + thread;
        let row = nearest_quad(at % DEPTH_QUADS * 4u, args.depth);
        let step = nearest_step(first + at / DEPTH_QUADS);
        for v in 0..ROW_VECTORS { fetched_rows[v * ROW_LOADS + i] = fetch_rows(v, step, row); }
    }
}

fn stage_steps() {
    staged_step = fetched_step;
    for i in 0..ROW_LOADS {
        let at = i * THREADS + thread;
        for v in 0..ROW_VECTORS {
            let values = row_values(v, fetched_rows[v * ROW_LOADS + i], at % DEPTH_QUADS * 4u);
            if at < STEPS * DEPTH_QUADS { staged_rows[v * STEPS * DEPTH_QUADS + at] = values; }
        }
    }
}

// From here on, a `step` counts from the first that is staged.
fn rows_at(vector: u32, step: u32, block: u32) -> vec4f {
    if STAGES_ROWS == 0u {
        let row = held_row(block);
        let bits = fetch_rows(vector, nearest_step(staged_step + step), nearest_quad(row, args.depth));
        return row_values(vector, bits, row);
    }
    return staged_rows[(vector * STEPS + step) * DEPTH_QUADS + own_slice() + block * SLICES];
}

// Gives this thread's step to the other slices, once a barrier has followed.
fn stage_columns(slot: u32, values: vec4f) {
    if own_slice() < STEPS { staged_columns[(slot * STEPS + own_slice()) * STEP_PITCH + own_quad()] = values; }
}

fn columns_at(slot: u32, step: u32) -> vec4f { return staged_columns[(slot * STEPS + step) * STEP_PITCH + own_quad()]; }

// This slice's terms of vectorᵀ state.
fn read_blocks(vector: u32, step: u32) -> vec4f {
    var terms = vec4f();
    for b in 0..HELD { terms = plus_product(terms, state_blocks[b], rows_at(vector, step, b)); }
    return terms;
}

// state += vector ⊗ columns.
fn write_blocks(vector: u32, step: u32, columns: vec4f) {
    for b in 0..HELD { state_blocks[b] = plus_outer(state_blocks[b], rows_at(vector, step, b), columns); }
}

// A slice's terms for each step. `scatter_sums` gives each slice the sums of its own step.
alias StepTerms = array<vec4f, STEPS>;

// For slices that are not all in one subgroup. The terms move up, since an index would take them out of registers.
fn scatter_sums_in_turn(terms: StepTerms) -> vec4f {
    var rest = terms;
    var own = vec4f();
    for (var step = 0u; step < STEPS; step++) {
        own = select(own, sum_slices(rest[0]), step == own_step());
        for t in 0..STEPS { rest[t] = rest[min(t + 1u, STEPS - 1u)]; }
    }
    return own;
}
