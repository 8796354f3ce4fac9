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

fn column_in(x: Logits, chunk: u32, slot: u32) -> u32 { return column_at(chunk, slot) - x.lead; }
fn has_pack(x: Logits, column: u32) -> bool { return column + x.lead < args.width; }

// As `packs_within`, for packs that may start early.
generator logit_packs_within(ROW, LOGITS, CHUNK) {
    for slot in 0..HELD {
        let column = column_in(LOGITS, CHUNK, slot);
        if ROW.width > 0u && has_pack(LOGITS, column) {
            yield slot, column;
        }
    }
}

// Whether a chunk has nothing outside the row, and so needs no test for each element.
fn is_inner(x: Logits, chunk: u32) -> bool { return chunk >= x.lead && (chunk + 1u) * chunk_width() <= args.width; }

var<private> fetched_logits: array<Fetched, HELD>;

// Those outside the row repeat others.
var<private> held_logits: array<Pack, HELD>;

fn fetch_logits(x: Logits, chunk: u32) {
    if chunk >= args.chunks { return; }
    if !IS_WIDE && is_inner(x, chunk) && !x_is_in_word(x.start - x.lead) {
        for slot in 0..HELD { fetched_logits[slot] = x_fetch_pack(x.start + column_in(x, chunk, slot)); }
    } else {
        for slot in 0..HELD { fetched_logits[slot] = x_fetch_nearest(x.start, column_in(x, chunk, slot)); }
    }
}

// Holds the chunk that was fetched, and fetches chunk `next` if the row has one.
fn hold_raw_logits(x: Logits, next: u32) {
    for slot in 0..HELD { held_logits[slot] = x_unpacked(fetched_logits[slot]); }
    if IS_LONG != 0u { fetch_logits(x, next); }
}

fn hold_logits(x: Logits, next: u32) {
    hold_raw_logits(x, next);
    for slot in 0..HELD {
        for e in 0..PACK { held_logits[slot][e] = unscaled_logit(held_logits[slot][e]); }
    }
}

// Takes in the held logits, but for the term of the column `left_out`.
fn with_held_logits(so_far: Statistics, x: Logits, chunk: u32, left_out: u32) -> Statistics {
    var largest = so_far.largest;
    for slot in 0..HELD {
        for e in 0..PACK { largest = max(largest, held_logits[slot][e]); }
    }
    var total = so_far.total * logit_term(so_far.largest, largest);
    if is_inner(x, chunk) && left_out + x.lead - chunk * chunk_width() >= chunk_width() {
        for slot in 0..HELD {
            for e in 0..PACK { total += logit_term(held_logits[slot][e], largest); }
        }
        return Statistics(largest, total);
    }
    for slot in 0..HELD {
        let column = column_in(x, chunk, slot);
        if has_pack(x, column) {
            for e in 0..PACK {
                let term = logit_term(held_logits[slot][e], largest);
                total += select(0.0, term, is_within(column, e) && left_out - column != e);
            }
        }
    }
    return Statistics(largest, total);
}

fn reduce_statistics(partial: Statistics) -> Statistics {
    let largest = reduce_max(partial.largest);
    return Statistics(largest, reduce_sum(partial.total * logit_term(partial.largest, largest)));
}
