// z = softcap · tanh(x · multiplier / softcap), or x · multiplier;  lse = log Σ exp z
// loss = lse − (1 − smoothing) · z[label] − smoothing · mean(z) + z_loss · lse²
// dx = outer · ∂z/∂x · (softmax(z) · (1 + 2 · z_loss · lse) − target)
//
// The label's term is kept apart from the rest of the sum, so that a confident row's loss and gradient do not cancel.

// `chosen` is its `logit`, unscaled.
struct Label { index: u32, is_live: bool, is_valid: bool, logit: f32, chosen: f32 }

fn is_ignored(row: u32) -> bool { return all(labels_long(row) == vec2u(args.low, args.high)); }

fn label_of(row: Row) -> Label {
    let index = labels_index(row.index);
    let is_live = !is_ignored(row.index);
    let is_valid = is_live && index < args.classes;
    if is_live && !is_valid && is_leader(row) { raise(); }
    let logit = x_get(x_start(row.index) + select(0u, index, is_valid));
    return Label(index, is_live, is_valid, logit, unscaled_logit(logit));
}

fn invalid_result(label: Label) -> f32 { return select(0.0, not_a_number(), label.is_live); }

fn share_of_mean(u: f32) -> f32 { return opaque(u / f32(args.classes)); }

fn held_mean(chunk: u32) -> f32 {
    var mean = 0.0;
    for (slot, column) in packs(chunk) {
        let u = unscaled_pack(held_logits[slot]);
        for e in 0..PACK { mean += select(0.0, share_of_mean(u[e]), column + e < args.width); }
    }
    return mean;
}

// This thread's share of the mean logit, where there is smoothing.
var<private> partial_mean: f32;

// This thread's share, once the first chunk has been fetched. The total lacks the label's term.
fn partial_statistics(row: Row, x: Logits, label: Label, turns_back: bool) -> Statistics {
    var found = edge_statistics(row, x, label.index);
    if args.smoothing > 0.0 {
        for (column, logit, place) in edge_logits(row, x) { partial_mean += share_of_mean(unscaled_logit(logit)); }
    }
    let chunks = select(0u, args.chunks, label.is_valid);
    for chunk in sweep(chunks, COLD, hold_logits(x, select(chunk + 1u, chunk_after(chunk), turns_back))) {
        found = with_held_logits(found, x, chunk, label.index);
        if args.smoothing > 0.0 { partial_mean += held_mean(chunk); }
    }
    return found;
}

fn set_loss(row: Row, label: Label, partial: Statistics) -> Statistics {
    let found = reduce_statistics(partial);
    let largest = found.largest;
    var mean = 0.0;
    if args.smoothing > 0.0 { mean = reduce_sum(partial_mean); }
    if !is_leader(row) { return found; }
    let term_less_one = logit_term(label.chosen, largest) - 1.0;
    let log_sum = log_one_plus(found.total + select(term_less_one, 0.0, is_finite(largest) && label.chosen == largest));
    let lse = largest * args.scale + log_sum;
    var loss = log_sum + (1.0 - args.smoothing) * args.scale * (largest - label.chosen);
    if args.smoothing > 0.0 { loss += args.smoothing * args.scale * (largest - mean); }
    if args.z_loss != 0.0 { loss += args.z_loss * lse * lse; }
    losses_set(row.index, select(invalid_result(label), loss, label.is_valid));
    return found;
}

// `spread` and `label_part` are times the sum, which `outer` divides out.
struct Slope { largest: f32, pull: f32, outer: f32, spread: f32, label_part: f32 }

fn gradient_at(logit: f32, is_label: bool, s: Slope) -> f32 {
    let term = logit_term(unscaled_logit(logit), s.largest);
    var inner = select(term * (1.0 + s.pull) - s.spread, term * s.pull + s.label_part, is_label);
    if CAPPED != 0u { inner *= tanh_and_slope(logit * args.gain).y; }
    return select(inner * s.outer, 0.0, is_masked(logit));
}

// `start` is that of a sweep back. If that is COLD, the last chunk has been fetched.
fn set_gradient(row: Row, x: Logits, label: Label, found: Statistics, dloss: f32, start: u32) {
    let total = found.total + logit_term(label.chosen, found.largest);
    let pull = select(0.0, 2.0 * args.z_loss * (found.largest * args.scale + log(total)), args.z_loss != 0.0);
    let outer = dloss * args.multiplier / total;
    let spread = args.smoothing / f32(args.classes) * total;
    let s = Slope(found.largest, pull, outer, spread, args.smoothing * total - found.total - spread);
    let at_label = select(invalid_result(label), gradient_at(label.logit, true, s), label.is_valid);
    // Most packs have no label, and most rows nothing but their terms, of which a masked one is already 0.
    let factor = (1.0 + pull) * outer;
    let is_plain = CAPPED == 0u && label.is_valid && args.smoothing == 0.0 && is_finite(factor);
    let dx_at = dx_start(row.index) + x.head;
    for chunk in sweep_back(args.chunks, start, hold_logits(x, chunk - 1u)) {
        for (slot, column) in packs_within(row.width, chunk) {
            let to_label = label.index - x.head - column;
            var dx = x_unpacked(held_logits[slot]);
            if is_plain && to_label >= PACK {
                for e in 0..PACK { dx[e] = logit_term(unscaled_logit(dx[e]), s.largest) * factor; }
            } else {
                for e in 0..PACK {
                    dx[e] = select(gradient_at(dx[e], false, s), at_label, !label.is_valid || to_label == e);
                }
            }
            dx_set_pack(dx_at, column, dx);
        }
    }
    for (column, logit, place) in edge_logits(row, x) {
        edges_set(place, select(gradient_at(logit, false, s), at_label, !label.is_valid || column == label.index));
    }
}

fn weighted(dloss: f32) -> f32 { return dloss * select(1.0, weight_get(0u), weight_given); }

// Each kernel fetches its first chunk before it waits for the label.
fn losses(group: u32) {
    let row = row_at(row_index(group));
    let x = logits_of(row, x_start(row.index));
    fetch_logits(x, 0u);
    let label = label_of(row);
    let found = set_loss(row, label, partial_statistics(row, x, label, false));
    if is_leader(row) { statistics_set2(2u * row.index, 2u, vec2f(found.largest, found.total)); }
}

fn gradient(group: u32) {
    let row = row_at(row_index(group));
    let x = logits_of(row, dx_start(row.index));
    fetch_logits(x, args.chunks - 1u);
    let found = statistics_get2(2u * row.index, 2u);
    let dloss = weighted(dloss_get(row.index * args.dloss.inner_stride));
    set_gradient(row, x, label_of(row), Statistics(found.x, found.y), dloss, COLD);
}

// dx may be x itself: after the barrier, each thread reads only what it then writes.
fn one_pass(group: u32) {
    let row = row_at(row_index(group));
    let x = logits_of(row, dx_start(row.index));
    fetch_logits(x, 0u);
    let dloss = weighted(args.gradient_scale);
    let label = label_of(row);
    if args.is_in_place != 0u { storageBarrier(); }
    let found = set_loss(row, label, partial_statistics(row, x, label, true));
    set_gradient(row, x, label, found, dloss, PREFETCHED);
}

// One workgroup. Sets weight to 1, or to 1 / the labels that count, and loss = weight · Σ losses.
fn reduce(group: u32) {
    var total = 0.0;
    var counted = 0.0;
    for row in strided(args.rows) {
        total += losses_get(row);
        counted += f32(!is_ignored(row));
    }
    total = reduce_sum(total);
    let weight = select(1.0, 1.0 / max(reduce_sum(counted), 1.0), args.is_mean != 0u);
    if thread == 0u {
        loss_set(0u, total * weight);
        weight_set(0u, weight);
    }
}
