// What linear attention and the gated scans share: a state that stays in registers. Mirrors ops/recurrent/strips.rs.
//
// The columns of a state do not mix, so a workgroup takes a strip of them. A thread has four columns, and SLICES
// threads share their args.depth rows, with HELD blocks of four rows each. A step's inputs are vectors along the rows
// or the columns. Those of STEPS steps are staged in workgroup memory together, and so are the results. The next
// inputs are on their way to the threads' registers meanwhile.
//
// The kernel's file defines these, for a `turn` that counts the steps in the order of the scan:
//
//   fetch_rows(vector, turn, row)         the bits of four elements of one of ROW_VECTORS inputs
//   rows_from(vector, bits, row)          their values
//   fetch_columns, columns_from           likewise, for COLUMN_VECTORS
//   store_results(turn, column, results)  takes what the step gave to `set_result`

const STRIP_QUADS = THREADS / SLICES;
const DEPTH_QUADS = HELD * SLICES;

struct Strip { s: Sequence, head: u32, state: u32, first_column: u32 }
var<private> strip: Strip;
// Each block's rows.
var<private> state_blocks: array<mat4x4f, HELD>;

// Rows too long for workgroup memory are loaded where they are used.
var<workgroup> staged_rows: array<vec4f, select(1u, ROW_VECTORS * STEPS * DEPTH_QUADS, STAGES_ROWS != 0u)>;
var<workgroup> staged_columns: array<vec4f, COLUMN_VECTORS * STEPS * STRIP_QUADS>;
var<workgroup> staged_results: array<vec4f, RESULTS * STEPS * STRIP_QUADS>;

// Each four threads are a square if they can be. Their reads then come in equal pairs, which a GPU serves as one.
const PAIRED = select(1u, 2u, STRIP_QUADS > 1u && SLICES <= 16u);
fn own_slice() -> u32 { return thread / PAIRED % SLICES; }
fn own_quad() -> u32 { return thread / (PAIRED * SLICES) * PAIRED + thread % PAIRED; }
fn strip_column() -> u32 { return strip.first_column + 4u * own_quad(); }
fn held_row(block: u32) -> u32 { return 4u * (block * SLICES + own_slice()); }
fn sum_slices(terms: vec4f) -> vec4f { return sum_across(terms, PAIRED * SLICES, PAIRED); }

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

// The same, and takes the state from `carry`.
fn begin_strip(group: u32) -> bool {
    if !find_strip(group, 4u * STRIP_QUADS) { return false; }
    for b in 0..HELD {
        for i in 0..4 { state_blocks[b][i] = carry_get4(carried_line(b, i).x, carried_line(b, i).y); }
        if args.is_transposed != 0u { state_blocks[b] = transpose(state_blocks[b]); }
    }
    return true;
}

fn end_strip() {
    for b in 0..HELD {
        if args.is_transposed != 0u { state_blocks[b] = transpose(state_blocks[b]); }
        for i in 0..4 { carry_set4(carried_line(b, i).x, carried_line(b, i).y, state_blocks[b][i]); }
    }
}

var<private> fetched_rows: array<vec4u, ROW_VECTORS * max(ROW_LOADS, 1u)>;
var<private> fetched_columns: array<vec4u, COLUMN_VECTORS * COLUMN_LOADS>;

// Four elements past the end are fetched from the last four, and turns past the end from the last.
fn nearest_quad(place: u32, size: u32) -> u32 { return min(place, (size - 1u) / 4u * 4u); }
fn nearest_turn(turn: u32) -> u32 { return min(turn, segment_end(strip.s) - 1u); }

fn row_values(vector: u32, bits: vec4u, row: u32) -> vec4f {
    return first_of(rows_from(vector, bits, row), columns_left(row, args.depth));
}

fn fetch_steps(first: u32) {
    for i in 0..ROW_LOADS {
        let at = i * THREADS + thread;
        let row = nearest_quad(at % DEPTH_QUADS * 4u, args.depth);
        let turn = nearest_turn(first + at / DEPTH_QUADS);
        for v in 0..ROW_VECTORS { fetched_rows[v * ROW_LOADS + i] = fetch_rows(v, turn, row); }
    }
    for i in 0..COLUMN_LOADS {
        let at = i * THREADS + thread;
        let column = nearest_quad(strip.first_column + at % STRIP_QUADS * 4u, args.width);
        let turn = nearest_turn(first + at / STRIP_QUADS);
        for v in 0..COLUMN_VECTORS { fetched_columns[v * COLUMN_LOADS + i] = fetch_columns(v, turn, column); }
    }
}

fn stage_steps() {
    for i in 0..ROW_LOADS {
        let at = i * THREADS + thread;
        for v in 0..ROW_VECTORS {
            let values = row_values(v, fetched_rows[v * ROW_LOADS + i], at % DEPTH_QUADS * 4u);
            if at < STEPS * DEPTH_QUADS { staged_rows[v * STEPS * DEPTH_QUADS + at] = values; }
        }
    }
    for i in 0..COLUMN_LOADS {
        let at = i * THREADS + thread;
        let column = strip.first_column + at % STRIP_QUADS * 4u;
        for v in 0..COLUMN_VECTORS {
            let values = columns_from(v, fetched_columns[v * COLUMN_LOADS + i], column);
            if at < STEPS * STRIP_QUADS {
                staged_columns[v * STEPS * STRIP_QUADS + at] = first_of(values, columns_left(column, args.width));
            }
        }
    }
}

fn flush_steps(first: u32) {
    workgroupBarrier();
    for at in strided(min(STEPS, segment_end(strip.s) - first) * STRIP_QUADS) {
        var results: array<vec4f, 3>;
        for r in 0..RESULTS { results[r] = staged_results[r * STEPS * STRIP_QUADS + at]; }
        let column = strip.first_column + at % STRIP_QUADS * 4u;
        if column < args.width { store_results(first + at / STRIP_QUADS, column, results); }
    }
}

// A turn, and its place among those that are staged.
struct Turn { index: u32, place: u32 }

generator turns() {
    fetch_steps(args.first_step);
    for (var first = args.first_step; first < segment_end(strip.s); first += STEPS) {
        stage_steps();
        fetch_steps(first + STEPS);
        workgroupBarrier();
        for (var place = 0u; place < min(STEPS, segment_end(strip.s) - first); place++) {
            let turn = Turn(first + place, place);
            yield turn;
        }
        flush_steps(first);
    }
}

fn rows_at(vector: u32, turn: Turn, block: u32) -> vec4f {
    if STAGES_ROWS == 0u {
        let row = held_row(block);
        return row_values(vector, fetch_rows(vector, turn.index, nearest_quad(row, args.depth)), row);
    }
    return staged_rows[(vector * STEPS + turn.place) * DEPTH_QUADS + held_row(block) / 4u];
}

fn columns_at(vector: u32, turn: Turn) -> vec4f {
    return staged_columns[(vector * STEPS + turn.place) * STRIP_QUADS + own_quad()];
}

fn set_result(result: u32, turn: Turn, values: vec4f) {
    if own_slice() == 0u { staged_results[(result * STEPS + turn.place) * STRIP_QUADS + own_quad()] = values; }
}
