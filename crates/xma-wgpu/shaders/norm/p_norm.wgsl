// Sets y = gain · largest · (Σ rᵖ)^(1/p), where r = |x| / largest so that no power overflows,
// or dx = dy · gain · sign(x) · r^(p − 1) / (Σ rᵖ)^(1 − 1/p).

const ANY_P = 0u;
const P_ONE = 1u;
const P_TWO = 2u;
const P_INFINITE = 3u;

// r to the power p, or p − 1. For the infinite norm, 1 marks the ties.
fn power(x: f32, largest: f32, whole: bool) -> f32 {
    let ratio = settled(abs(x) / unit_near(largest));
    if KIND == P_INFINITE { return keeping_nan(x, f32(abs(x) == largest)); }
    if KIND == ANY_P {
        // A high power could overflow, unless the largest is exactly 1.
        let r = select(select(min(divided(abs(x), largest), 1.0), 1.0, abs(x) == largest), ratio, !is_finite(largest));
        return select(abs(x), select(pow(r, select(args.p - 1.0, args.p, whole)), 0.0, x == 0.0), is_finite(x));
    }
    return select(1.0, ratio, KIND == P_TWO) * select(1.0, ratio, whole);
}

fn slope(x: f32, largest: f32, outer: f32) -> f32 {
    return keeping_nan(x, select(select(outer, -outer, x < 0.0) * power(x, largest, false), 0.0, x == 0.0));
}

// Those past the end of the row repeat others.
var<private> held: array<Pack, HELD>;

fn hold(start: u32, turn: u32) {
    for i in 0..HELD { held[i] = x_pack(start, readable(column_at(turn, i))); }
}

fn norm(group: u32) {
    let row = row_at(row_group_of(group));
    let at = vec2u(x_start(row.index), dx_start(row.index));
    var largest = 0.0;
    for (var turn = 0u; turn < args.rounds; turn++) {
        hold(at.x, turn);
        for i in 0..HELD {
            for e in 0..PACK { largest = larger(largest, abs(held[i][e])); }
        }
    }
    largest = max_over(largest);
    var total = 0.0;
    for (var left = args.rounds; left > 0u; left--) {
        if left < args.rounds { hold(at.x, left - 1u); }
        for i in 0..HELD {
            let column = column_at(left - 1u, i);
            if column < args.width {
                for e in 0..PACK { total += select(0.0, power(held[i][e], largest, true), is_within(column, e)); }
            }
        }
    }
    total = sum_over(total);
    var root = total;
    if KIND == P_TWO { root = sqrt(total); }
    if KIND == ANY_P && is_finite(total) && total > 0.0 { root = pow(total, 1.0 / args.p); }
    if KIND == P_INFINITE { root = keeping_nan(total, 1.0); }
    let unit = select(unit_near(largest), largest, KIND == ANY_P || KIND == P_INFINITE);
    if member() == 0u && row_group_of(group) < args.rows { y_set(row.index, settled(args.gain * unit) * root); }
    if !dx_given { return; }
    let outer = dy_get(row.index) * args.gain * select(root / total, 1.0, KIND == P_ONE);
    for (var turn = 0u; turn < args.rounds; turn++) {
        if turn > 0u { hold(at.x, turn); }
        for i in 0..HELD {
            let column = column_at(turn, i);
            if column < row.width {
                var dx: Pack;
                for e in 0..PACK { dx[e] = slope(held[i][e], largest, outer); }
                dx_set_pack(at.y, column, dx);
            }
        }
    }
}
