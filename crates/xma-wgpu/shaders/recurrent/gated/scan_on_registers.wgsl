// The products of scans.wgsl in f32 multiply-adds, on prelude/strips.wgsl. A thread has four columns of one step.
//
// With a decay for each channel, `q`, `k` and `entered_k` are those that prepare_on_registers.wgsl has decayed.

alias Product = LaneValues;
// Its slot among the staged columns. The first two are the caller's.
alias Operand = u32;

// The vectors along the rows.
const Q = 0u;
const K = 1u;
const ENTERED_K = 2u;

fn strip_width() -> u32 { return 4u * STRIP_QUADS; }
fn lane_place(quad: u32) -> vec2u { return own_place(); }
fn lanes_of(product: Product) -> LaneValues { return product; }
fn load_state() { load_state_blocks(); }
fn store_state() { store_state_blocks(); }

fn operand_of(values: LaneValues, slot: u32) -> Operand {
    stage_columns(slot, values[0]);
    workgroupBarrier();
    return slot;
}

fn fetch_rows(vector: u32, step: u32, row: u32) -> vec4u {
    let at = starts.xy + step * vec2u(args.q.middle_stride, args.k.middle_stride) + row;
    if vector == Q { return q_fetch(at.x, 1u, args.key - row); }
    if vector == K { return k_fetch(at.y, 1u, args.key - row); }
    return entered_k_fetch(at.y, 1u, args.key - row);
}

fn rows_from(vector: u32, bits: vec4u, row: u32) -> vec4f {
    return select(k_quad(bits, row), q_quad(bits, row), vector == Q);
}

// A record from its first triangle on.
var<workgroup> staged_record: array<vec4f, STAGED_UNITS>;
var<private> next_record: array<vec4u, RECORD_LOADS>;

fn fetch_operands(visit: Visit) {
    fetch_steps(visit.first);
    for i in 0..RECORD_LOADS {
        let unit = min(CHUNK + i * THREADS + thread, args.record_units - 1u);
        next_record[i] = records_fetch(record_start(visit.record) + 4u * unit, 1u, 4u);
    }
}

fn stage_operands() {
    stage_steps();
    for i in 0..RECORD_LOADS {
        let at = i * THREADS + thread;
        if at < STAGED_UNITS { staged_record[at] = bitcast<vec4f>(next_record[i]); }
    }
}

fn plus_solved(sums: Product, which: u32, x: Operand) -> Product {
    var more = sums[0];
    for step in 0..CHUNK {
        let place = select(vec2u(own_step(), step), vec2u(step, own_step()), IS_REVERSE != 0u);
        let entry = staged_record[which * TRIANGLE_UNITS + place.y / 4u * CHUNK + place.x][place.y % 4u];
        more = fma(vec4f(entry), columns_at(x, step), more);
    }
    return Product(more);
}

// Forward reads with the entered keys and writes with the remaining ones. Reverse has them the other way round.
fn vector_of(by_keys: bool, is_write: bool) -> u32 {
    return select(Q, select(K, ENTERED_K, entered_k_given && is_write == (IS_REVERSE != 0u)), by_keys);
}

fn read_state(visit: Visit, by_queries: bool, by_keys: bool) -> array<Product, 2> {
    let is_wanted = array(by_queries, by_keys);
    var terms = array<StepTerms, 2>();
    for step in 0..CHUNK {
        for which in 0..2 {
            let vector = vector_of(which == 1u, false);
            if is_wanted[which] { terms[which][step] = read_blocks(vector, step ^ step_order()); }
        }
    }
    var reads = array<Product, 2>();
    for which in 0..2 {
        if is_wanted[which] { reads[which][0] = scatter_sums(terms[which], true); }
    }
    return reads;
}

fn channel_totals(visit: Visit, block: u32) -> vec4f {
    let row = nearest_quad(held_row(block), args.key);
    if STAGES_ROWS != 0u { return staged_record[TRIANGLES * TRIANGLE_UNITS + row / 4u]; }
    return bitcast<vec4f>(records_fetch(triangle_start(visit.record, TRIANGLES) + row, 1u, 4u));
}

fn decay_state(visit: Visit, total: f32) {
    for b in 0..HELD {
        var totals = vec4f(total);
        if IS_PER_CHANNEL != 0u { totals = channel_totals(visit, b); }
        state_blocks[b] = scaled_lines(state_blocks[b], totals);
    }
}

fn write_state(by_keys: bool, values: LaneValues) {
    let slot = operand_of(values, 2u + u32(by_keys));
    for step in 0..CHUNK { write_blocks(vector_of(by_keys, true), step, columns_at(slot, step)); }
}

fn store_out(at: u32, left: u32, values: LaneValues, unit: u32) { out_set4(at, left, values[0]); }
fn store_kept(at: u32, left: u32, values: LaneValues, unit: u32) { kept_set_quad(at, left, values[0]); }

fn add_skip_terms(terms: LaneValues) {
    let sums = sum_slices(terms[0]);
    let at = strip.state * args.value + strip_column();
    let left = select(0u, columns_left(strip_column(), args.value), own_slice() == 0u);
    skip_terms_set4(at, left, skip_terms_get4(at, left) + sums);
}
