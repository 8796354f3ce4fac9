// What the chunked scans on cooperative matrices share. Mirrors ops/recurrent/chunks.rs.
//
// A workgroup takes a strip of a state, and a subgroup MATRIX columns of it, as PAIRS pairs of matrices. A CHUNK of
// steps of the two tensors along the state's rows, `a` and `b`, is staged in workgroup memory.
// The kernel's file defines:
//
//   depth_units(step, row)   eight elements of each

// The units of 16 bytes in a step's a or b.
const DEPTH_UNITS = PAIRS * CHUNK / 8u;
const DEPTH_PITCH = DEPTH_UNITS + 1u;
const STRIP_COLUMNS = THREADS / SUBGROUP * MATRIX;
var<workgroup> chunk_a: array<vec4f, CHUNK * DEPTH_PITCH>;
var<workgroup> chunk_b: array<vec4f, CHUNK * DEPTH_PITCH>;

var<private> state_matrices: array<Matrices, PAIRS>;
var<private> next_units: array<array<vec4u, 2>, DEPTH_LOADS>;

// A chunk's steps of a subgroup's columns, as an operand.
alias Fragments = array<FragmentB, 2>;

// Zeros past the end of the steps and of the rows.
fn fetch_a_and_b(first: u32, end: u32) {
    for i in 0..DEPTH_LOADS {
        let step = first + (i * THREADS + thread) / DEPTH_UNITS;
        let row = (i * THREADS + thread) % DEPTH_UNITS * 8u;
        next_units[i] = array<vec4u, 2>();
        if step < end && row < args.depth { next_units[i] = depth_units(step, row); }
    }
}

fn stage_a_and_b() {
    for i in 0..DEPTH_LOADS {
        let at = i * THREADS + thread;
        if at < CHUNK * DEPTH_UNITS {
            chunk_a[at + at / DEPTH_UNITS] = bitcast<vec4f>(next_units[i][0]);
            chunk_b[at + at / DEPTH_UNITS] = bitcast<vec4f>(next_units[i][1]);
        }
    }
}

// Of a block of steps, and a block of the state's rows.
fn depth_at(steps: u32, rows: u32) -> u32 { return steps * MATRIX * DEPTH_PITCH + rows * MATRIX / 8u; }

fn depth_fragment(is_b: bool, steps: u32, rows: u32) -> FragmentA {
    if is_b { return coopLoadT<FragmentA>(&chunk_b[depth_at(steps, rows)], DEPTH_PITCH); }
    return coopLoadT<FragmentA>(&chunk_a[depth_at(steps, rows)], DEPTH_PITCH);
}

fn transposed_depth_fragment(is_b: bool, steps: u32, rows: u32) -> FragmentA {
    if is_b { return coopLoad<FragmentA>(&chunk_b[depth_at(steps, rows)], DEPTH_PITCH); }
    return coopLoad<FragmentA>(&chunk_a[depth_at(steps, rows)], DEPTH_PITCH);
}

// A block of rows of a bᵀ, or of b bᵀ.
fn products_with_b(is_b: bool, steps: u32) -> Matrices {
    var sums = Matrices();
    for (var rows = 0u; rows < 2u * PAIRS; rows++) {
        let own = depth_fragment(is_b, steps, rows);
        for j in 0..2 {
            sums[j] = coopMultiplyAdd(own, coopLoad<FragmentB>(&chunk_b[depth_at(j, rows)], DEPTH_PITCH), sums[j]);
        }
    }
    return sums;
}

// Where one of a lane's values is among two matrices that lie one above the other: its row and its column.
fn stacked_place(quad: u32) -> vec2u {
    let column = strip.first_column + subgroup.x * MATRIX + lane_column(quad) % MATRIX;
    return vec2u(lane_column(quad) / MATRIX * MATRIX + lane_row(), column);
}

// Rounds two such matrices.
fn to_fragments(own: LaneValues) -> Fragments {
    share_operands(own);
    var both: Fragments;
    for i in 0..2 { both[i] = coopLoadT<FragmentB>(&exchange[operands_at(i)], OWN_PITCH); }
    return both;
}

// OUT_OF_RANGE for the padding.
fn carried_element(pair: u32, quad: u32, element: u32) -> u32 {
    let place = stacked_place(quad) + vec2u(pair * CHUNK, element);
    let at = select(place.x * args.width + place.y, place.y * args.depth + place.x, args.is_transposed != 0u);
    let exists = place.x < args.depth && place.y < args.width;
    return select(OUT_OF_RANGE, strip.state * args.depth * args.width + at, exists);
}

fn load_state_matrices() {
    for p in 0..PAIRS {
        var own = LaneValues();
        for q in 0..QUADS {
            for e in 0..4 {
                if carried_element(p, q, e) != OUT_OF_RANGE { own[q][e] = carry_get(carried_element(p, q, e)); }
            }
        }
        state_matrices[p] = from_lanes(own);
    }
}

fn store_state_matrices() {
    for p in 0..PAIRS {
        let own = to_lanes(state_matrices[p]);
        for q in 0..QUADS {
            for e in 0..4 {
                if carried_element(p, q, e) != OUT_OF_RANGE { carry_set(carried_element(p, q, e), own[q][e]); }
            }
        }
    }
}

// Two lower triangles with a row and a column for each step.
const TRIANGLE_PITCH = CHUNK / 8u + 1u;
var<workgroup> triangles: array<vec4f, 2u * CHUNK * TRIANGLE_PITCH>;

fn triangle_at(which: u32, row: u32, column: u32) -> u32 {
    return (which * CHUNK + row) * TRIANGLE_PITCH + column / 8u;
}

// sums + a triangle, or its transpose, times x.
fn plus_triangle(sums: Matrices, which: u32, is_transposed: bool, x: Fragments) -> Matrices {
    var more = sums;
    for i in 0..2 {
        for j in 0..2 {
            if j <= i {
                let at = triangle_at(which, i * MATRIX, j * MATRIX);
                if is_transposed {
                    more[j] = coopMultiplyAdd(coopLoad<FragmentA>(&triangles[at], TRIANGLE_PITCH), x[i], more[j]);
                } else {
                    more[i] = coopMultiplyAdd(coopLoadT<FragmentA>(&triangles[at], TRIANGLE_PITCH), x[j], more[i]);
                }
            }
        }
    }
    return more;
}
