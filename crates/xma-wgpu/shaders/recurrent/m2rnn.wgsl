// z = tanh(state · W + k vᵀ);  state = forget · state + (1 − forget) · z;  y = qᵀ state
//
// The rows of a head's state do not mix, so a workgroup takes a band of them, and sets its own part of every sum over
// rows. `carry` holds the state, or its gradient, between dispatches.

struct Band {
    s: Sequence,
    head: u32,
    index: u32,
    row: u32,
    // This thread's columns that exist, and where they are within a sequence's state.
    left: u32,
    within: u32,
    // Where q, k, v and forget start.
    starts: vec4u,
}

struct Step { q: f32, k: f32, v: vec4f, forget: f32 }

var<private> band: Band;
var<workgroup> row_sums: array<vec4f, THREADS>;

fn choose_band(item: u32) {
    let head = item / args.bands % args.heads;
    let s = sequence_at(item / args.bands / args.heads);
    let row = item % args.bands * ROWS + thread_row();
    let read = min(row, args.key - 1u);
    let starts = vec4u(
        q_token(s.start, head) + read,
        k_token(s.start, head) + read,
        v_token(s.start, head) + thread_column(),
        forget_token(s.start, head),
    );
    let left = select(0u, args.value - thread_column(), row < args.key);
    band = Band(s, head, item % args.bands, row, left, (head * args.key + row) * args.value + thread_column(), starts);
}

fn state_at(entry: u32) -> u32 { return entry * args.heads * args.key * args.value + band.within; }
fn checkpoint_at(step: u32) -> u32 { return state_at(band.s.start / INTERVAL + band.s.index + step / INTERVAL); }

fn inputs_at(step: u32) -> Step {
    let strides = vec4u(args.q.middle_stride, args.k.middle_stride, args.v.middle_stride, args.forget.middle_stride);
    let at = band.starts + step * strides;
    return Step(q_get(at.x), k_get(at.y), v_get4(at.z, band.left), forget_get(at.w));
}

// z. It leaves the state in the first of the band's copies.
fn candidate_of(h: vec4f, now: Step) -> vec4f {
    publish(0u, h);
    return first_of(tanh4(times(0u, 0u, 0u) + now.k * now.v), band.left);
}

fn next_state(h: vec4f, now: Step) -> vec4f {
    return first_of(now.forget * h + (1.0 - now.forget) * candidate_of(h, now), band.left);
}

// The sum over the band's rows, for the threads of its first. A barrier must come between two calls.
fn sum_down(terms: vec4f) -> vec4f {
    const GATHERING = min(ROWS, 8u) * QUADS;
    var sums = first_of(terms, band.left);
    row_sums[thread] = sums;
    workgroupBarrier();
    if thread < GATHERING {
        for (var other = thread + GATHERING; other < THREADS; other += GATHERING) { sums += row_sums[other]; }
        row_sums[thread] = sums;
    }
    workgroupBarrier();
    if thread < QUADS {
        for (var other = thread + QUADS; other < GATHERING; other += QUADS) { sums += row_sums[other]; }
    }
    return sums;
}

// Where this band's part of y or dv is, in [slot, head, band, value].
fn part_at(step: u32) -> u32 {
    return ((slot_of(band.s, step) * args.heads + band.head) * args.bands + band.index) * args.value + thread_column();
}

// Sets the checkpoints and the parts of y.
fn forward(group: u32) {
    choose_band(group);
    if args.first_step >= band.s.length { return; }
    choose_weights(band.head);
    var h = carry_get4(state_at(band.s.index), band.left);
    for (var step = args.first_step; step < segment_end(band.s); step++) {
        if step % INTERVAL == 0u { checkpoints_set4(checkpoint_at(step), band.left, h); }
        let now = inputs_at(step);
        h = next_state(h, now);
        let y = sum_down(now.q * h);
        if thread < QUADS { y_parts_set4(part_at(step), band.left, y); }
    }
    carry_set4(state_at(band.s.index), band.left, h);
}

// A thread sums OWNED rows of dW, over one of SHARES shares of the band's rows.
const OWNED = (SIDE + ROWS - 1u) / ROWS;
const OWNERS = min(ROWS, SIDE);
var<private> dweight_sums: array<vec4f, OWNED>;

// The band's copies hold the state before the step, and the gradient of what tanh was given.
fn add_to_dweight() {
    for (var i = 0u; i < OWNED; i++) {
        let source = min(i * OWNERS + thread_row() % OWNERS, SIDE - 1u);
        var sums = vec4f();
        for (var row = thread_row() / OWNERS; row < ROWS; row += SHARES) {
            let h = band_copies[0][row * QUADS + source / 4u][source % 4u];
            sums += h * band_copies[1][row * QUADS + thread % QUADS];
        }
        dweight_sums[i] += sums;
    }
}

// Adds to [head, sequence, band, share, value, value].
fn store_dweight() {
    let share = thread_row() / OWNERS;
    let part = ((band.head * args.sequences + band.s.index) * args.bands + band.index) * SHARES + share;
    for (var i = 0u; i < OWNED; i++) {
        let source = i * OWNERS + thread_row() % OWNERS;
        let at = (part * args.value + source) * args.value + thread_column();
        let left = select(0u, args.value - thread_column(), source < args.value && share < SHARES);
        dweight_parts_set4(at, left, dweight_parts_get4(at, left) + dweight_sums[i]);
    }
}

// Sets a row's dq, dk and share of dforget, each in [slot, head, key], from its threads' terms.
fn store_row_gradients(step: u32, terms: vec4f) {
    workgroupBarrier();
    row_sums[thread] = terms;
    workgroupBarrier();
    if thread_column() > 0u || band.left == 0u { return; }
    var sums = terms;
    for (var quad = 1u; quad < QUADS; quad++) { sums += row_sums[thread + quad]; }
    let at = (slot_of(band.s, step) * args.heads + band.head) * args.key + band.row;
    dq_parts_set(at, sums.x);
    dk_parts_set(at, sums.y);
    dforget_parts_set(at, sums.z);
}

fn history_at(group: u32, step: u32) -> u32 { return 4u * (history_entry(band.s, step, group) * THREADS + thread); }

// The states of one interval are recomputed into the thread's own part of `history`, and then walked in reverse.
fn backward(group: u32) {
    choose_band(group);
    if args.first_step >= band.s.length { return; }
    choose_weights(band.head);
    let dy_start = dy_token(band.s.start, band.head) + thread_column();
    var g = carry_get4(state_at(band.s.index), band.left);
    var end = segment_end(band.s);
    while end > args.first_step {
        let first = (end - 1u) / INTERVAL * INTERVAL;
        var after = checkpoints_get4(checkpoint_at(first), band.left);
        for (var step = first; step < end; step++) {
            history_set4(history_at(group, step), 4u, after);
            after = next_state(after, inputs_at(step));
        }
        for (; end > first; end--) {
            let step = end - 1u;
            let now = inputs_at(step);
            let h = history_get4(history_at(group, step), 4u);
            let z = candidate_of(h, now);
            let dy = dy_get4(dy_start + step * args.dy.middle_stride, band.left);
            let whole = first_of(clamp_magnitude4(g + now.q * dy, args.limit), band.left);
            let inner = first_of(whole * (1.0 - now.forget) * fma(-z, z, vec4f(1.0)), band.left);
            band_copies[1][thread] = inner;
            // Its barriers publish `inner` too.
            let dv = sum_down(now.k * inner);
            if thread < QUADS { dv_parts_set4(part_at(step), band.left, dv); }
            g = whole * now.forget + times(1u, 0u, 1u);
            if dweight_parts_given { add_to_dweight(); }
            store_row_gradients(step, vec4f(dot(after, dy), dot(inner, now.v), dot(whole, h - z), 0.0));
            after = h;
        }
    }
    store_dweight();
    carry_set4(state_at(band.s.index), band.left, g);
}
