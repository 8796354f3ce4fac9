// y = scale · a b + bias, set or added. A workgroup makes a tile of TILE · TILE, and a thread four rows of four columns.
//
// A dispatch takes the terms from args.first_term to args.end_term. A longer sum is handed on in `carry`.

const TILE = 64u;
const DEPTH = 16u;
// The experts each have a run of the rows of a and y, or of the terms.
const GROUPED_ROWS = 1u;
const GROUPED_TERMS = 2u;

// For each term, a tile's rows of a and its columns of b in fours. One more keeps neighbouring terms in different banks.
var<workgroup> a_tile: array<array<vec4f, TILE / 4u + 1u>, DEPTH>;
var<workgroup> b_tile: array<array<vec4f, TILE / 4u + 1u>, DEPTH>;

// The term and the four that a thread loads, so that neighbouring threads read neighbouring elements.
fn share_of_tile(term_stride: u32) -> vec2u { return select(vec2u(lane / 16u, lane % 16u), vec2u(lane % 16u, lane / 16u), term_stride == 1u); }

fn remaining(first: u32, end: u32) -> u32 { return max(first, end) - first; }

// Where four lines from `first` on start. Those past the end repeat the last, and make sums that are never stored.
fn lines(first: u32, end: u32, stride: u32) -> vec4u { return min(first + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u)) * stride; }

fn store_row(batch: u32, row: u32, column: u32, sums: vec4f) {
    let left = remaining(column, args.columns);
    let carried = (batch * args.rows + row) * args.columns + column;
    var total = sums;
    if args.first_term > 0u { total += carry_get4(carried, left); }
    if args.end_term < args.terms {
        carry_set4(carried, left, total);
        return;
    }
    let at = batch * args.y.outer_stride + row * args.y.middle_stride + column;
    total = total * args.scale + bias_get4(first_bias + column, left);
    if args.add != 0u { total += y_get4(at, left); }
    y_set4(at, left, total);
}

var<private> first_bias: u32;

fn multiply(group: u32) {
    let across = (args.columns + TILE - 1u) / TILE;
    let first_column = group % across * TILE;
    let tile = group / across % args.row_tiles;
    let batch = group / across / args.row_tiles;
    var rows = vec2u(tile * TILE, args.rows);
    var terms = vec2u(args.first_term, args.end_term);
    var b_start = batch * args.b.outer_stride;
    if GROUPING == GROUPED_ROWS {
        let expert = last_starting_by(tile, TILE, 1u);
        rows = expert.start + vec2u((tile - expert.start / TILE - expert.index) * TILE, expert.length);
        b_start = expert.index * args.b.outer_stride;
        first_bias = expert.index * args.columns;
        if rows.x >= rows.y { return; }
    } else if GROUPING == GROUPED_TERMS {
        let expert = sequence_at(batch);
        terms = vec2u(max(terms.x, expert.start), min(terms.y, expert.start + expert.length));
    }

    let of_a = share_of_tile(args.a.inner_stride);
    let of_b = share_of_tile(args.b.middle_stride);
    let a_lines = batch * args.a.outer_stride + lines(rows.x + 4u * of_a.y, rows.y, args.a.middle_stride);
    let b_lines = b_start + lines(first_column + 4u * of_b.y, args.columns, args.b.inner_stride);
    let row = rows.x + lane / 16u * 4u;
    let column = first_column + lane % 16u * 4u;
    let is_inside = row < rows.y && column < args.columns;
    var sums = mat4x4f();
    for (var first = terms.x; first < terms.y; first += DEPTH) {
        var a = vec4f();
        var b = vec4f();
        if first + of_a.x < terms.y {
            let at = a_lines + (first + of_a.x) * args.a.inner_stride;
            a = vec4f(a_get(at.x), a_get(at.y), a_get(at.z), a_get(at.w));
        }
        if first + of_b.x < terms.y {
            let at = b_lines + (first + of_b.x) * args.b.middle_stride;
            b = vec4f(b_get(at.x), b_get(at.y), b_get(at.z), b_get(at.w));
        }
        workgroupBarrier();
        a_tile[of_a.x][of_a.y] = a;
        b_tile[of_b.x][of_b.y] = b;
        workgroupBarrier();
        if is_inside {
            for (var term = 0u; term < DEPTH; term++) {
                a = a_tile[term][lane / 16u];
                b = b_tile[term][lane % 16u];
                sums += mat4x4f(a.x * b, a.y * b, a.z * b, a.w * b);
            }
        }
    }
    for (var i = 0u; i < min(4u, remaining(row, rows.y)); i++) {
        store_row(batch, row + i, column, sums[0]);
        sums = mat4x4f(sums[1], sums[2], sums[3], vec4f());
    }
}
