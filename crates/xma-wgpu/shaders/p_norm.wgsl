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

fn norm(group: u32) {
    let x = x_row(group);
    var largest = 0.0;
    for (var i = lane; i < args.width; i += THREADS) { largest = larger(largest, abs(x_get(x + i))); }
    largest = max_over(largest);
    var total = 0.0;
    for (var i = lane; i < args.width; i += THREADS) { total += power(x_get(x + i), largest, true); }
    total = sum_over(total);
    var root = total;
    if KIND == P_TWO { root = sqrt(total); }
    if KIND == ANY_P && is_finite(total) && total > 0.0 { root = pow(total, 1.0 / args.p); }
    if KIND == P_INFINITE { root = keeping_nan(total, 1.0); }
    if lane == 0u { y_set(group, settled(args.gain * select(unit_near(largest), largest, KIND == ANY_P || KIND == P_INFINITE)) * root); }
    if !dx_given { return; }
    let outer = dy_get(group) * args.gain * select(root / total, 1.0, KIND == P_ONE);
    let dx = dx_row(group);
    for (var i = 2u * lane; i < args.width; i += 2u * THREADS) {
        let values = x_get2(x + i, args.width - i);
        dx_set2(dx + i, args.width - i, vec2f(slope(values.x, largest, outer), slope(values.y, largest, outer)));
    }
}
