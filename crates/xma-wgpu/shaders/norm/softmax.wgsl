// Sets y = softmax(x · multiplier), and zeros for a row that is masked throughout.
fn forward(group: u32) {
    let row = row_at(row_index(group));
    let y_at = y_start(row.index);
    let x = logits_of(row, y_is_in_word(y_at));
    var found = Statistics(-LARGEST, 0.0);
    fetch_logits(x, 0u);
    for chunk in sweep(args.chunks, COLD, hold_logits(x, chunk_after(chunk))) {
        found = with_held_logits(found, x, chunk, OUT_OF_RANGE);
    }
    found = reduce_statistics(found);
    let share = keeping_nan(found.total, select(1.0 / found.total, 0.0, found.total == 0.0));
    for chunk in sweep_back(args.chunks, PREFETCHED, hold_logits(x, chunk - 1u)) {
        for (slot, column) in logit_packs_within(row, x, chunk) {
            var y: Pack;
            for e in 0..PACK { y[e] = logit_term(held_logits[slot][e], found.largest) * share; }
            y_set_early_pack(y_at, column, y);
        }
    }
}

struct Starts { y: u32, dy: u32, dx: u32 }
struct Inputs { y: Fetched, dy: Fetched }
var<private> fetched: array<Inputs, HELD>;
var<private> held: array<Inputs, HELD>;

// The first chunk stays in registers for the second sweep, since it is the first to leave the cache.
var<private> first_chunk: array<Inputs, HELD>;

fn fetch_chunk(at: Starts, chunk: u32) {
    for (slot, column) in packs(chunk) {
        fetched[slot] = Inputs(y_fetch_nearest(at.y, column), dy_fetch_nearest(at.dy, column));
    }
}

// Holds the chunk that was fetched, and fetches chunk `next` if the row has one.
fn hold_chunk(at: Starts, next: u32) {
    held = fetched;
    if IS_LONG == 0u { return; }
    if next == 0u {
        fetched = first_chunk;
    } else if next < args.chunks {
        fetch_chunk(at, next);
    }
}

// Sets dx = multiplier · y · (dy − Σ y · dy).
fn backward(group: u32) {
    let row = row_at(row_index(group));
    let at = Starts(y_start(row.index), dy_start(row.index), dx_start(row.index));
    var along = 0.0;
    fetch_chunk(at, 0u);
    first_chunk = fetched;
    for chunk in sweep(args.chunks, COLD, hold_chunk(at, chunk_after(chunk))) {
        for (slot, column) in packs(chunk) {
            let y = y_unpacked(held[slot].y);
            let dy = dy_unpacked(held[slot].dy);
            var terms: Pack;
            for e in 0..PACK { terms[e] = y[e] * dy[e]; }
            along = plus_terms(along, column, terms);
        }
    }
    along = reduce_sum(along);
    for chunk in sweep_back(args.chunks, PREFETCHED, hold_chunk(at, chunk - 1u)) {
        for (slot, column) in packs_within(row.width, chunk) {
            let y = y_unpacked(held[slot].y);
            var dx = dy_unpacked(held[slot].dy);
            for e in 0..PACK { dx[e] = y[e] * (dx[e] - along) * args.multiplier; }
            dx_set_pack(at.dx, column, dx);
        }
    }
}
