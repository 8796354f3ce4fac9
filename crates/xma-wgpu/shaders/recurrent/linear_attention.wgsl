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

// Zeros past the end of the steps and of the columns.
fn fetch_c(first: u32) -> vec4u {
    let place = own_place() + vec2u(first, 0u);
    if place.x >= strip.s.length || place.y >= args.width { return vec4u(); }
    return c_fetch(places_at(place.x).z + place.y, 1u, args.width - place.y);
}

fn scan(group: u32) {
    if !find_strip(group, 4u * STRIP_QUADS) { return; }
    find_starts();
    fetch_steps(args.first_step);
    var bits = fetch_c(args.first_step);
    load_state_blocks();
    for (var first = args.first_step; first < segment_end(strip.s); first += STEPS) {
        workgroupBarrier();
        stage_steps();
        stage_columns(0u, c_quad(bits, strip_column()) * args.in_scale);
        fetch_steps(first + STEPS);
        bits = fetch_c(first + STEPS);
        workgroupBarrier();
        var terms: StepTerms;
        for step in 0..STEPS {
            write_blocks(1u, step, columns_at(0u, step));
            terms[step] = read_blocks(0u, step);
        }
        let y = scatter_sums(terms, false) * args.out_scale;
        let place = own_place() + vec2u(first, 0u);
        if place.x < strip.s.length && place.y < args.width {
            y_set4(places_at(place.x).w + place.y, args.width - place.y, y);
        }
    }
    store_state_blocks();
}

// The same scan on prelude/chunks.wgsl:
//   y = out_scale · (a state + in_scale · lower(a bᵀ) c);  state += in_scale · bᵀ c

// The units of 16 bytes in a step's share of c.
const STRIP_UNITS = STRIP_COLUMNS / 8u;
const STRIP_PITCH = STRIP_UNITS + 1u;
var<workgroup> chunk_c: array<vec4f, CHUNK * STRIP_PITCH>;
var<private> next_c: array<vec4u, STRIP_LOADS>;

fn depth_units(turn: u32, row: u32) -> array<vec4u, 2> {
    return array(a_unit(places_at(turn).x + row), b_unit(places_at(turn).y + row));
}

// Zeros past the end of the steps and of the columns.
fn fetch_chunk(first: u32) {
    fetch_a_and_b(first, segment_end(strip.s));
    for i in 0..STRIP_LOADS {
        let turn = first + (i * THREADS + thread) / STRIP_UNITS;
        let column = strip.first_column + thread % STRIP_UNITS * 8u;
        next_c[i] = vec4u();
        if turn < segment_end(strip.s) && column < args.width { next_c[i] = c_unit(places_at(turn).z + column); }
    }
}

fn stage_chunk() {
    stage_a_and_b();
    for i in 0..STRIP_LOADS {
        let at = i * THREADS + thread;
        if at < CHUNK * STRIP_UNITS { chunk_c[at + at / STRIP_UNITS] = bitcast<vec4f>(next_c[i]); }
    }
}

// The first subgroups each make a block of rows of lower(a bᵀ).
fn make_scores() {
    var scores = to_lanes(products_with_b(false, subgroup.x));
    let step = subgroup.x * MATRIX + lane_row();
    for q in 0..QUADS {
        scores[q] = first_of(scores[q] * args.in_scale, columns_left(lane_column(q), step + 1u));
        if q % 2u == 1u { triangles[triangle_at(0u, step, lane_column(q))] = to_operands(scores[q & ~1u], scores[q]); }
    }
}

// Returns a · state, and then takes the chunk into the state.
fn pass_state(c: Fragments) -> Matrices {
    var y = Matrices();
    for p in 0..PAIRS {
        let rounded = to_fragments(to_lanes(state_matrices[p]));
        for i in 0..2 {
            var written = Accumulator();
            for j in 0..2 {
                y[j] = coopMultiplyAdd(depth_fragment(false, j, 2u * p + i), rounded[i], y[j]);
                written = coopMultiplyAdd(transposed_depth_fragment(true, j, 2u * p + i), c[j], written);
            }
            state_matrices[p][i] = state_matrices[p][i] + written * args.in_scale;
        }
    }
    return y;
}

fn scan_in_chunks(group: u32) {
    if !find_strip(group, STRIP_COLUMNS) { return; }
    find_starts();
    fetch_chunk(args.first_step);
    load_state_matrices();
    for (var first = args.first_step; first < segment_end(strip.s); first += CHUNK) {
        stage_chunk();
        fetch_chunk(first + CHUNK);
        workgroupBarrier();
        if subgroup.x < 2u { make_scores(); }
        var c: Fragments;
        for j in 0..2 {
            c[j] = coopLoadT<FragmentB>(&chunk_c[(j * STRIP_PITCH * 8u + subgroup.x) * MATRIX / 8u], STRIP_PITCH);
        }
        let read = pass_state(c);
        workgroupBarrier();
        let own = to_lanes(plus_triangle(read, 0u, false, c));
        for q in 0..QUADS {
            let place = stacked_place(q) + vec2u(first, 0u);
            if place.x < segment_end(strip.s) && place.y < args.width {
                y_set4(places_at(place.x).w + place.y, 4u, own[q] * args.out_scale);
            }
        }
    }
    store_state_matrices();
}
