// What softmax and cross entropy share. A scaled logit is kept as args.scale · u with a positive scale, and the largest
// u is subtracted before scaling.

fn unscaled_logit(x: f32) -> f32 {
    if GAINED == 0u { return x; }
    var u = x * args.gain;
    if CAPPED != 0u { u = args.softcap * hyperbolic_tangent(u); }
    return select(u, x, is_masked(x));
}

// Without the guards of `exponential`, which would leave these kernels waiting for arithmetic, not for memory.
fn logit_term(u: f32, largest: f32) -> f32 { return exp((u - largest) * args.scale); }

// The largest unscaled logit, and the sum of the terms.
struct Statistics { largest: f32, total: f32 }

// A row of x, whose packs start `lead` elements early. Every other row of an odd width starts within a word, and half a
// word takes a load of its own, or an atomic to store.
struct Logits { start: u32, lead: u32 }

fn logits_of(row: Row, starts_in_word: bool) -> Logits {
    return Logits(x_start(row.index), u32(starts_in_word) & args.width);
}
fn column_in(x: Logits, turn: u32, pack: u32) -> u32 { return column_at(turn, pack) - x.lead; }
fn has_pack(x: Logits, column: u32) -> bool { return column + x.lead < args.width; }
fn round_width() -> u32 { return HELD * PACK * args.row_threads; }

// Whether a round has nothing outside the row, and so needs no test for each element.
fn is_inner(x: Logits, turn: u32) -> bool { return turn >= x.lead && (turn + 1u) * round_width() <= args.width; }

var<private> fetched_logits: array<Fetched, HELD>;

// Those outside the row repeat others.
var<private> held_logits: array<Pack, HELD>;

fn fetch_logits(x: Logits, turn: u32) {
    if turn >= args.rounds { return; }
    if !IS_WIDE && is_inner(x, turn) && !x_is_in_word(x.start - x.lead) {
        for i in 0..HELD { fetched_logits[i] = x_fetch_pack(x.start + column_in(x, turn, i)); }
    } else {
        for i in 0..HELD { fetched_logits[i] = x_fetch_nearest(x.start, column_in(x, turn, i)); }
    }
}

// Holds the round that was fetched, and fetches round `next` if the row has one.
fn hold_raw_logits(x: Logits, next: u32) {
    for i in 0..HELD { held_logits[i] = x_opened(fetched_logits[i]); }
    if IS_LONG != 0u { fetch_logits(x, next); }
}

fn hold_logits(x: Logits, next: u32) {
    hold_raw_logits(x, next);
    for i in 0..HELD {
        for e in 0..PACK { held_logits[i][e] = unscaled_logit(held_logits[i][e]); }
    }
}

// Takes in the held logits, but for the term of the column `apart`.
fn with_held_logits(so_far: Statistics, x: Logits, turn: u32, apart: u32) -> Statistics {
    var largest = so_far.largest;
    for i in 0..HELD {
        for e in 0..PACK { largest = max(largest, held_logits[i][e]); }
    }
    var total = so_far.total * logit_term(so_far.largest, largest);
    if is_inner(x, turn) && apart + x.lead - turn * round_width() >= round_width() {
        for i in 0..HELD {
            for e in 0..PACK { total += logit_term(held_logits[i][e], largest); }
        }
        return Statistics(largest, total);
    }
    for i in 0..HELD {
        let column = column_in(x, turn, i);
        if has_pack(x, column) {
            for e in 0..PACK {
                total += select(
                    0.0,
                    logit_term(held_logits[i][e], largest),
                    is_within(column, e) && apart - column != e,
                );
            }
        }
    }
    return Statistics(largest, total);
}

fn statistics_over(own: Statistics) -> Statistics {
    let largest = max_over(own.largest);
    return Statistics(largest, sum_over(own.total * logit_term(own.largest, largest)));
}
