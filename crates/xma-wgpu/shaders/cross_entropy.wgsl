// z = softcap · tanh(x · multiplier / softcap), or x · multiplier;  lse = log Σ exp z
// loss = lse − (1 − smoothing) · z[label] − smoothing · mean(z) + z_loss · lse²
// dx = outer · ∂z/∂x · (softmax(z) · (1 + 2 · z_loss · lse) − target)
//
// The label's term is kept apart from the rest of the sum, so that a confident row's loss and gradient do not cancel.

// `chosen` is the label's unscaled logit.
struct Label { index: u32, is_live: bool, is_valid: bool, chosen: f32 }

// The largest unscaled logit, and the sum of the terms but the label's.
struct Statistics { largest: f32, rest: f32 }

fn is_ignored(row: u32) -> bool { return all(labels_long(row) == vec2u(args.low, args.high)); }

fn label_of(row: u32) -> Label {
    let index = labels_index(row);
    let is_live = !is_ignored(row);
    let is_valid = is_live && index < args.width;
    if is_live && !is_valid && lane == 0u { raise(); }
    return Label(index, is_live, is_valid, unscaled_logit(x_get(x_row(row) + select(0u, index, is_valid))));
}

fn unless_invalid(label: Label, value: f32) -> f32 { return select(select(0.0, not_a_number(), label.is_live), value, label.is_valid); }

fn set_loss(row: u32, label: Label) -> Statistics {
    let x = x_row(row);
    let end = select(0u, args.width, label.is_valid);
    var largest = -LARGEST;
    var mean = 0.0;
    for (var i = lane; i < end; i += THREADS) {
        let u = unscaled_logit(x_get(x + i));
        largest = larger(largest, u);
        mean += u / f32(args.width);
    }
    largest = max_over(largest);
    var rest = 0.0;
    for (var i = lane; i < end; i += THREADS) { rest += select(logit_term(unscaled_logit(x_get(x + i)), largest), 0.0, i == label.index); }
    rest = sum_over(rest);
    let log_sum = log_one_plus(rest + select(logit_term(label.chosen, largest) - 1.0, 0.0, is_finite(largest) && label.chosen == largest));
    let lse = largest * args.scale + log_sum;
    var loss = log_sum + (1.0 - args.smoothing) * args.scale * (largest - label.chosen);
    if args.smoothing > 0.0 { loss += args.smoothing * args.scale * (largest - sum_over(mean)); }
    if args.z_loss != 0.0 { loss += args.z_loss * lse * lse; }
    if lane == 0u { losses_set(row, unless_invalid(label, loss)); }
    return Statistics(largest, rest);
}

// `spread` and `label_part` are times the sum, which `outer` divides out.
struct Slope { largest: f32, pull: f32, outer: f32, spread: f32, label_part: f32 }

fn gradient_at(logit: f32, column: u32, label: Label, s: Slope) -> f32 {
    let term = logit_term(unscaled_logit(logit), s.largest);
    var inner = select(term * (1.0 + s.pull) - s.spread, term * s.pull + s.label_part, column == label.index);
    if CAPPED != 0u { inner *= tanh_and_slope(logit * args.gain).y; }
    return unless_invalid(label, select(inner * s.outer, 0.0, is_masked(logit)));
}

fn set_gradient(row: u32, label: Label, found: Statistics, dloss: f32) {
    let total = found.rest + logit_term(label.chosen, found.largest);
    let pull = select(0.0, 2.0 * args.z_loss * (found.largest * args.scale + log(total)), args.z_loss != 0.0);
    let outer = dloss * select(1.0, weight_get(0u), weight_given) * args.multiplier / total;
    let spread = args.smoothing / f32(args.width) * total;
    let s = Slope(found.largest, pull, outer, spread, args.smoothing * total - found.rest - spread);
    let at = vec2u(x_row(row), dx_row(row));
    for (var i = 2u * lane; i < args.width; i += 2u * THREADS) {
        let logits = x_get2(at.x + i, args.width - i);
        dx_set2(at.y + i, args.width - i, vec2f(gradient_at(logits.x, i, label, s), gradient_at(logits.y, i + 1u, label, s)));
    }
}

fn losses(group: u32) {
    let found = set_loss(group, label_of(group));
    if lane == 0u { statistics_set2(2u * group, 2u, vec2f(found.largest, found.rest)); }
}

fn gradient(group: u32) {
    let found = statistics_get2(2u * group, 2u);
    set_gradient(group, label_of(group), Statistics(found.x, found.y), dloss_get(group * args.dloss.inner_stride));
}

// dx may be x itself: after the barrier, each thread reads only what it then writes.
fn one_pass(group: u32) {
    let label = label_of(group);
    let found = set_loss(group, label);
    storageBarrier();
    set_gradient(group, label, found, args.gradient_scale);
}

// One workgroup. Sets weight to 1, or to 1 / the labels that count, and loss = weight · Σ losses.
fn reduce(group: u32) {
    var total = 0.0;
    var counted = 0.0;
    for (var row = lane; row < args.rows; row += THREADS) {
        total += losses_get(row);
        counted += f32(!is_ignored(row));
    }
    total = sum_over(total);
    let weight = select(1.0, 1.0 / max(sum_over(counted), 1.0), args.is_mean != 0u);
    if lane == 0u {
        loss_set(0u, total * weight);
        weight_set(0u, weight);
    }
}
