// The recurrence of m2rnn.wgsl for values of up to 16, with the same parts and carry. A thread keeps a whole row of the
// state in registers, padded with zeros, so threads meet only for the sums over rows. Each step's inputs are loaded during
// the step before.

alias Line = array<vec4f, 4>;

struct Band { s: Sequence, head: u32, index: u32, row: u32, left: u32, within: u32, starts: vec4u, dy_start: u32 }
var<private> band: Band;

// W, and then its transpose.
var<workgroup> matrices: array<vec4f, 128>;
// A step's v, and then its dy.
var<workgroup> tokens: array<f32, 32>;
// A line for each row. The fifth four keeps neighbouring rows in different banks.
var<workgroup> terms: array<array<vec4f, 5>, THREADS>;
var<workgroup> states: array<array<vec4f, 5>, THREADS>;
var<workgroup> inners: array<array<vec4f, 5>, THREADS>;

// False if the band has no steps in this dispatch.
fn choose_band(group: u32) -> bool {
    let head = group / args.bands % args.heads;
    let s = sequence_at(group / args.bands / args.heads);
    if args.first_step >= s.length { return false; }
    let row = group % args.bands * THREADS + lane;
    let read = min(vec2u(row, lane % 16u), vec2u(args.key, args.value) - 1u);
    let starts = vec4u(q_token(s.start, head) + read.x, k_token(s.start, head) + read.x, v_token(s.start, head) + read.y, forget_token(s.start, head));
    let left = select(0u, args.value, row < args.key);
    band = Band(s, head, group % args.bands, row, left, (head * args.key + row) * args.value, starts, dy_token(s.start, head) + read.y);
    for (var quad = lane; quad < 128u; quad += THREADS) { matrices[quad] = weights_get4(512u * head + 4u * quad, 4u); }
    return true;
}

fn state_at(entry: u32) -> u32 { return entry * args.heads * args.key * args.value + band.within; }
fn checkpoint_at(step: u32) -> u32 { return state_at(band.s.start / INTERVAL + band.s.index + step / INTERVAL); }
fn left_in(quad: u32) -> u32 { return max(band.left, 4u * quad) - 4u * quad; }

// Zeros in the padding, where an infinite input would have left NaN.
fn trimmed(line: Line) -> Line {
    var kept = line;
    if band.left < 16u { for j in 0..4 { kept[j] = first_of(kept[j], left_in(j)); } }
    return kept;
}

// The words that hold this thread's q, k, column of v, forget, and column of dy.
struct Words { inputs: vec4u, dy: u32 }
struct Step { q: f32, k: f32, forget: f32 }

fn inputs_at(step: u32) -> vec4u { return band.starts + step * vec4u(args.q.middle_stride, args.k.middle_stride, args.v.middle_stride, args.forget.middle_stride); }
fn dy_at(step: u32) -> u32 { return band.dy_start + step * args.dy.middle_stride; }

fn fetch(step: u32) -> Words {
    let at = inputs_at(step);
    return Words(vec4u(q_word(at.x), k_word(at.y), v_word(at.z), forget_word(at.w)), dy_word(dy_at(step)));
}

fn begin_step(step: u32, words: Words) -> Step {
    let at = inputs_at(step);
    let token = select(v_value_in(words.inputs.z, at.z), dy_value_in(words.dy, dy_at(step)), lane >= 16u);
    workgroupBarrier();
    tokens[lane] = select(0.0, token, lane % 16u < args.value);
    workgroupBarrier();
    return Step(q_value_in(words.inputs.x, at.x), k_value_in(words.inputs.y, at.y), forget_value_in(words.inputs.w, at.w));
}

fn token_quad(quad: u32) -> vec4f { return vec4f(tokens[4u * quad], tokens[4u * quad + 1u], tokens[4u * quad + 2u], tokens[4u * quad + 3u]); }

// start + line · W, or with `transposed` of 1 line · Wᵀ.
fn plus_product(start: Line, line: Line, transposed: u32) -> Line {
    var sums = start;
    for i in 0..16 { for j in 0..4 { sums[j] = fma(vec4f(line[i / 4u][i % 4u]), matrices[64u * transposed + 4u * i + j], sums[j]); } }
    return sums;
}

// As `hyperbolic_tangent`, in fewer steps. Beside 16-bit tokens, it may be off by 3e-5 of its size.
fn quick_tanh(x: vec4f) -> vec4f {
    let far = 1.0 - 2.0 / (1.0 + exp2(x * 2.885390082));
    if IS_ROUGH != 0u { return select(far, x, abs(x) < vec4f(0.008)); }
    let q = x * x;
    return select(far, x + x * q * (-1.0 / 3.0 + q * (2.0 / 15.0 + q * (-17.0 / 315.0 + q * (62.0 / 2835.0 - q * (1382.0 / 155925.0))))), abs(x) < vec4f(0.35));
}

fn candidate_of(h: Line, now: Step) -> Line {
    var z: Line;
    for j in 0..4 { z[j] = now.k * token_quad(j); }
    z = plus_product(z, h, 0u);
    for j in 0..4 { z[j] = quick_tanh(z[j]); }
    return trimmed(z);
}

fn mixed(h: vec4f, z: vec4f, now: Step) -> vec4f { return now.forget * h + (1.0 - now.forget) * z; }

fn next_state(h: Line, now: Step) -> Line {
    var next = candidate_of(h, now);
    for j in 0..4 { next[j] = mixed(h[j], next[j], now); }
    return trimmed(next);
}

// The sum of a column of `terms`.
fn sum_down(column: u32) -> f32 {
    var sums = vec4f();
    for i in 0..8 { for j in 0..4 { sums[j] += terms[4u * i + j][column / 4u][column % 4u]; } }
    return (sums.x + sums.y) + (sums.z + sums.w);
}

// In [slot, head, band].
fn part_of(step: u32) -> u32 { return (slot_of(band.s, step) * args.heads + band.head) * args.bands + band.index; }

fn carried() -> Line {
    var line: Line;
    for j in 0..4 { line[j] = carry_get4(state_at(band.s.index) + 4u * j, left_in(j)); }
    return line;
}

fn carry_on(line: Line) { for j in 0..4 { carry_set4(state_at(band.s.index) + 4u * j, left_in(j), line[j]); } }

// Sets the checkpoints and the parts of y.
fn forward(group: u32) {
    if !choose_band(group) { return; }
    let end = segment_end(band.s);
    var h = carried();
    var words = fetch(args.first_step);
    for (var step = args.first_step; step < end; step++) {
        if step % INTERVAL == 0u { for j in 0..4 { checkpoints_set4(checkpoint_at(step) + 4u * j, left_in(j), h[j]); } }
        let now = begin_step(step, words);
        words = fetch(min(step + 1u, end - 1u));
        h = next_state(h, now);
        for j in 0..4 { terms[lane][j] = select(0.0, now.q, band.left > 0u) * h[j]; }
        workgroupBarrier();
        if lane < args.value { y_parts_set(part_of(step) * args.value + lane, sum_down(lane)); }
    }
    carry_on(h);
}

// In [entry, column, thread], so that a subgroup's accesses are dense.
fn history_at(group: u32, step: u32) -> u32 { return history_entry(band.s, step, group) * 16u * THREADS + lane; }

fn recall(group: u32, step: u32) -> Line {
    var h: Line;
    for i in 0..16 { h[i / 4u][i % 4u] = history_get(history_at(group, step) + i * THREADS); }
    return h;
}

// A thread sums a block of 4 · 4 of dW, over one half of the band's rows.
var<private> dweight_sums: Line;

fn add_to_dweight() {
    for i in 0..16 {
        let h = states[lane / 16u * 16u + i][lane / 4u % 4u];
        let inner = inners[lane / 16u * 16u + i][lane % 4u];
        for j in 0..4 { dweight_sums[j] = fma(vec4f(h[j]), inner, dweight_sums[j]); }
    }
}

// Adds to [head, sequence, band, half, value, value].
fn store_dweight() {
    let part = ((band.head * args.sequences + band.s.index) * args.bands + band.index) * 2u + lane / 16u;
    let column = lane % 4u * 4u;
    for j in 0..4 {
        let source = lane / 4u % 4u * 4u + j;
        let at = (part * args.value + source) * args.value + column;
        let left = select(0u, args.value - column, source < args.value && column < args.value);
        dweight_parts_set4(at, left, dweight_parts_get4(at, left) + dweight_sums[j]);
    }
}

// From the gradient of the state after a step to that of `h`, the state before it. Sets the step's parts.
fn step_back(step: u32, h: Line, g: Line, now: Step) -> Line {
    let z = candidate_of(h, now);
    var whole: Line;
    for j in 0..4 {
        let sums = fma(vec4f(now.q), token_quad(4u + j), g[j]);
        // Unlike `clamp`, this keeps NaN.
        whole[j] = select(sums, select(vec4f(args.limit), vec4f(-args.limit), sums < vec4f()), abs(sums) > vec4f(args.limit));
    }
    whole = trimmed(whole);
    var inner: Line;
    var dq = vec4f();
    var dk = vec4f();
    var dforget = vec4f();
    for j in 0..4 {
        inner[j] = whole[j] * (1.0 - now.forget) * fma(-z[j], z[j], vec4f(1.0));
        dq = fma(mixed(h[j], z[j], now), token_quad(4u + j), dq);
        dk = fma(inner[j], token_quad(j), dk);
        dforget = fma(whole[j], h[j] - z[j], dforget);
        whole[j] *= now.forget;
        states[lane][j] = h[j];
        inners[lane][j] = inner[j];
        terms[lane][j] = select(0.0, now.k, band.left > 0u) * inner[j];
    }
    terms[lane][4] = vec4f(dot(dforget, vec4f(1.0)));
    if band.left > 0u {
        let at = (slot_of(band.s, step) * args.heads + band.head) * args.key + band.row;
        dq_parts_set(at, dot(dq, vec4f(1.0)));
        dk_parts_set(at, dot(dk, vec4f(1.0)));
    }
    let before = plus_product(whole, inner, 1u);
    workgroupBarrier();
    if lane <= 16u {
        let total = sum_down(lane);
        if lane < args.value { dv_parts_set(part_of(step) * args.value + lane, total); }
        if lane == 16u { dforget_parts_set(part_of(step), total); }
    }
    if dweight_parts_given { add_to_dweight(); }
    return before;
}

// The states of one interval are recomputed into the thread's own part of `history`, and then walked in reverse.
fn backward(group: u32) {
    if !choose_band(group) { return; }
    var g = carried();
    var end = segment_end(band.s);
    while end > args.first_step {
        let first = (end - 1u) / INTERVAL * INTERVAL;
        var words = fetch(first);
        var h: Line;
        for j in 0..4 { h[j] = checkpoints_get4(checkpoint_at(first) + 4u * j, left_in(j)); }
        for (var step = first; step + 1u < end; step++) {
            let now = begin_step(step, words);
            words = fetch(step + 1u);
            for i in 0..16 { history_set(history_at(group, step) + i * THREADS, h[i / 4u][i % 4u]); }
            h = next_state(h, now);
        }
        for (; end > first; end--) {
            let now = begin_step(end - 1u, words);
            var earlier: Line;
            if end - 1u > first {
                words = fetch(end - 2u);
                earlier = recall(group, end - 2u);
            }
            g = step_back(end - 1u, h, g, now);
            h = earlier;
        }
    }
    store_dweight();
    carry_on(g);
}
