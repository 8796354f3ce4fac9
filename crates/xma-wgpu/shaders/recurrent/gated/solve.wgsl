// Solves a chunk's triangles, and writes its record of prelude/gated.wgsl. Each of CHUNK threads takes a row.
// The kernel's file defines:
//
//   products_at(of_keys, row, quad)             four of q kᵀ up to the diagonal, or of k kᵀ past it; others are finite
//   norm_at(is_key, row)                        the factor that brings a query or a key to unit length
//   store_entries(start, row, quad, entries)    takes a triangle's last two fours, from the right

// So that a reset gate does not swamp the sum of those after it. Its exponential is 0 all the same.
const LEAST_LOG_DECAY = -128.0;

struct Gate { log_decay: f32, decay: f32, beta: f32 }
var<workgroup> chunk_gates: array<Gate, THREADS>;

// Padding neither decays nor writes.
fn gate_at(step: u32, head: u32) -> Gate {
    if step >= strip.s.length { return Gate(0.0, 1.0, 0.0); }
    let token = strip.s.start + step;
    let given = log_decay_get(log_decay_token(token, head));
    let g = select(given, LEAST_LOG_DECAY, !is_nan(given) && given < LEAST_LOG_DECAY);
    return Gate(g, decay_of(g), select(1.0, strength_get(strength_token(token, head)), strength_given));
}

// It goes from the diagonal leftwards, by substitution in f32. Decays are multiplied up, so none can overflow.
fn write_row(record: u32, first_gate: u32, row: u32) {
    let beta = chunk_gates[first_gate + row].beta;
    var log_decay = 0.0;
    // The query's factor, and the scores' and the solver's entries as they act on keys, all decayed back to the column.
    var query = 0.0;
    var solved: array<array<vec4f, CHUNK_QUADS>, 2>;
    var entries: array<mat2x4f, 3>;
    for back in 0..CHUNK {
        const column = CHUNK - 1u - back;
        const quad = column / 4u;
        let gate = chunk_gates[first_gate + column];
        let key = norm_at(true, column);
        log_decay += select(0.0, gate.log_decay, column <= row);
        query = select(query, args.scale * norm_at(false, row), column == row);
        var terms = mat2x4f();
        for q in 0..CHUNK_QUADS {
            if IS_DELTA != 0u && q >= quad {
                let products = products_at(true, column, q);
                for which in 0..2 { terms[which] += solved[which][q] * products; }
            }
        }
        let recalled = key * (vec4f(1.0) * terms);
        let score = query * key * products_at(false, row, quad)[column % 4u] - recalled[SCORES];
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
            if column % 4u == 0u { store_entries(triangle_start(record, which), row, quad, entries[which]); }
        }
    }
    let factors = vec4f(log_decay, beta, norm_at(false, row), norm_at(true, row));
    records_set_quad(factors_start(record, row), 4u, factors);
}
