// Sets the gradients of the normalised queries and keys and of the gates, from what scans.wgsl has kept.
// A workgroup takes one chunk of one key head, and each head that shares it in turn. A subgroup has MATRIX channels.
//
//   dscores = scale · lower(D ∘ dy (beta z)ᵀ)       drecalls = −strict_lower(D ∘ (beta dw) (beta z)ᵀ)
//   dq      = scale · entered · dy stateᵀ + dscores k
//   dk      = −entered · beta dw stateᵀ + drecalls k                          where the key reads
//             + remaining · beta z dstateᵀ + dscoresᵀ q + drecallsᵀ k         where it writes
//   dbeta   = dw · z
//
// A token's dg is the sum over all that is written before it and read from it on.

// The tensors along the value, of which CHUNK columns are staged at a time.
const DY = 0u;
const DW = 1u;
const Z = 2u;
// The triangles.
const DSCORES = 0u;
const DRECALLS = 1u;

// Afterwards, each token's terms of dg.
var<workgroup> slices: array<vec4f, 3u * CHUNK * TRIANGLE_PITCH>;
var<workgroup> chunk_factors: array<vec4u, CHUNK>;
// That of dscores is kept apart, since it would only cancel in dg.
var<workgroup> diagonal: array<f32, CHUNK>;

var<private> chunk_index: u32;
var<private> first_step: u32;
var<private> next_slices: array<array<vec4u, 3>, SLICE_LOADS>;
var<private> next_states: array<array<vec4u, 2>, LANE_UNITS>;

fn entry_of(step: u32, head: u32) -> u32 { return (strip.s.start + first_step + step) * args.heads + head; }
fn has_step(step: u32) -> bool { return first_step + step < strip.s.length; }

fn fetch_slices(head: u32, start: u32) {
    for i in 0..SLICE_LOADS {
        let step = (i * THREADS + thread) / (CHUNK / 8u);
        let column = start + thread % (CHUNK / 8u) * 8u;
        let token = strip.s.start + first_step + step;
        next_slices[i] = array<vec4u, 3>();
        if step < CHUNK && has_step(step) && column < args.value {
            next_slices[i][DY] = dy_unit(dy_token(token, head) + column);
            next_slices[i][DW] = dw_unit(entry_of(step, head) * args.value + column);
            next_slices[i][Z] = z_unit(z_token(token, head) + column);
        }
    }
    for u in 0..LANE_UNITS {
        let place = vec2u(subgroup.x * MATRIX + lane_row(), start + lane_column(2u * u));
        let at = kept_state_at(chunk_index * args.heads + head, place.x, place.y);
        next_states[u] = array<vec4u, 2>();
        if place.x < args.key && place.y < args.value { next_states[u] = array(states_unit(at), dstates_unit(at)); }
    }
}

// Returns this lane's share of state · dstate.
fn stage_slices() -> f32 {
    for i in 0..SLICE_LOADS {
        let at = i * THREADS + thread;
        for tensor in 0..3 {
            let place = triangle_at(tensor, at / (CHUNK / 8u), at % (CHUNK / 8u) * 8u);
            if at < TRIANGLE_UNITS { slices[place] = bitcast<vec4f>(next_slices[i][tensor]); }
        }
    }
    var terms = 0.0;
    for u in 0..LANE_UNITS {
        for which in 0..2 {
            let at = row_exchange() + (which * CHUNK + lane_column(2u * u)) / 8u;
            exchange[at] = bitcast<vec4f>(next_states[u][which]);
        }
        let state = states_quads(Fetched(next_states[u][0], vec4u()));
        let dstate = states_quads(Fetched(next_states[u][1], vec4u()));
        terms += dot(state[0], dstate[0]) + dot(state[1], dstate[1]);
    }
    return terms;
}

fn slice_fragment(tensor: u32, steps: u32, columns: u32) -> FragmentA {
    return coopLoadT<FragmentA>(&slices[triangle_at(tensor, steps * MATRIX, columns * MATRIX)], TRIANGLE_PITCH);
}

// dy stateᵀ, dw stateᵀ and z dstateᵀ. The first four subgroups also have a block of rows of dy zᵀ or of dw zᵀ.
struct ValueSums { with_states: array<Matrices, 3>, pairs: Matrices, overlap: f32 }

fn sum_over_values(head: u32, is_last: bool) -> ValueSums {
    var sums = ValueSums();
    for (var start = 0u; start < args.value; start += CHUNK) {
        workgroupBarrier();
        sums.overlap += stage_slices();
        let is_end = start + CHUNK >= args.value;
        if !(is_end && is_last) { fetch_slices(head + u32(is_end), select(start + CHUNK, 0u, is_end)); }
        workgroupBarrier();
        for i in 0..2 {
            var both: Fragments;
            for which in 0..2 { both[which] = coopLoad<FragmentB>(&exchange[operands_at(2u * which + i)], OWN_PITCH); }
            for tensor in 0..3 {
                for j in 0..2 {
                    if tensor != DW || IS_DELTA != 0u {
                        let rows = slice_fragment(tensor, j, i);
                        let so_far = sums.with_states[tensor][j];
                        sums.with_states[tensor][j] = coopMultiplyAdd(rows, both[u32(tensor == Z)], so_far);
                    }
                }
            }
            if subgroup.x < 4u {
                let own = slice_fragment(subgroup.x / 2u, subgroup.x % 2u, i);
                for j in 0..2 {
                    let at = triangle_at(Z, j * MATRIX, i * MATRIX);
                    let residuals = coopLoad<FragmentB>(&slices[at], TRIANGLE_PITCH);
                    sums.pairs[j] = coopMultiplyAdd(own, residuals, sums.pairs[j]);
                }
            }
        }
    }
    return sums;
}

// A block of rows of a triangle, with the norms' factors, and the diagonals.
fn make_triangle(pairs: Matrices, head: u32) {
    let which = subgroup.x / 2u;
    let step = subgroup.x % 2u * MATRIX + lane_row();
    let own = factors_of(chunk_factors[step]);
    let reader = select(args.scale * own.query, -own.beta * own.key, which == DRECALLS);
    var entries = to_lanes(pairs);
    for q in 0..QUADS {
        for e in 0..4 {
            let column = lane_column(q) + e;
            let other = factors_of(chunk_factors[column]);
            let entry = entries[q][e] * reader * exponential(own.log_decay - other.log_decay) * other.beta * other.key;
            if column == step && which == DSCORES { diagonal[step] = entry; }
            if column == step && which == DRECALLS && has_step(step) { dbeta_set(entry_of(step, head), entries[q][e]); }
            entries[q][e] = select(0.0, entry, column < step);
        }
        let at = triangle_at(which, step, lane_column(q));
        if q % 2u == 1u { triangles[at] = to_operands(entries[q & ~1u], entries[q]); }
    }
}

// `terms` are this lane's: what a token reads less what it writes for its own chunk, what it writes for later chunks,
// and what passes through the chunk.
fn store_dg(terms: LaneValues, head: u32) {
    share_lanes(terms);
    workgroupBarrier();
    if thread < CHUNK {
        var sums = vec4f();
        for (var column = 0u; column < STRIP_COLUMNS; column += 8u) {
            let row = column / MATRIX * MATRIX + thread % MATRIX;
            let at = row * OWN_PITCH + (thread / MATRIX * MATRIX + column % MATRIX) / 4u;
            sums += exchange[at] + exchange[at + 1u];
        }
        slices[thread] = sums;
    }
    workgroupBarrier();
    if thread >= CHUNK || !has_step(thread) { return; }
    var sum = 0.0;
    for (var step = 0u; step < CHUNK; step++) {
        sum += select(slices[step].x, slices[step].y, step < thread) + slices[step].z;
    }
    dg_set(entry_of(thread, head), select(sum, 0.0, first_step + thread == 0u && args.has_state == 0u));
}

fn key_gradients(group: u32) {
    chunk_index = group / args.key_heads;
    first_step = find_chunk(chunk_index, CHUNK);
    if first_step >= strip.s.length { return; }
    let members = args.heads / args.key_heads;
    let first_head = group % args.key_heads * members;
    fetch_slices(first_head, 0u);
    var queries = LaneValues();
    var keys = LaneValues();
    for u in 0..LANE_UNITS {
        let place = stacked_place(2u * u);
        let token = strip.s.start + first_step + place.x;
        if has_step(place.x) && place.y < args.key {
            let at = vec2u(q_token(token, first_head), k_token(token, first_head)) + place.y;
            let both = array(q_get8(at.x), k_get8(at.y));
            for half in 0..2 {
                queries[2u * u + half] = both[0][half];
                keys[2u * u + half] = both[1][half];
            }
        }
    }
    // Until the end, these are times the norms' factors.
    var query_sums = LaneValues();
    var key_sums = LaneValues();
    for (var head = first_head; head < first_head + members; head++) {
        workgroupBarrier();
        let record = chunk_index * args.heads + head;
        if thread < CHUNK { chunk_factors[thread] = records_unit(factors_start(record, thread)); }
        let sums = sum_over_values(head, head + 1u == first_head + members);
        if subgroup.x < 4u { make_triangle(sums.pairs, head); }
        workgroupBarrier();

        let log_total = factors_of(chunk_factors[CHUNK - 1u]).log_decay;
        var weights: array<LaneFactors, 3>;
        for u in 0..LANE_UNITS {
            let own = factors_of(chunk_factors[stacked_place(2u * u).x]);
            weights[DY][u] = args.scale * own.query * exponential(own.log_decay);
            weights[DW][u] = -own.beta * own.key * exponential(own.log_decay);
            weights[Z][u] = own.beta * own.key * exponential(log_total - own.log_decay);
        }
        let key_fragments = to_fragments(keys);
        var reads = array<LaneValues, 2>();
        for which in 0..2 {
            if which == DSCORES || IS_DELTA != 0u {
                let within = to_lanes(plus_triangle(Matrices(), which, false, key_fragments));
                reads[which] = lane_sums(within, 1.0, scaled_lanes(to_lanes(sums.with_states[which]), weights[which]));
            }
        }
        var writes = plus_triangle(Matrices(), DSCORES, true, to_fragments(queries));
        if IS_DELTA != 0u { writes = plus_triangle(writes, DRECALLS, true, key_fragments); }
        let within = to_lanes(writes);
        let passed = scaled_lanes(to_lanes(sums.with_states[Z]), weights[Z]);

        var terms = LaneValues();
        for q in 0..QUADS {
            let direct = diagonal[stacked_place(q).x];
            query_sums[q] += reads[DSCORES][q] + direct * keys[q];
            key_sums[q] += reads[DRECALLS][q] + within[q] + passed[q] + direct * queries[q];
            terms[q].x = dot(queries[q], reads[DSCORES][q]) + dot(keys[q], reads[DRECALLS][q] - within[q]);
            terms[q].y = dot(keys[q], passed[q]);
        }
        terms[0].z = exponential(log_total) * sums.overlap;
        if dg_given { store_dg(terms, head); }
    }
    for u in 0..LANE_UNITS {
        let place = stacked_place(2u * u);
        let own = factors_of(chunk_factors[place.x]);
        let token = strip.s.start + first_step + place.x;
        let at = (token * args.key_heads + group % args.key_heads) * args.key + place.y;
        if has_step(place.x) && place.y < args.key {
            dq_set8(at, 8u, mat2x4f(query_sums[2u * u], query_sums[2u * u + 1u]) * (1.0 / own.query));
            dk_set8(at, 8u, mat2x4f(key_sums[2u * u], key_sums[2u * u + 1u]) * (1.0 / own.key));
        }
    }
}
