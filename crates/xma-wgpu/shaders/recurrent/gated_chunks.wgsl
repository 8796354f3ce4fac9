// The gated scans a chunk at a time, on prelude/chunks.wgsl and the records of prelude/gated.wgsl. With each token's
// decay since the chunk's start, `entered`, and until its end, `remaining`:
//
//   forward                                           reverse
//   r     = v − entered · k state                     dw     = REVERSE_SOLVERᵀ (remaining · k dstate) + SCORESᵀ dy
//   z     = SOLVER r                                  dv     = beta · dw
//   y     = scale · entered · q state + SCORES r      dstate = total · dstate + qᵀ (scale · entered · dy)
//   state = total · state + kᵀ (remaining · beta z)            − kᵀ (entered · dv)
//
// Without the delta rule r is v, and there are no solvers and no last term. `x` is v or dy.
// `states` gets the rounded state that each chunk reads.

// Where the sequence starts in q, k, x and out.
var<private> starts: vec4u;

fn depth_units(step: u32, row: u32) -> array<vec4u, 2> {
    let at = starts.xy + step * vec2u(args.q.middle_stride, args.k.middle_stride) + row;
    return array(q_unit(at.x), k_unit(at.y));
}

// A chunk's first step, and its record.
struct Visit { first: u32, record: u32 }

// Turns past the end repeat the last.
fn visit_at(turn: u32) -> Visit {
    let last = (strip.s.length - 1u) / CHUNK;
    let index = select(min(turn / CHUNK, last), last - min(turn / CHUNK, last), IS_REVERSE != 0u);
    return Visit(index * CHUNK, (chunks_before(strip.s) + index) * args.heads + strip.head);
}

// Of eight of a lane's values: their step, and their first column.
fn unit_place(visit: Visit, unit: u32) -> vec2u { return stacked_place(2u * unit) + vec2u(visit.first, 0u); }
fn exists_at(place: vec2u) -> bool { return place.x < strip.s.length && place.y < args.value; }

var<private> next_triangles: array<vec4u, TRIANGLE_LOADS>;
var<private> next_x: array<vec4u, LANE_UNITS>;
var<private> next_factors: array<vec4u, LANE_UNITS>;
var<private> next_last: vec4u;

fn fetch_chunk(visit: Visit) {
    fetch_a_and_b(visit.first, strip.s.length);
    for i in 0..TRIANGLE_LOADS {
        let at = i * THREADS + thread;
        let which = select(SCORES, SOLVER + IS_REVERSE, at >= TRIANGLE_UNITS && IS_DELTA != 0u);
        next_triangles[i] = records_unit(triangle_start(visit.record, which) + at % TRIANGLE_UNITS * 4u);
    }
    for u in 0..LANE_UNITS {
        let place = unit_place(visit, u);
        next_x[u] = vec4u();
        if exists_at(place) { next_x[u] = x_unit(starts.z + place.x * args.x.middle_stride + place.y); }
        next_factors[u] = records_unit(factors_start(visit.record, stacked_place(2u * u).x));
    }
    next_last = records_unit(factors_start(visit.record, CHUNK - 1u));
}

// A lane's values of x, and their tokens' factors. All but `beta` include a norm's.
struct Inputs {
    x: LaneValues,
    beta: LaneFactors,
    entered_query: LaneFactors,
    entered_key: LaneFactors,
    remaining_key: LaneFactors,
    total: f32,
}

// Stages the chunk that has been fetched, and fetches the one after it.
fn take_chunk(turn: u32) -> Inputs {
    workgroupBarrier();
    stage_a_and_b();
    for i in 0..TRIANGLE_LOADS {
        let at = i * THREADS + thread;
        let place = triangle_at(at / TRIANGLE_UNITS, at % CHUNK, at % TRIANGLE_UNITS / CHUNK * 8u);
        if at < 2u * TRIANGLE_UNITS { triangles[place] = bitcast<vec4f>(next_triangles[i]); }
    }
    var inputs: Inputs;
    let log_total = factors_of(next_last).log_decay;
    inputs.total = exponential(log_total);
    for u in 0..LANE_UNITS {
        let both = x_quads(Fetched(next_x[u], vec4u()));
        for half in 0..2 { inputs.x[2u * u + half] = both[half]; }
        let factors = factors_of(next_factors[u]);
        let entered = exponential(factors.log_decay);
        inputs.beta[u] = factors.beta;
        inputs.entered_query[u] = args.scale * factors.query * entered;
        inputs.entered_key[u] = factors.key * entered;
        inputs.remaining_key[u] = factors.key * exponential(log_total - factors.log_decay);
    }
    fetch_chunk(visit_at(turn + CHUNK));
    workgroupBarrier();
    return inputs;
}

// q state and k state, if they are wanted.
fn read_state(visit: Visit, by_queries: bool, by_keys: bool) -> array<Matrices, 2> {
    var reads = array<Matrices, 2>();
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

fn decay_state(total: f32) {
    for p in 0..PAIRS {
        for i in 0..2 { state_matrices[p][i] = state_matrices[p][i] * total; }
    }
}

// state += qᵀ values, or kᵀ values.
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

// Sets `out` to the results plus the skip times x, and `kept` to z or dw. Either may be absent.
fn store_chunk(visit: Visit, results: LaneValues, x: LaneValues, solution: LaneValues) {
    var skipped = results;
    for q in 0..QUADS {
        if skip_given { skipped[q] += own_skips[q] * x[q]; }
    }
    for u in 0..LANE_UNITS {
        let place = unit_place(visit, u);
        if out_given && exists_at(place) {
            let at = starts.w + place.x * args.out.middle_stride + place.y;
            out_set8(at, 8u, mat2x4f(skipped[2u * u], skipped[2u * u + 1u]));
        }
        if kept_given && exists_at(place) {
            let at = ((strip.s.start + place.x) * args.heads + strip.head) * args.value + place.y;
            kept_set_unit(at, bitcast<vec4u>(to_operands(solution[2u * u], solution[2u * u + 1u])));
        }
    }
}

var<private> own_skips: LaneValues;

fn begin_scan(group: u32) -> bool {
    if !find_strip(group, STRIP_COLUMNS) { return false; }
    let first = strip.s.start;
    let head = strip.head;
    starts = vec4u(q_token(first, head), k_token(first, head), x_token(first, head), out_token(first, head));
    fetch_chunk(visit_at(args.first_step));
    for q in 0..QUADS { own_skips[q] = skips_from(stacked_place(q).y); }
    load_state_matrices();
    return true;
}

fn forward(group: u32) {
    if !begin_scan(group) { return; }
    for (var turn = args.first_step; turn < segment_end(strip.s); turn += CHUNK) {
        let visit = visit_at(turn);
        let inputs = take_chunk(turn);
        let reads = read_state(visit, out_given, IS_DELTA != 0u);
        var z = inputs.x;
        if IS_DELTA != 0u { z = lane_sums(z, -1.0, scaled_lanes(to_lanes(reads[1]), inputs.entered_key)); }
        var missing = Fragments();
        if IS_DELTA != 0u || out_given { missing = to_fragments(z); }
        if IS_DELTA != 0u { z = to_lanes(plus_triangle(Matrices(), SOLVER, false, missing)); }
        decay_state(inputs.total);
        write_state(true, scaled_lanes(scaled_lanes(z, inputs.beta), inputs.remaining_key));
        var y = LaneValues();
        if out_given {
            let within = to_lanes(plus_triangle(Matrices(), SCORES, false, missing));
            y = lane_sums(within, 1.0, scaled_lanes(to_lanes(reads[0]), inputs.entered_query));
        }
        store_chunk(visit, y, inputs.x, z);
    }
    store_state_matrices();
}

// Adds the sum of each column to `skip_terms`.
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

fn reverse(group: u32) {
    if !begin_scan(group) { return; }
    var dskip = LaneValues();
    for (var turn = args.first_step; turn < segment_end(strip.s); turn += CHUNK) {
        let visit = visit_at(turn);
        let inputs = take_chunk(turn);
        var values: array<Fetched, LANE_UNITS>;
        for u in 0..LANE_UNITS {
            let place = unit_place(visit, u);
            values[u] = Fetched();
            if skip_given && exists_at(place) {
                values[u] = v_fetch_pack(v_token(strip.s.start + place.x, strip.head) + place.y);
            }
        }
        let passed = scaled_lanes(to_lanes(read_state(visit, false, true)[1]), inputs.remaining_key);
        var solved = plus_triangle(Matrices(), SCORES, true, to_fragments(inputs.x));
        // The reverse solver was staged in the solver's place.
        if IS_DELTA != 0u { solved = plus_triangle(solved, SOLVER, true, to_fragments(passed)); }
        var dw = to_lanes(solved);
        if IS_DELTA == 0u { dw = lane_sums(dw, 1.0, passed); }
        let dv = scaled_lanes(dw, inputs.beta);
        decay_state(inputs.total);
        write_state(false, scaled_lanes(inputs.x, inputs.entered_query));
        if IS_DELTA != 0u { write_state(true, lane_sums(LaneValues(), -1.0, scaled_lanes(dv, inputs.entered_key))); }
        store_chunk(visit, dv, inputs.x, dw);
        for q in 0..QUADS {
            if skip_given { dskip[q] += inputs.x[q] * v_quads(values[q / 2u])[q % 2u]; }
        }
    }
    if skip_given { add_skip_terms(dskip); }
    store_state_matrices();
}
