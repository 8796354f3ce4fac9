// What the matrix products share. y = scale · a b + bias is set or added, and a workgroup makes a tile of it.
//
// A dispatch takes the terms from args.first_term to args.end_term. A longer sum is handed on in `carry`.
// The tensors may be pieces of the whole, which start at args.first_expert and args.first_token.

// The experts each have a run of the rows of a and y, or of the terms.
const GROUPED_ROWS = 1u;
const GROUPED_TERMS = 2u;

// A tile's lines are its rows of a, or its columns of b. `ends` are those of the lines and of the terms.
struct Source { start: u32, first_line: u32, ends: vec2u, strides: vec2u }
struct Tile { batch: u32, first_term: u32, first_bias: u32, a: Source, b: Source, resumes: bool, suspends: bool }
var<private> tile: Tile;

// From the whole's tokens to this piece's. Those before it become 0.
fn within_piece(tokens: vec2u) -> vec2u { return max(tokens, vec2u(args.first_token)) - args.first_token; }

// Workgroups go down a band of tiles before they go across, so that those that run together share what they read.
const BAND = 8u;

// False if the workgroup has no rows.
fn find_tile(group: u32) -> bool {
    let across = (args.columns + TILE_ACROSS - 1u) / TILE_ACROSS;
    let batch = group / across / args.row_tiles;
    let place = group - batch * across * args.row_tiles;
    let band = place / (BAND * across) * BAND;
    let height = min(BAND, args.row_tiles - band);
    let down = band + (place - band * across) % height;
    var rows = vec2u(down * TILE_DOWN, args.rows);
    var terms = vec2u(args.first_term, args.end_term);
    var b_entry = batch;
    var carries = vec2u(args.resumes, args.suspends) != vec2u();
    if GROUPING == GROUPED_ROWS {
        let expert = last_starting_by(down, TILE_DOWN, 1u);
        let first = expert.start + (down - expert.start / TILE_DOWN - expert.index) * TILE_DOWN;
        rows = within_piece(vec2u(first, min(first + TILE_DOWN, expert.start + expert.length)));
        rows.y = min(rows.y, args.rows);
        b_entry = expert.index - args.first_expert;
        if b_entry >= args.bound_experts { return false; }
    } else if GROUPING == GROUPED_TERMS {
        let expert = sequence_at(args.first_expert + batch);
        let run = within_piece(expert.start + vec2u(0u, expert.length));
        // Only the dispatches that have some of its terms take an expert. The first takes one that has none.
        let taken = args.first_token + terms;
        terms = vec2u(max(terms.x, run.x), min(terms.y, run.y));
        if select(terms.x >= terms.y, carries.x, expert.length == 0u) { return false; }
        carries.x = carries.x && taken.x > expert.start;
        carries.y = carries.y && expert.length > 0u && expert.start + expert.length > taken.y;
    }
    let a_strides = vec2u(args.a.middle_stride, args.a.inner_stride);
    let a = Source(batch * args.a.outer_stride, rows.x, vec2u(rows.y, terms.y), a_strides);
    let b_strides = vec2u(args.b.inner_stride, args.b.middle_stride);
    let first_column = (place - band * across) / height * TILE_ACROSS;
    let b = Source(b_entry * args.b.outer_stride, first_column, vec2u(args.columns, terms.y), b_strides);
    let first_bias = select(0u, b_entry * args.bias.middle_stride, GROUPING == GROUPED_ROWS);
    tile = Tile(batch, terms.x, first_bias, a, b, carries.x, carries.y);
    return rows.x < rows.y;
}

// Where a load of `extent` lines and terms starts. One past the end repeats the last: such lines make sums that are
// never stored, and the caller puts zeros for such terms.
fn load_place(source: Source, place: vec2u, extent: vec2u) -> vec2u { return min(place, source.ends - extent); }
fn load_index(source: Source, place: vec2u) -> u32 {
    return source.start + place.x * source.strides.x + place.y * source.strides.y;
}

// Four columns of one of the tile's rows: where they are in y, how many of them exist, and their values.
struct Results { at: u32, left: u32, values: vec4f }

// None exist if a later dispatch goes on with the sums.
fn results_of(down: u32, across: u32, sums: vec4f) -> Results {
    let row = tile.a.first_line + down;
    let column = tile.b.first_line + across;
    if row >= tile.a.ends.x || column >= args.columns { return Results(); }
    let left = args.columns - column;
    let carried = tile.batch * args.carry.outer_stride + row * args.carry.middle_stride + column;
    var total = sums;
    if carry_given && tile.resumes { total += carry_get4(carried, left); }
    if carry_given && tile.suspends {
        carry_set4(carried, left, total);
        return Results();
    }
    let at = tile.batch * args.y.outer_stride + row * args.y.middle_stride + column;
    return Results(at, left, total * args.scale + bias_get4(tile.first_bias + column, left));
}

fn store_sums(down: u32, across: u32, sums: vec4f) {
    var four = results_of(down, across, sums);
    if four.left == 0u { return; }
    if args.add != 0u { four.values += y_get4(four.at, four.left); }
    y_set4(four.at, four.left, four.values);
}

fn store_sums8(down: u32, across: u32, low: vec4f, high: vec4f) {
    let four = results_of(down, across, low);
    var eight = mat2x4f(four.values, results_of(down, across + 4u, high).values);
    if four.left == 0u { return; }
    if args.add != 0u { eight += y_quads(y_fetch8(four.at, four.left)); }
    y_set8(four.at, four.left, eight);
}
