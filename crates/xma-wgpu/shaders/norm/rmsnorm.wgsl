// sum = x · multiplier + residual;  rstd = 1 / √(mean(sum²) + eps);  y = sum · rstd · (weight + weight_offset)

var<private> held_sums: array<Pack, HELD>;

fn hold_sums(row: Row, turn: u32) {
    let at = vec2u(x_start(row.index), residual_start(row.index));
    for i in 0..HELD {
        let x = x_pack(at.x, readable(column_at(turn, i)));
        let residual = residual_pack(at.y, readable(column_at(turn, i)));
        for e in 0..PACK { held_sums[i][e] = fma(x[e], args.multiplier, residual[e]); }
    }
}

fn gain_of(weight: f32) -> f32 { return select(1.0, weight + args.weight_offset, weight_given); }

// Squares that leave f32's range are taken in one of these scales.
const GROW = 0x1p80f;
const SHRINK = 0x1p-80f;

// This thread's share of the row's. The last round stays held.
fn scaled_squares(row: Row, scale: f32) -> f32 {
    var squares = 0.0;
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold_sums(row, turn);
        for i in 0..HELD {
            let column = column_at(turn, i);
            var part = 0.0;
            for e in 0..PACK {
                let scaled = select(0.0, settled(held_sums[i][e] * scale), is_within(column, e));
                part = fma(scaled, scaled, part);
            }
            squares += select(0.0, part, column < args.width);
        }
    }
    return squares;
}

// Sets y, and rstd and sum if they are given.
fn forward(group: u32) {
    let row = row_at(row_group_of(group));
    var scale = 1.0;
    var squares: f32;
    var mean: f32;
    // A row that needs no scale still joins the second sum, for the barriers of row groups that do.
    for (var attempt = 0u; attempt < 2u; attempt++) {
        if attempt == 0u || scale != 1.0 { squares = scaled_squares(row, scale); }
        mean = sum_over(squares) / f32(args.width) + settled(args.eps * scale) * scale;
        if attempt == 0u { scale = select(SHRINK, select(1.0, GROW, mean < 1e-30), is_finite(mean)); }
    }
    let inverse_root = inverseSqrt(mean);
    if leads(row) { rstd_set(row.index, scale * inverse_root); }
    let at = vec2u(y_start(row.index), sum_start(row.index));
    for (var left = args.rounds; left > 0u; left--) {
        if left < args.rounds { hold_sums(row, left - 1u); }
        for i in 0..HELD {
            let column = column_at(left - 1u, i);
            var y = weight_pack(0u, readable(column));
            if column < row.width {
                // rstd itself may be subnormal, and flushed to zero.
                for e in 0..PACK { y[e] = settled(held_sums[i][e] * scale) * inverse_root * gain_of(y[e]); }
                sum_set_pack(at.y, column, held_sums[i]);
                y_set_pack(at.x, column, y);
            }
        }
    }
}

struct Inputs { x: Fetched, residual: Fetched, dy: Fetched }
var<private> fetched_inputs: array<Inputs, HELD>;
var<private> held_inputs: array<Inputs, HELD>;

// The row group's sums of dy · n, for KEPT rounds. If those are all the rounds, they stay in registers to the end of
// its run.
var<private> held_dweight: array<array<Pack, HELD>, KEPT>;

fn fetch_inputs(index: u32, turn: u32) {
    let row = row_at(index).index;
    let at = vec3u(x_start(row), residual_start(row), dy_start(row));
    for i in 0..HELD {
        let column = column_at(turn, i);
        fetched_inputs[i] = Inputs(
            x_fetch_nearest(at.x, column),
            residual_fetch_nearest(at.y, column),
            dy_fetch_nearest(at.z, column),
        );
    }
}

// Holds the round that was fetched, and fetches round `next`, or else the next row's first. Short rows are faster
// without that, since more workgroups then share a processor.
fn hold_inputs(index: u32, next: u32, is_last_row: bool) {
    if IS_LONG == 0u { fetch_inputs(index, 0u); }
    held_inputs = fetched_inputs;
    let is_over = next >= args.rounds;
    if IS_LONG != 0u && !(is_over && is_last_row) { fetch_inputs(index + u32(is_over), select(next, 0u, is_over)); }
}

fn normalised(pack: Inputs, rstd: f32) -> Pack {
    var n = x_opened(pack.x);
    let residual = residual_opened(pack.residual);
    for e in 0..PACK { n[e] = settled(fma(n[e], args.multiplier, residual[e]) * rstd); }
    return n;
}

fn flush_dweight(row_threads: u32, column: u32, sums: Pack, is_first: bool) {
    var whole = sums;
    if !is_first { whole = pack_sum(sums, parts_pack(row_threads * args.width, column)); }
    parts_set_pack(row_threads * args.width, column, whole);
}

// With n = sum · rstd and d = dy · gain, sets dresidual = rstd · (d − n · mean(d · n)) + dsum, and dx to a multiple.
fn backward_row(row_threads: u32, place: u32) {
    let index = row_threads * args.run_length + place;
    let row = row_at(index);
    let is_last = place + 1u == args.run_length;
    let rstd = rstd_get(row.index);
    // A constant for short rows, so that both passes can share their conversions.
    let rounds = select(1u, args.rounds, IS_LONG != 0u);
    var along = 0.0;
    for (var turn = 0u; turn < rounds; turn++) {
        hold_inputs(index, round_after(turn), is_last);
        for i in 0..HELD {
            let column = column_at(turn, i);
            let weight = weight_pack(0u, readable(column));
            let n = normalised(held_inputs[i], rstd);
            let dy = dy_opened(held_inputs[i].dy);
            var part = 0.0;
            for e in 0..PACK { part += select(0.0, dy[e] * gain_of(weight[e]) * n[e], is_within(column, e)); }
            along += select(0.0, part, column < args.width);
        }
    }
    along = sum_over(along) / f32(args.width);
    let at = vec3u(dsum_start(row.index), dx_start(row.index), dresidual_start(row.index));
    let flushes = rounds > KEPT || is_last || row.index + 1u == args.rows;
    for (var left = rounds; left > 0u; left -= KEPT) {
        for kept in 0..KEPT {
            let turn = left - 1u - kept;
            if turn + 1u < rounds { hold_inputs(index, turn - 1u, is_last); }
            for i in 0..HELD {
                let column = column_at(turn, i);
                let weight = weight_pack(0u, readable(column));
                var whole = dsum_pack(at.x, readable(column));
                if column < row.width {
                    let n = normalised(held_inputs[i], rstd);
                    let dy = dy_opened(held_inputs[i].dy);
                    var dx: Pack;
                    for e in 0..PACK {
                        whole[e] += (dy[e] * gain_of(weight[e]) - n[e] * along) * rstd;
                        dx[e] = whole[e] * args.dx_multiplier;
                        held_dweight[kept][i][e] += dy[e] * n[e];
                    }
                    dx_set_pack(at.y, column, dx);
                    dresidual_set_pack(at.z, column, whole);
                    if parts_given && flushes {
                        flush_dweight(row_threads, column, held_dweight[kept][i], rounds == KEPT || place == 0u);
                        held_dweight[kept][i] = Pack();
                    }
                }
            }
        }
    }
}

// A row group takes a run of rows, and sets a row of `parts` to its share of dweight.
fn backward(group: u32) {
    if IS_LONG != 0u { fetch_inputs(row_group_of(group) * args.run_length, 0u); }
    for (var place = 0u; place < args.run_length; place++) { backward_row(row_group_of(group), place); }
}
