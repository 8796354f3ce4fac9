// What linear attention and the gated scans share: a state that stays in registers. Mirrors ops/recurrent/strips.rs.
//
// The columns of a state do not mix, so a workgroup takes a strip of them. A thread has four columns, and SLICES
// threads share their args.depth rows, with HELD blocks of four rows each. A step's inputs are vectors along the rows
// or the columns. Those of STEPS steps are staged in workgroup memory together, and so are the results.
//
// The kernel's file defines these, for a `turn` that counts the steps in the order of the scan:
//
//   load_rows(vector, turn, row)          four elements of one of ROW_VECTORS inputs, with zeros past the end
//   load_columns(vector, turn, column)    likewise, of COLUMN_VECTORS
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

fn strip_column() -> u32 { return strip.first_column + thread / SLICES * 4u; }
fn held_row(block: u32) -> u32 { return 4u * (block * SLICES + thread % SLICES); }
fn sum_slices(terms: vec4f) -> vec4f { return sum_across(terms, SLICES, 1u); }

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

// Takes the state from `carry`. False if the strip has no steps in this dispatch.
fn begin_strip(group: u32) -> bool {
    let strips = (args.width + 4u * STRIP_QUADS - 1u) / (4u * STRIP_QUADS);
    let state = group / strips;
    strip = Strip(sequence_at(state / args.heads), state % args.heads, state, group % strips * 4u * STRIP_QUADS);
    if args.first_step >= strip.s.length { return false; }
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

// Each thread's loads of one vector are in flight together. Turns past the end repeat the last.
fn stage_steps(first: u32) {
    let last = segment_end(strip.s) - 1u;
    if STAGES_ROWS != 0u {
        for v in 0..ROW_VECTORS {
            for i in 0..ROW_LOADS {
                let at = min(i * THREADS + thread, STEPS * DEPTH_QUADS - 1u);
                let values = load_rows(v, min(first + at / DEPTH_QUADS, last), at % DEPTH_QUADS * 4u);
                if i * THREADS + thread == at { staged_rows[v * STEPS * DEPTH_QUADS + at] = values; }
            }
        }
    }
    for at in strided(STEPS * STRIP_QUADS) {
        let column = strip.first_column + at % STRIP_QUADS * 4u;
        for v in 0..COLUMN_VECTORS {
            staged_columns[v * STEPS * STRIP_QUADS + at] = load_columns(v, min(first + at / STRIP_QUADS, last), column);
        }
    }
    workgroupBarrier();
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
    for (var first = args.first_step; first < segment_end(strip.s); first += STEPS) {
        stage_steps(first);
        for (var place = 0u; place < min(STEPS, segment_end(strip.s) - first); place++) {
            let turn = Turn(first + place, place);
            yield turn;
        }
        flush_steps(first);
    }
}

fn rows_at(vector: u32, turn: Turn, block: u32) -> vec4f {
    if STAGES_ROWS == 0u { return load_rows(vector, turn.index, held_row(block)); }
    return staged_rows[(vector * STEPS + turn.place) * DEPTH_QUADS + held_row(block) / 4u];
}

fn columns_at(vector: u32, turn: Turn) -> vec4f {
    return staged_columns[(vector * STEPS + turn.place) * STRIP_QUADS + thread / SLICES];
}

fn set_result(result: u32, turn: Turn, values: vec4f) {
    if thread % SLICES == 0u { staged_results[(result * STEPS + turn.place) * STRIP_QUADS + thread / SLICES] = values; }
}
