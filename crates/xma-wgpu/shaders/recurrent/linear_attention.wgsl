// One scan serves linear attention and its three gradients:
//   state += in_scale · b cᵀ;  y = out_scale · aᵀ state
// over the steps in order or in reverse. It sets y, and keeps the state in `carry` between dispatches.

// Where the sequence starts in a, b, c and y.
var<private> starts: vec4u;

fn find_starts() {
    let first = strip.s.start;
    let head = strip.head;
    starts = vec4u(a_token(first, head), b_token(first, head), c_token(first, head), y_token(first, head));
}

fn places_at(turn: u32) -> vec4u {
    let strides = vec4u(args.a.middle_stride, args.b.middle_stride, args.c.middle_stride, args.y.middle_stride);
    return starts + select(turn, strip.s.length - 1u - turn, args.reverse != 0u) * strides;
}

fn fetch_rows(vector: u32, turn: u32, row: u32) -> vec4u {
    if vector == 0u { return a_fetch(places_at(turn).x + row, 1u, args.depth - row); }
    return b_fetch(places_at(turn).y + row, 1u, args.depth - row);
}

fn rows_from(vector: u32, bits: vec4u, row: u32) -> vec4f {
    return select(b_quad(bits, row), a_quad(bits, row), vector == 0u);
}

fn fetch_columns(vector: u32, turn: u32, column: u32) -> vec4u {
    return c_fetch(places_at(turn).z + column, 1u, args.width - column);
}

fn columns_from(vector: u32, bits: vec4u, column: u32) -> vec4f { return c_quad(bits, column) * args.in_scale; }

fn store_results(turn: u32, column: u32, results: array<vec4f, 3>) {
    y_set4(places_at(turn).w + column, args.width - column, results[0] * args.out_scale);
}

fn scan(group: u32) {
    if !begin_strip(group) { return; }
    find_starts();
    for turn in turns() {
        let c = columns_at(0u, turn);
        var y = vec4f();
        for b in 0..HELD {
            state_blocks[b] = plus_outer(state_blocks[b], rows_at(1u, turn, b), c);
            y = plus_product(y, state_blocks[b], rows_at(0u, turn, b));
        }
        set_result(0u, turn, sum_slices(y));
    }
    end_strip();
}

// The same scan a CHUNK of steps at a time, on cooperative matrices:
//   y = out_scale · (a state + in_scale · lower(a bᵀ) c);  state += in_scale · bᵀ c
// A workgroup takes a strip of the state, and a subgroup MATRIX columns of it, as PAIRS pairs of matrices.

// The units of 16 bytes in a step's a or b, and in its share of c.
const DEPTH_UNITS = PAIRS * CHUNK / 8u;
const STRIP_UNITS = THREADS / SUBGROUP * MATRIX / 8u;
const DEPTH_PITCH = DEPTH_UNITS + 1u;
const STRIP_PITCH = STRIP_UNITS + 1u;
var<workgroup> chunk_a: array<vec4f, CHUNK * DEPTH_PITCH>;
var<workgroup> chunk_b: array<vec4f, CHUNK * DEPTH_PITCH>;
var<workgroup> chunk_c: array<vec4f, CHUNK * STRIP_PITCH>;
var<workgroup> chunk_scores: array<vec4f, CHUNK * OWN_PITCH>;

var<private> state_matrices: array<Matrices, PAIRS>;
var<private> next_units: array<array<vec4u, 2>, DEPTH_LOADS>;
var<private> next_c: array<vec4u, STRIP_LOADS>;

// Zeros past the end of the steps, and of the rows and the columns.
fn fetch_chunk(first: u32) {
    for i in 0..DEPTH_LOADS {
        let turn = first + (i * THREADS + thread) / DEPTH_UNITS;
        let row = (i * THREADS + thread) % DEPTH_UNITS * 8u;
        next_units[i] = array<vec4u, 2>();
        if turn < segment_end(strip.s) && row < args.depth {
            next_units[i] = array(a_unit(places_at(turn).x + row), b_unit(places_at(turn).y + row));
        }
    }
    for i in 0..STRIP_LOADS {
        let turn = first + (i * THREADS + thread) / STRIP_UNITS;
        let column = strip.first_column + thread % STRIP_UNITS * 8u;
        next_c[i] = vec4u();
        if turn < segment_end(strip.s) && column < args.width { next_c[i] = c_unit(places_at(turn).z + column); }
    }
}

fn stage_chunk() {
    for i in 0..DEPTH_LOADS {
        let at = i * THREADS + thread;
        if at < CHUNK * DEPTH_UNITS {
            chunk_a[at + at / DEPTH_UNITS] = bitcast<vec4f>(next_units[i][0]);
            chunk_b[at + at / DEPTH_UNITS] = bitcast<vec4f>(next_units[i][1]);
        }
    }
    for i in 0..STRIP_LOADS {
        let at = i * THREADS + thread;
        if at < CHUNK * STRIP_UNITS { chunk_c[at + at / STRIP_UNITS] = bitcast<vec4f>(next_c[i]); }
    }
}

// Of a block of steps, and a block of the state's rows.
fn depth_at(steps: u32, rows: u32) -> u32 { return steps * MATRIX * DEPTH_PITCH + rows * MATRIX / 8u; }

// Where one of a lane's values is among two matrices that lie one above the other: its row and its column.
fn stacked_place(quad: u32) -> vec2u {
    let column = strip.first_column + subgroup.x * MATRIX + lane_column(quad) % MATRIX;
    return vec2u(lane_column(quad) / MATRIX * MATRIX + lane_row(), column);
}

// OUT_OF_RANGE for the padding.
fn carried_element(pair: u32, quad: u32, element: u32) -> u32 {
    let place = stacked_place(quad) + vec2u(pair * CHUNK, element);
    let at = select(place.x * args.width + place.y, place.y * args.depth + place.x, args.is_transposed != 0u);
    let exists = place.x < args.depth && place.y < args.width;
    return select(OUT_OF_RANGE, strip.state * args.depth * args.width + at, exists);
}

// The first subgroups each make a block of rows of lower(a bᵀ).
fn make_scores() {
    var sums = Matrices();
    for (var rows = 0u; rows < 2u * PAIRS; rows++) {
        let own = coopLoadT<FragmentA>(&chunk_a[depth_at(subgroup.x, rows)], DEPTH_PITCH);
        for j in 0..2 {
            sums[j] = coopMultiplyAdd(own, coopLoad<FragmentB>(&chunk_b[depth_at(j, rows)], DEPTH_PITCH), sums[j]);
        }
    }
    var scores = to_lanes(sums);
    let step = subgroup.x * MATRIX + lane_row();
    for q in 0..QUADS {
        scores[q] = first_of(scores[q] * args.in_scale, columns_left(lane_column(q), step + 1u));
        let at = step * OWN_PITCH + lane_column(q) / 8u;
        if q % 2u == 1u { chunk_scores[at] = to_operands(scores[q & ~1u], scores[q]); }
    }
}

// Returns a · state, and then takes the chunk into the state.
fn pass_state(c: array<FragmentB, 2>) -> Matrices {
    var y = Matrices();
    for p in 0..PAIRS {
        share_operands(to_lanes(state_matrices[p]));
        for i in 0..2 {
            let rounded = coopLoadT<FragmentB>(&exchange[operands_at(i)], OWN_PITCH);
            var written = Accumulator();
            for j in 0..2 {
                let at = depth_at(j, 2u * p + i);
                y[j] = coopMultiplyAdd(coopLoadT<FragmentA>(&chunk_a[at], DEPTH_PITCH), rounded, y[j]);
                written = coopMultiplyAdd(coopLoad<FragmentA>(&chunk_b[at], DEPTH_PITCH), c[j], written);
            }
            state_matrices[p][i] = state_matrices[p][i] + written * args.in_scale;
        }
    }
    return y;
}

fn scan_in_chunks(group: u32) {
    if !find_strip(group, 8u * STRIP_UNITS) { return; }
    find_starts();
    fetch_chunk(args.first_step);
    for p in 0..PAIRS {
        var own = LaneValues();
        for q in 0..QUADS {
            for e in 0..4 {
                if carried_element(p, q, e) != OUT_OF_RANGE { own[q][e] = carry_get(carried_element(p, q, e)); }
            }
        }
        state_matrices[p] = from_lanes(own);
    }
    for (var first = args.first_step; first < segment_end(strip.s); first += CHUNK) {
        stage_chunk();
        fetch_chunk(first + CHUNK);
        workgroupBarrier();
        if subgroup.x < 2u { make_scores(); }
        var c: array<FragmentB, 2>;
        for j in 0..2 {
            c[j] = coopLoadT<FragmentB>(&chunk_c[(j * STRIP_PITCH * 8u + subgroup.x) * MATRIX / 8u], STRIP_PITCH);
        }
        var y = pass_state(c);
        workgroupBarrier();
        for i in 0..2 {
            for j in 0..2 {
                let scores = coopLoadT<FragmentA>(&chunk_scores[(i * OWN_PITCH * 8u + j) * MATRIX / 8u], OWN_PITCH);
                if j <= i { y[i] = coopMultiplyAdd(scores, c[j], y[i]); }
            }
        }
        let own = to_lanes(y);
        for q in 0..QUADS {
            let place = stacked_place(q) + vec2u(first, 0u);
            if place.x < segment_end(strip.s) && place.y < args.width {
                y_set4(places_at(place.x).w + place.y, 4u, own[q] * args.out_scale);
            }
        }
    }
    for p in 0..PAIRS {
        let own = to_lanes(state_matrices[p]);
        for q in 0..QUADS {
            for e in 0..4 {
                if carried_element(p, q, e) != OUT_OF_RANGE { carry_set(carried_element(p, q, e), own[q][e]); }
            }
        }
    }
}
