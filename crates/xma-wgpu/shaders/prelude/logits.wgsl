// What softmax and cross entropy share. A scaled logit is kept as args.scale · u with a positive scale, and the largest u
// is subtracted before scaling.

fn unscaled_logit(x: f32) -> f32 {
    var u = x * args.gain;
    if CAPPED != 0u { u = args.softcap * hyperbolic_tangent(u); }
    return select(u, x, is_masked(x));
}

// Without the guards of `exponential`, which would leave these kernels waiting for arithmetic, not for memory.
fn logit_term(u: f32, largest: f32) -> f32 { return exp((u - largest) * args.scale); }

// The largest unscaled logit, and the sum of the terms.
struct Statistics { largest: f32, total: f32 }

// The unscaled logits of a round. Those past the end of the row repeat others.
var<private> held_logits: array<Pack, HELD>;

fn hold_logits(start: u32, turn: u32) {
    for i in 0..HELD { held_logits[i] = x_pack(start, readable(column_at(turn, i))); }
    for i in 0..HELD { for e in 0..PACK { held_logits[i][e] = unscaled_logit(held_logits[i][e]); } }
}

// Takes in the held logits, but for the term of the column `apart`.
fn with_held_logits(so_far: Statistics, turn: u32, apart: u32) -> Statistics {
    var largest = so_far.largest;
    for i in 0..HELD { for e in 0..PACK { largest = max(largest, held_logits[i][e]); } }
    var total = so_far.total * logit_term(so_far.largest, largest);
    for i in 0..HELD {
        let column = column_at(turn, i);
        if column < args.width {
            for e in 0..PACK { total += select(0.0, logit_term(held_logits[i][e], largest), is_within(column, e) && apart - column != e); }
        }
    }
    return Statistics(largest, total);
}

fn statistics_over(own: Statistics) -> Statistics {
    let largest = max_over(own.largest);
    return Statistics(largest, sum_over(own.total * logit_term(own.largest, largest)));
}
