// Sets y = softmax(x · multiplier), and zeros for a row that is masked throughout.
fn forward(group: u32) {
    let row = row_at(row_index(group));
    let y_at = y_start(row.index);
    let x = logits_of(row, y_at);
    fetch_logits(x, 0u);
    var found = edge_statistics(row, x, OUT_OF_RANGE);
    for chunk in sweep(args.chunks, COLD, hold_logits(x, chunk_after(chunk))) {
        found = with_held_logits(found, x, chunk, OUT_OF_RANGE);
    }
    found = reduce_statistics(found);
    let share = keeping_nan(found.total, select(1.0 / found.total, 0.0, found.total == 0.0));
    for chunk in sweep_back(args.chunks, PREFETCHED, hold_logits(x, chunk - 1u)) {
        for (slot, column) in packs_within(row.width, chunk) {
            var y = unscaled_pack(held_logits[slot]);
            for e in 0..PACK { y[e] = logit_term(y[e], found.largest) * share; }
            y_set_pack(y_at + x.head, column, y);
        }
    }
    for (column, logit, place) in edge_logits(row, x) {
        edges_set(place, logit_term(unscaled_logit(logit), found.largest) * share);
    }
}

// A dispatch of its own, since no part of a unit can be written through a binding in units of 16 bytes.
fn store_edges(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let start = y_row(item / args.edge_count);
    y_set(start + edge_column(head_from(start), item % args.edge_count), edges_get(item));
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

// Holds the chunk that was fetched, and fetches chunk `next` if the row has one past the first.
fn hold_chunk(at: Starts, next: u32) {
    held = fetched;
    if IS_LONG != 0u && next > 0u && next < args.chunks { fetch_chunk(at, next); }
}

fn set_gradient(row: Row, at: Starts, chunk: u32, inputs: array<Inputs, HELD>, along: f32) {
    for (slot, column) in packs_within(row.width, chunk) {
        let y = y_unpacked(inputs[slot].y);
        var dx = dy_unpacked(inputs[slot].dy);
        for e in 0..PACK { dx[e] = y[e] * (dx[e] - along) * args.multiplier; }
        dx_set_pack(at.dx, column, dx);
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
        for (slot, column) in packs_within(args.width, chunk) {
            let y = y_unpacked(held[slot].y);
            let dy = dy_unpacked(held[slot].dy);
            var terms: Pack;
            for e in 0..PACK { terms[e] = y[e] * dy[e]; }
            along = plus_terms(along, column, terms);
        }
    }
    along = reduce_sum(along);
    if IS_LONG != 0u {
        for before in sweep_back(args.chunks - 1u, PREFETCHED, hold_chunk(at, before)) {
            set_gradient(row, at, before + 1u, held, along);
        }
    }
    set_gradient(row, at, 0u, first_chunk, along);
}
