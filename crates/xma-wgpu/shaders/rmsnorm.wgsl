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
    let row = row_at(team_of(group));
    var scale = 1.0;
    var squares: f32;
    var mean: f32;
    // A row that needs no scale still joins the second sum, for the barriers of teams that do.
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

var<private> held_dy: array<Pack, HELD>;
var<private> held_dweight: array<Pack, HELD>;

// The sums become n.
fn hold_normalised(row: Row, turn: u32, rstd: f32) {
    hold_sums(row, turn);
    let start = dy_start(row.index);
    for i in 0..HELD {
        held_dy[i] = dy_pack(start, readable(column_at(turn, i)));
        for e in 0..PACK { held_sums[i][e] = settled(held_sums[i][e] * rstd); }
    }
}

// The team's sum of dy · n stays in registers to the end of its run, if a row takes one round.
fn flush_dweight(team: u32, pack: u32, column: u32, is_first: bool) {
    var sums = held_dweight[pack];
    if !is_first {
        let earlier = parts_pack(team * args.width, column);
        for e in 0..PACK { sums[e] += earlier[e]; }
    }
    parts_set_pack(team * args.width, column, sums);
    held_dweight[pack] = Pack();
}

// With n = sum · rstd and d = dy · gain, sets dresidual = rstd · (d − n · mean(d · n)) + dsum, and dx to a multiple.
fn backward_row(team: u32, place: u32) {
    let row = row_at(team * args.run_length + place);
    let rstd = rstd_get(row.index);
    var along = 0.0;
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold_normalised(row, turn, rstd);
        for i in 0..HELD {
            let column = column_at(turn, i);
            let weight = weight_pack(0u, readable(column));
            var part = 0.0;
            for e in 0..PACK { part += select(0.0, held_dy[i][e] * gain_of(weight[e]) * held_sums[i][e], is_within(column, e)); }
            along += select(0.0, part, column < args.width);
        }
    }
    along = sum_over(along) / f32(args.width);
    let at = vec3u(dsum_start(row.index), dx_start(row.index), dresidual_start(row.index));
    let flushes = args.rounds > 1u || place + 1u == args.run_length || row.index + 1u == args.rows;
    for (var left = args.rounds; left > 0u; left--) {
        if left < args.rounds { hold_normalised(row, left - 1u, rstd); }
        for i in 0..HELD {
            let column = column_at(left - 1u, i);
            let weight = weight_pack(0u, readable(column));
            var whole = dsum_pack(at.x, readable(column));
            if column < row.width {
                var dx: Pack;
                for e in 0..PACK {
                    whole[e] += (held_dy[i][e] * gain_of(weight[e]) - held_sums[i][e] * along) * rstd;
                    dx[e] = whole[e] * args.dx_multiplier;
                    held_dweight[i][e] += held_dy[i][e] * held_sums[i][e];
                }
                dx_set_pack(at.y, column, dx);
                dresidual_set_pack(at.z, column, whole);
                if parts_given && flushes { flush_dweight(team, i, column, args.rounds == 1u || place == 0u); }
            }
        }
    }
}

// A team takes a run of rows, and sets a row of `parts` to its share of dweight.
fn backward(group: u32) {
    for (var place = 0u; place < args.run_length; place++) { backward_row(team_of(group), place); }
}
