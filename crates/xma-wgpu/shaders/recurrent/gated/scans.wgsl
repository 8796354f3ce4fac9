// The gated scans a chunk at a time, on the records of prelude/gated.wgsl. With each token's decay since the chunk's
// start, `entered`, and until its end, `remaining`:
//
//   forward                                           reverse
//   r     = v − entered · k state                     dw     = REVERSE_SOLVERᵀ (remaining · k dstate) + SCORESᵀ dy
//   z     = SOLVER r                                  dv     = beta · dw
//   y     = scale · entered · q state + SCORES r      dstate = total · dstate + qᵀ (scale · entered · dy)
//   state = total · state + kᵀ (remaining · beta z)            − kᵀ (entered · dv)
//
// Without the delta rule r is v, and there are no solvers and no last term. `x` is v or dy.
//
// A thread has QUADS fours of a chunk's steps and columns, in LANE_UNITS runs of neighbours. The products are those
// of a library, scan_on_matrices.wgsl or scan_on_registers.wgsl:
//
//   lane_place(quad)                       the step and the first column of a four
//   fetch_operands, stage_operands         bring in q, k and the triangles
//   operand_of(values, slot), lanes_of     from a thread's values to a product's operand, and back from its result
//   read_state(visit, by_queries, by_keys) q state and k state, if they are wanted
//   plus_solved(sums, which, operand)      adds a triangle times the operand; in reverse, its transpose
//   write_state(by_keys, values)           state += qᵀ values, or kᵀ values
//   add_skip_terms(terms)                  adds the sum of each column to `skip_terms`

// Where the sequence starts in q, k, x and out.
var<private> starts: vec4u;

// A chunk's first step, and its record.
struct Visit { first: u32, record: u32 }

fn visit_at(turn: u32) -> Visit {
    let first = first_step_at(turn, CHUNK);
    return Visit(first, chunk_entry(first, CHUNK));
}

// Of a run of a lane's values: their step, and their first column.
fn unit_place(visit: Visit, unit: u32) -> vec2u { return lane_place(2u * unit) + vec2u(visit.first, 0u); }
fn exists_at(place: vec2u) -> bool { return place.x < strip.s.length && place.y < args.value; }

var<private> next_x: array<vec4u, LANE_UNITS>;
var<private> next_factors: array<vec4u, LANE_UNITS>;
var<private> next_last: vec4u;

fn fetch_chunk(visit: Visit) {
    fetch_operands(visit);
    for u in 0..LANE_UNITS {
        let place = unit_place(visit, u);
        let at = starts.z + place.x * args.x.middle_stride + place.y;
        next_x[u] = vec4u();
        if exists_at(place) { next_x[u] = x_fetch(at, 1u, args.value - place.y); }
        next_factors[u] = records_fetch(factors_start(visit.record, lane_place(2u * u).x), 1u, 4u);
    }
    next_last = records_fetch(factors_start(visit.record, CHUNK - 1u), 1u, 4u);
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
    stage_operands();
    var inputs: Inputs;
    let log_total = factors_of(next_last).log_decay;
    inputs.total = decay_of(log_total);
    for q in 0..QUADS { inputs.x[q] = x_quad(next_x[q / 2u], lane_place(q).y); }
    for u in 0..LANE_UNITS {
        let factors = factors_of(next_factors[u]);
        let entered = exponential(factors.log_decay);
        inputs.beta[u] = factors.beta;
        inputs.entered_query[u] = args.scale * factors.query * entered;
        inputs.entered_key[u] = factors.key * entered;
        inputs.remaining_key[u] = factors.key * exponential(log_total - factors.log_decay);
    }
    if turn + CHUNK < segment_end(strip.s) { fetch_chunk(visit_at(turn + CHUNK)); }
    workgroupBarrier();
    return inputs;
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
            store_out(starts.w + place.x * args.out.middle_stride + place.y, args.value - place.y, skipped, u);
        }
        if kept_given && exists_at(place) {
            let at = ((strip.s.start + place.x) * args.heads + strip.head) * args.value + place.y;
            store_kept(at, args.value - place.y, solution, u);
        }
    }
}

var<private> own_skips: LaneValues;

fn begin_scan(group: u32) -> bool {
    if !find_strip(group, strip_width()) { return false; }
    let first = strip.s.start;
    let head = strip.head;
    starts = vec4u(q_token(first, head), k_token(first, head), x_token(first, head), out_token(first, head));
    fetch_chunk(visit_at(args.first_step));
    for q in 0..QUADS { own_skips[q] = skips_from(lane_place(q).y); }
    load_state();
    return true;
}

fn forward(group: u32) {
    if !begin_scan(group) { return; }
    for (var turn = args.first_step; turn < segment_end(strip.s); turn += CHUNK) {
        let visit = visit_at(turn);
        let inputs = take_chunk(turn);
        let reads = read_state(visit, out_given, IS_DELTA != 0u);
        var z = inputs.x;
        if IS_DELTA != 0u { z = lane_sums(z, -1.0, scaled_lanes(lanes_of(reads[1]), inputs.entered_key)); }
        var missing = Operand();
        if IS_DELTA != 0u || out_given { missing = operand_of(z, 0u); }
        if IS_DELTA != 0u { z = lanes_of(plus_solved(Product(), SOLVER, missing)); }
        var y = LaneValues();
        if out_given {
            let within = lanes_of(plus_solved(Product(), SCORES, missing));
            y = lane_sums(within, 1.0, scaled_lanes(lanes_of(reads[0]), inputs.entered_query));
        }
        store_chunk(visit, y, inputs.x, z);
        decay_state(visit, inputs.total);
        write_state(true, scaled_lanes(scaled_lanes(z, inputs.beta), inputs.remaining_key));
    }
    store_state();
}

fn reverse(group: u32) {
    if !begin_scan(group) { return; }
    let first_v = v_token(strip.s.start, strip.head);
    var dskip = LaneValues();
    for (var turn = args.first_step; turn < segment_end(strip.s); turn += CHUNK) {
        let visit = visit_at(turn);
        let inputs = take_chunk(turn);
        var values: array<vec4u, LANE_UNITS>;
        for u in 0..LANE_UNITS {
            let place = unit_place(visit, u);
            values[u] = vec4u();
            if skip_given && exists_at(place) {
                values[u] = v_fetch(first_v + place.x * args.v.middle_stride + place.y, 1u, args.value - place.y);
            }
        }
        let passed = scaled_lanes(lanes_of(read_state(visit, false, true)[1]), inputs.remaining_key);
        var solved = plus_solved(Product(), SCORES, operand_of(inputs.x, 0u));
        if IS_DELTA != 0u { solved = plus_solved(solved, REVERSE_SOLVER, operand_of(passed, 1u)); }
        var dw = lanes_of(solved);
        if IS_DELTA == 0u { dw = lane_sums(dw, 1.0, passed); }
        let dv = scaled_lanes(dw, inputs.beta);
        store_chunk(visit, dv, inputs.x, dw);
        decay_state(visit, inputs.total);
        write_state(false, scaled_lanes(inputs.x, inputs.entered_query));
        if IS_DELTA != 0u { write_state(true, lane_sums(LaneValues(), -1.0, scaled_lanes(dv, inputs.entered_key))); }
        for q in 0..QUADS {
            if skip_given { dskip[q] += inputs.x[q] * v_quad(values[q / 2u], lane_place(q).y); }
        }
    }
    if skip_given { add_skip_terms(dskip); }
    store_state();
}
