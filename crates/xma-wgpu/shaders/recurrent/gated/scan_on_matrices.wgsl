// The products of scans.wgsl on the cooperative matrices of prelude/chunks.wgsl. A subgroup has MATRIX columns, and
// `states` gets the rounded state that each chunk reads.

alias Product = Matrices;
alias Operand = Fragments;

fn strip_width() -> u32 { return STRIP_COLUMNS; }
fn lane_place(quad: u32) -> vec2u { return stacked_place(quad); }
fn lanes_of(product: Product) -> LaneValues { return to_lanes(product); }
fn operand_of(values: LaneValues, slot: u32) -> Operand { return to_fragments(values); }
fn load_state() { load_state_matrices(); }
fn store_state() { store_state_matrices(); }

fn depth_units(step: u32, row: u32) -> array<vec4u, 2> {
    let at = starts.xy + step * vec2u(args.q.middle_stride, args.k.middle_stride) + row;
    return array(q_unit(at.x), k_unit(at.y));
}

var<private> next_triangles: array<vec4u, TRIANGLE_LOADS>;

fn fetch_operands(visit: Visit) {
    fetch_a_and_b(visit.first, strip.s.length);
    for i in 0..TRIANGLE_LOADS {
        let at = i * THREADS + thread;
        let which = select(SCORES, SOLVER + IS_REVERSE, at >= TRIANGLE_UNITS && IS_DELTA != 0u);
        next_triangles[i] = records_unit(triangle_start(visit.record, which) + at % TRIANGLE_UNITS * 4u);
    }
}

fn stage_operands() {
    stage_a_and_b();
    for i in 0..TRIANGLE_LOADS {
        let at = i * THREADS + thread;
        let place = triangle_at(at / TRIANGLE_UNITS, at % CHUNK, at % TRIANGLE_UNITS / CHUNK * 8u);
        if at < 2u * TRIANGLE_UNITS { triangles[place] = bitcast<vec4f>(next_triangles[i]); }
    }
}

// Only one solver is staged.
fn plus_solved(sums: Product, which: u32, x: Operand) -> Product {
    return plus_triangle(sums, min(which, SOLVER), IS_REVERSE != 0u, x);
}

fn read_state(visit: Visit, by_queries: bool, by_keys: bool) -> array<Product, 2> {
    var reads = array<Product, 2>();
    for p in 0..PAIRS {
        let own = to_lanes(state_matrices[p]);
        for u in 0..LANE_UNITS {
            let place = stacked_place(2u * u) + vec2u(p * CHUNK, 0u);
            if states_given && place.x < args.key && place.y < args.value {
                let bits = bitcast<vec4u>(to_operands(own[2u * u], own[2u * u + 1u]));
                states_set_unit(kept_state_at(visit.record, place.x, place.y), bits);
            }
        }
        if by_queries || by_keys {
            let rounded = to_fragments(own);
            for i in 0..2 {
                for j in 0..2 {
                    for which in 0..2 {
                        if select(by_queries, by_keys, which == 1u) {
                            let rows = depth_fragment(which == 1u, j, 2u * p + i);
                            reads[which][j] = coopMultiplyAdd(rows, rounded[i], reads[which][j]);
                        }
                    }
                }
            }
        }
    }
    return reads;
}

fn decay_state(visit: Visit, total: f32) {
    for p in 0..PAIRS {
        for i in 0..2 { state_matrices[p][i] = state_matrices[p][i] * total; }
    }
}

fn write_state(by_keys: bool, values: LaneValues) {
    let rounded = to_fragments(values);
    for j in 0..2 {
        for p in 0..PAIRS {
            for i in 0..2 {
                let rows = transposed_depth_fragment(by_keys, j, 2u * p + i);
                state_matrices[p][i] = coopMultiplyAdd(rows, rounded[j], state_matrices[p][i]);
            }
        }
    }
}

fn store_out(at: u32, left: u32, values: LaneValues, unit: u32) {
    out_set8(at, 8u, mat2x4f(values[2u * unit], values[2u * unit + 1u]));
}

fn store_kept(at: u32, left: u32, values: LaneValues, unit: u32) {
    kept_set_unit(at, bitcast<vec4u>(to_operands(values[2u * unit], values[2u * unit + 1u])));
}

fn add_skip_terms(terms: LaneValues) {
    share_lanes(terms);
    let column = strip.first_column + subgroup.x * MATRIX + 4u * lane();
    if lane() >= MATRIX / 4u || column >= args.value { return; }
    let at = strip.state * args.value + column;
    var sums = skip_terms_get4(at, 4u);
    for (var row = 0u; row < CHUNK; row++) {
        sums += exchange[own_exchange() + row % MATRIX * OWN_PITCH + row / MATRIX * MATRIX / 4u + lane()];
    }
    skip_terms_set4(at, 4u, sums);
}
