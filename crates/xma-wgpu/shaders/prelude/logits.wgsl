// What softmax and cross entropy share. A scaled logit is kept as args.scale · u with a positive scale, and the largest
// u is subtracted before scaling.

fn unscaled_logit(x: f32) -> f32 {
    if GAINED == 0u { return x; }
    var u = x * args.gain;
    if CAPPED != 0u { u = args.softcap * hyperbolic_tangent(u); }
    return select(u, x, is_masked(x));
}

// Without the guards of `exponential`, which would leave these kernels waiting for arithmetic, not for memory.
fn logit_term(u: f32, largest: f32) -> f32 { return exp2((u - largest) * args.binary_scale); }

// The largest unscaled logit, and the sum of the terms.
struct Statistics { largest: f32, total: f32 }

// A row of x has args.classes logits, and is swept over a body of args.width. With HAS_EDGES the body starts after a
// `head`, at a multiple of eight elements, so that it is made of whole packs wherever the row starts. The
// args.edge_count logits on either side are taken one at a time. Their results go to `edges`, for `store_edges`.
struct Logits { start: u32, head: u32 }

// `aligned` is where the row starts in the tensor whose packs are whole: the result, or else x.
fn head_from(aligned: u32) -> u32 { return HAS_EDGES * ((0u - args.phase - aligned) % 8u); }
fn edge_column(head: u32, edge: u32) -> u32 { return select(args.width + edge, edge, edge < head); }

fn logits_of(row: Row, aligned: u32) -> Logits { return Logits(x_start(row.index), head_from(aligned)); }

fn edges_of(row: Row) -> u32 { return select(0u, args.edge_count, HAS_EDGES != 0u && row.width > 0u); }

// This thread's share. `place` is that of the result in `edges`.
generator edge_logits(ROW, LOGITS) {
    for (var edge = thread_in_row(); edge < edges_of(ROW); edge += row_threads()) {
        let column = edge_column(LOGITS.head, edge);
        let logit = x_get(LOGITS.start + column);
        let place = ROW.index * args.edge_count + edge;
        yield column, logit, place;
    }
}

var<private> fetched_logits: array<Fetched, HELD>;

// As they were loaded, which takes the fewest registers. Those outside the row repeat others.
var<private> held_logits: array<Fetched, HELD>;

fn fetch_logits(x: Logits, chunk: u32) {
    if chunk >= args.chunks { return; }
    for (slot, column) in packs(chunk) { fetched_logits[slot] = x_fetch_nearest(x.start + x.head, column); }
}

// Holds the chunk that was fetched, and fetches chunk `next` if the row has one.
fn hold_logits(x: Logits, next: u32) {
    held_logits = fetched_logits;
    if IS_LONG != 0u { fetch_logits(x, next); }
}

fn unscaled_pack(bits: Fetched) -> Pack {
    var u = x_unpacked(bits);
    for e in 0..PACK { u[e] = unscaled_logit(u[e]); }
    return u;
}

// The same statistics, against a largest that is at least `u`.
fn raised_to(found: Statistics, u: f32) -> Statistics {
    let largest = max(found.largest, u);
    return Statistics(largest, found.total * logit_term(found.largest, largest));
}

// Of this thread's edges, but for the term of the column `left_out`.
fn edge_statistics(row: Row, x: Logits, left_out: u32) -> Statistics {
    var found = Statistics(-LARGEST, 0.0);
    for (column, logit, place) in edge_logits(row, x) {
        found = raised_to(found, unscaled_logit(logit));
        found.total += select(logit_term(unscaled_logit(logit), found.largest), 0.0, column == left_out);
    }
    return found;
}

// Takes in a pack, but for the terms outside the body and that of the element `left_out`, if `has_gaps`.
fn with_pack(so_far: Statistics, u: Pack, column: u32, has_gaps: bool, left_out: u32) -> Statistics {
    var largest = u[0];
    for e in 0..PACK { largest = max(largest, u[e]); }
    var found = raised_to(so_far, largest);
    for e in 0..PACK {
        let counts = !has_gaps || (is_within(column, e) && left_out != e);
        found.total += select(0.0, logit_term(u[e], found.largest), counts);
    }
    return found;
}

// Takes in the held logits, but for the term of the column `left_out`.
fn with_held_logits(so_far: Statistics, x: Logits, chunk: u32, left_out: u32) -> Statistics {
    var found = so_far;
    for (slot, column) in packs_within(args.width, chunk) {
        let place = left_out - x.head - column;
        if IS_WIDE && place >= PACK {
            found = with_pack(found, unscaled_pack(held_logits[slot]), column, false, place);
        } else {
            found = with_pack(found, unscaled_pack(held_logits[slot]), column, true, place);
        }
    }
    return found;
}

fn reduce_statistics(partial: Statistics) -> Statistics {
    let largest = reduce_max(partial.largest);
    return Statistics(largest, reduce_sum(partial.total * logit_term(partial.largest, largest)));
}
