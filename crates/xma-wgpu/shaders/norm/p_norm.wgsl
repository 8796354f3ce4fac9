// Sets y = gain · largest · (Σ rᵖ)^(1/p), where r = |x| / largest so that no power overflows,
// or dx = dy · gain · sign(x) · r^(p − 1) / (Σ rᵖ)^(1 − 1/p).

const ANY_P = 0u;
const P_ONE = 1u;
const P_TWO = 2u;
const P_INFINITE = 3u;

// r to the power p, or p − 1. For the infinite norm, 1 marks the ties.
fn power(x: f32, largest: f32, whole: bool) -> f32 {
    let ratio = opaque(abs(x) / unit_near(largest));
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

fn load_chunk(start: u32, chunk: u32) {
    for (slot, column) in packs(chunk) { held[slot] = x_pack(start, readable(column)); }
}

fn norm(group: u32) {
    let row = row_at(row_index(group));
    let x_at = x_start(row.index);
    let dx_at = dx_start(row.index);
    var largest = 0.0;
    for chunk in sweep(args.chunks, COLD, load_chunk(x_at, chunk)) {
        for slot in 0..HELD {
            for e in 0..PACK { largest = larger(largest, abs(held[slot][e])); }
        }
    }
    largest = reduce_max(largest);
    var total = 0.0;
    for chunk in sweep_back(args.chunks, WARM, load_chunk(x_at, chunk)) {
        for (slot, column) in packs_within(args.width, chunk) {
            for e in 0..PACK { total += select(0.0, power(held[slot][e], largest, true), is_within(column, e)); }
        }
    }
    total = reduce_sum(total);
    var root = total;
    if KIND == P_TWO { root = sqrt(total); }
    if KIND == ANY_P && is_finite(total) && total > 0.0 { root = pow(total, 1.0 / args.p); }
    if KIND == P_INFINITE { root = keeping_nan(total, 1.0); }
    let unit = select(unit_near(largest), largest, KIND == ANY_P || KIND == P_INFINITE);
    if thread_in_row() == 0u && row_index(group) < args.rows {
        y_set(row.index, opaque(args.gain * unit) * root);
    }
    if !dx_given { return; }
    let outer = dy_get(row.index) * args.gain * select(root / total, 1.0, KIND == P_ONE);
    for chunk in sweep(args.chunks, WARM, load_chunk(x_at, chunk)) {
        for (slot, column) in packs_within(row.width, chunk) {
            var dx: Pack;
            for e in 0..PACK { dx[e] = slope(held[slot][e], largest, outer); }
            dx_set_pack(dx_at, column, dx);
        }
    }
}
