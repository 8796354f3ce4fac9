// sum = x · multiplier + residual;  rstd = 1 / √(mean(sum²) + eps);  y = sum · rstd · (weight + weight_offset)

// Where a row starts in x and in the residual.
fn input_rows(row: u32) -> vec2u { return vec2u(x_row(row), residual_row(row)); }

fn sums_at(rows: vec2u, column: u32) -> vec2f {
    let left = args.width - column;
    return fma(x_get2(rows.x + column, left), vec2f(args.multiplier), residual_get2(rows.y + column, left));
}

fn gains_at(column: u32) -> vec2f { return select(vec2f(1.0), weight_get2(column, args.width - column) + args.weight_offset, weight_given); }

fn pair_sum(terms: vec2f, column: u32) -> f32 { return terms.x + select(0.0, terms.y, column + 1u < args.width); }

fn mean_square(rows: vec2u, scale: f32) -> f32 {
    var total = 0.0;
    for (var column = 2u * lane; column < args.width; column += 2u * THREADS) {
        let sums = sums_at(rows, column) * scale;
        total += pair_sum(sums * sums, column);
    }
    return sum_over(total) / f32(args.width) + args.eps * scale * scale;
}

// Sets y, and rstd and sum if they are given.
fn forward(group: u32) {
    let rows = input_rows(group);
    var square = mean_square(rows, 1.0);
    // Squares that leave f32's range are summed again, scaled by a power of two.
    let scale = select(0x1p-80f, select(1.0, 0x1p80f, square < 1e-30), is_finite(square));
    if scale != 1.0 { square = mean_square(rows, scale); }
    let inverse_root = inverseSqrt(square);
    if lane == 0u { rstd_set(group, scale * inverse_root); }
    let results = vec2u(y_row(group), sum_row(group));
    for (var column = 2u * lane; column < args.width; column += 2u * THREADS) {
        let sums = sums_at(rows, column);
        sum_set2(results.y + column, args.width - column, sums);
        // rstd itself may be subnormal, and flushed to zero.
        var scaled = sums;
        if scale != 1.0 { scaled *= scale; }
        y_set2(results.x + column, args.width - column, scaled * inverse_root * gains_at(column));
    }
}

// With n = sum · rstd and d = dy · gain, sets dresidual = rstd · (d − n · mean(d · n)) + dsum, and dx to a multiple.
fn backward(group: u32) {
    let rows = input_rows(group);
    let rstd = rstd_get(group);
    let at = vec4u(dy_row(group), dsum_row(group), dx_row(group), dresidual_row(group));
    var along = 0.0;
    for (var column = 2u * lane; column < args.width; column += 2u * THREADS) {
        along += pair_sum(dy_get2(at.x + column, args.width - column) * gains_at(column) * (sums_at(rows, column) * rstd), column);
    }
    along = sum_over(along) / f32(args.width);
    for (var column = 2u * lane; column < args.width; column += 2u * THREADS) {
        let left = args.width - column;
        let own = dy_get2(at.x + column, left) * gains_at(column) - sums_at(rows, column) * rstd * along;
        let whole = own * rstd + dsum_get2(at.y + column, left);
        dx_set2(at.z + column, left, whole * args.dx_multiplier);
        dresidual_set2(at.w + column, left, whole);
    }
}

// Sets each row of `parts` to the sum of dy · n over a run of rows.
fn weight_parts(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    var total = vec2f();
    for (var row = p.row * args.run_length; row < min(args.rows, (p.row + 1u) * args.run_length); row++) {
        total += dy_get2(dy_row(row) + p.column, p.left) * (sums_at(input_rows(row), p.column) * rstd_get(row));
    }
    parts_set2(p.row * args.width + p.column, p.left, total);
}
