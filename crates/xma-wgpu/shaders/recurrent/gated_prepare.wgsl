// Sets the records of prelude/gated.wgsl. A workgroup takes one chunk of one key head: four subgroups make q kᵀ and
// k kᵀ, and then CHUNK threads take each head that shares them, a row to a thread.

// So that a reset gate does not swamp the sum of those after it. Its exponential is 0 all the same.
const LEAST_LOG_DECAY = -128.0;

struct Gate { log_decay: f32, decay: f32, beta: f32 }
var<workgroup> chunk_gates: array<Gate, THREADS>;
// The queries' factors, and then the keys'.
var<workgroup> chunk_norms: array<f32, 2u * CHUNK>;

// Where the sequence starts in q and k.
var<private> starts: vec2u;

fn depth_units(step: u32, row: u32) -> array<vec4u, 2> {
    let at = starts + step * vec2u(args.q.middle_stride, args.k.middle_stride) + row;
    return array(q_unit(at.x), k_unit(at.y));
}

fn norm_factor(step: u32, is_key: bool) -> f32 {
    if args.normalize_qk == 0u { return 1.0; }
    var squares = vec4f();
    for (var at = step * DEPTH_PITCH; at < step * DEPTH_PITCH + DEPTH_UNITS; at++) {
        let both = q_quads(Fetched(bitcast<vec4u>(select(chunk_a[at], chunk_b[at], is_key)), vec4u()));
        squares += both[0] * both[0] + both[1] * both[1];
    }
    return 1.0 / sqrt(dot(squares, vec4f(1.0)) + args.eps);
}

// Padding neither decays nor writes.
fn gate_at(step: u32, head: u32) -> Gate {
    if step >= strip.s.length { return Gate(0.0, 1.0, 0.0); }
    let token = strip.s.start + step;
    let given = log_decay_get(log_decay_token(token, head));
    let g = select(given, LEAST_LOG_DECAY, !is_nan(given) && given < LEAST_LOG_DECAY);
    return Gate(g, exponential(g), select(1.0, strength_get(strength_token(token, head)), strength_given));
}

// It goes from the diagonal leftwards, by substitution in f32. Decays are multiplied up, so none can overflow.
fn write_row(record: u32, row: u32) {
    let first_gate = thread - row;
    let beta = chunk_gates[thread].beta;
    var log_decay = 0.0;
    // The query's factor, and the scores' and the solver's entries as they act on keys, all decayed back to the column.
    var query = 0.0;
    var solved: array<array<vec4f, CHUNK_QUADS>, 2>;
    var entries: array<mat2x4f, 3>;
    for back in 0..CHUNK {
        const column = CHUNK - 1u - back;
        const quad = column / 4u;
        let gate = chunk_gates[first_gate + column];
        let key = chunk_norms[CHUNK + column];
        log_decay += select(0.0, gate.log_decay, column <= row);
        query = select(query, args.scale * chunk_norms[row], column == row);
        var terms = mat2x4f();
        for q in 0..CHUNK_QUADS {
            if IS_DELTA != 0u && q >= quad {
                let products = exchange[(CHUNK + column) * OWN_PITCH + q];
                for which in 0..2 { terms[which] += solved[which][q] * products; }
            }
        }
        let recalled = key * (vec4f(1.0) * terms);
        let score = query * key * exchange[row * OWN_PITCH + quad][column % 4u] - recalled[SCORES];
        let entry = f32(column == row) - gate.beta * recalled[SOLVER];
        entries[SCORES][quad % 2u][column % 4u] = score * select(gate.beta, 1.0, IS_BACKWARD != 0u);
        entries[SOLVER][quad % 2u][column % 4u] = entry;
        entries[REVERSE_SOLVER][quad % 2u][column % 4u] = f32(column == row) - beta * recalled[SOLVER];
        solved[SCORES][quad][column % 4u] = score * gate.beta * key;
        solved[SOLVER][quad][column % 4u] = entry * key;
        query *= gate.decay;
        for q in 0..CHUNK_QUADS {
            if IS_DELTA != 0u && q >= quad {
                for which in 0..2 { solved[which][q] *= gate.decay; }
            }
        }
        for which in 0..TRIANGLES {
            if column % 8u == 0u {
                let at = triangle_start(record, which) + 4u * (column / 8u * CHUNK + row);
                records_set_unit(at, bitcast<vec4u>(to_operands(entries[which][0], entries[which][1])));
            }
        }
    }
    let factors = vec4f(log_decay, beta, chunk_norms[row], chunk_norms[CHUNK + row]);
    records_set_unit(factors_start(record, row), bitcast<vec4u>(factors));
}

fn prepare(group: u32) {
    let chunk = group / args.key_heads;
    let first = find_chunk(chunk);
    if first >= strip.s.length { return; }
    let members = args.heads / args.key_heads;
    strip.head = group % args.key_heads * members;
    starts = vec2u(q_token(strip.s.start, strip.head), k_token(strip.s.start, strip.head));
    fetch_a_and_b(first, strip.s.length);
    var gate = gate_at(first + thread % CHUNK, strip.head + min(thread / CHUNK, members - 1u));
    stage_a_and_b();
    workgroupBarrier();
    // This leaves the rows of q kᵀ in `exchange`, and then those of k kᵀ.
    _ = to_lanes(products_with_b(subgroup.x >= 2u, subgroup.x % 2u));
    if thread < 2u * CHUNK { chunk_norms[thread] = norm_factor(thread % CHUNK, thread >= CHUNK); }
    for (var earlier = 0u; earlier < members; earlier += THREADS / CHUNK) {
        let member = earlier + thread / CHUNK;
        workgroupBarrier();
        chunk_gates[thread] = gate;
        if member + THREADS / CHUNK < members {
            gate = gate_at(first + thread % CHUNK, strip.head + member + THREADS / CHUNK);
        }
        workgroupBarrier();
        if member < members { write_row(chunk * args.heads + strip.head + member, thread % CHUNK); }
    }
}
