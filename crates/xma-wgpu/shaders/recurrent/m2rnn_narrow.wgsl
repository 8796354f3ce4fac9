// The recurrence of m2rnn.wgsl for values of up to 16, with the same parts and carry. Reads of workgroup memory bound
// it, so a thread keeps a block of 4 · 4 of the state, padded with zeros, and its columns of W in registers. Four
// neighbours have one row of blocks. Each step's inputs are loaded during the step before.

alias Block = array<vec4f, 4>;

// `left` is the columns that exist, from the thread's first, in each of its rows.
struct Band { s: Sequence, head: u32, index: u32, row: u32, left: vec4u, within: u32, starts: vec4u, dy_start: u32 }
var<private> band: Band;

var<private> resident_weights: array<vec4f, 16>;
var<workgroup> transposed: array<vec4f, 64>;
// A step's v and dy, and then the band's q and k.
var<workgroup> tokens: array<f32, 3u * THREADS>;
// Each thread's block, by its rows.
var<workgroup> states: array<array<vec4f, THREADS>, 4>;
var<workgroup> inners: array<array<vec4f, THREADS>, 4>;
// For each row of blocks, its sums down 16 columns and then its threads' shares of dforget.
var<workgroup> column_terms: array<array<f32, 20>, THREADS / 4u>;
// Each thread's shares of dq and of dk.
var<workgroup> row_terms: array<array<vec4f, THREADS>, 2>;

fn block_row() -> u32 { return thread / 4u; }
fn quad() -> u32 { return thread % 4u; }

// False if the band has no steps in this dispatch. A thread loads and stores for `band.row`.
fn choose_band(group: u32) -> bool {
    let head = group / args.bands % args.heads;
    let s = sequence_at(group / args.bands / args.heads);
    if args.first_step >= s.length { return false; }
    let row = group % args.bands * THREADS + thread;
    let read = min(vec2u(row, thread % 16u), vec2u(args.key, args.value) - 1u);
    let starts = vec4u(
        q_token(s.start, head) + read.x,
        k_token(s.start, head) + read.x,
        v_token(s.start, head) + read.y,
        forget_token(s.start, head),
    );
    let has_rows = row - quad() + vec4u(0u, 1u, 2u, 3u) < vec4u(args.key);
    let left = select(vec4u(), vec4u(max(args.value, 4u * quad()) - 4u * quad()), has_rows);
    let within = (head * args.key + row - quad()) * args.value + 4u * quad();
    band = Band(s, head, group % args.bands, row, left, within, starts, dy_token(s.start, head) + read.y);
    for i in 0..16 { resident_weights[i] = weights_get4(512u * head + 16u * i + 4u * quad(), 4u); }
    return true;
}

fn state_at(entry: u32) -> u32 { return entry * args.heads * args.key * args.value + band.within; }
fn checkpoint_at(step: u32) -> u32 { return state_at(band.s.start / INTERVAL + band.s.index + step / INTERVAL); }

// Zeros in the padding, where an infinite input would have left NaN.
fn trimmed(block: Block) -> Block {
    var kept = block;
    if IS_PADDED != 0u {
        for i in 0..4 { kept[i] = first_of(kept[i], band.left[i]); }
    }
    return kept;
}

// The words that hold this thread's q, k, column of v, forget, and column of dy.
struct Words { inputs: vec4u, dy: u32 }
struct Step { q: vec4f, k: vec4f, v: vec4f, dy: vec4f, forget: f32 }

fn inputs_at(step: u32) -> vec4u {
    let strides = vec4u(args.q.middle_stride, args.k.middle_stride, args.v.middle_stride, args.forget.middle_stride);
    return band.starts + step * strides;
}
fn dy_at(step: u32) -> u32 { return band.dy_start + step * args.dy.middle_stride; }

fn fetch(step: u32) -> Words {
    let at = inputs_at(step);
    return Words(vec4u(q_word(at.x), k_word(at.y), v_word(at.z), forget_word(at.w)), dy_word(dy_at(step)));
}

fn token_quad(at: u32) -> vec4f {
    return vec4f(tokens[4u * at], tokens[4u * at + 1u], tokens[4u * at + 2u], tokens[4u * at + 3u]);
}

// Shares the inputs, and `h`, the state before the step.
fn begin_step(step: u32, words: Words, h: Block) -> Step {
    let at = inputs_at(step);
    let token = select(v_value_in(words.inputs.z, at.z), dy_value_in(words.dy, dy_at(step)), thread >= 16u);
    workgroupBarrier();
    tokens[thread] = select(0.0, token, thread % 16u < args.value);
    tokens[THREADS + thread] = select(0.0, q_value_in(words.inputs.x, at.x), band.row < args.key);
    tokens[2u * THREADS + thread] = select(0.0, k_value_in(words.inputs.y, at.y), band.row < args.key);
    for i in 0..4 { states[i][thread] = h[i]; }
    workgroupBarrier();
    let q = token_quad(8u + block_row());
    let k = token_quad(16u + block_row());
    return Step(q, k, token_quad(quad()), token_quad(4u + quad()), forget_value_in(words.inputs.w, at.w));
}

// start + Σ factors[i] · lines[i]
fn plus_mix(start: vec4f, factors: vec4f, lines: Block) -> vec4f {
    var sums = start;
    for i in 0..4 { sums = fma(vec4f(factors[i]), lines[i], sums); }
    return sums;
}

// As `hyperbolic_tangent`, in fewer steps. Beside 16-bit tokens, it may be off by 3e-5 of its size.
fn quick_tanh(x: vec4f) -> vec4f {
    let far = 1.0 - 2.0 / (1.0 + exp2(x * 2.885390082));
    if IS_ROUGH != 0u { return select(far, x, abs(x) < vec4f(0.008)); }
    let q = x * x;
    let tail = 2.0 / 15.0 + q * (-17.0 / 315.0 + q * (62.0 / 2835.0 - q * (1382.0 / 155925.0)));
    return select(far, x + x * q * (-1.0 / 3.0 + q * tail), abs(x) < vec4f(0.35));
}

// From the state that `begin_step` has shared.
fn candidate_of(now: Step) -> Block {
    var z: Block;
    for i in 0..4 { z[i] = now.k[i] * now.v; }
    for j in 0..4 {
        var lines: Block;
        for i in 0..4 { lines[i] = resident_weights[4u * j + i]; }
        for i in 0..4 { z[i] = plus_mix(z[i], states[i][4u * block_row() + j], lines); }
    }
    for i in 0..4 { z[i] = quick_tanh(z[i]); }
    return trimmed(z);
}

fn mixed(h: vec4f, z: vec4f, now: Step) -> vec4f { return now.forget * h + (1.0 - now.forget) * z; }

fn next_state(h: Block, now: Step) -> Block {
    var next = candidate_of(now);
    for i in 0..4 { next[i] = mixed(h[i], next[i], now); }
    return trimmed(next);
}

fn share_columns(factors: vec4f, block: Block) {
    let sums = plus_mix(vec4f(), factors, block);
    for e in 0..4 { column_terms[block_row()][4u * quad() + e] = sums[e]; }
}

fn sum_down(column: u32) -> f32 {
    var sums = vec2f();
    for i in 0..8 { sums[i % 2u] += column_terms[i][column]; }
    return sums.x + sums.y;
}

// For `band.row`. Rows of blocks start at different places, and so in different banks.
fn sum_across(kind: u32) -> f32 {
    var sum = 0.0;
    for j in 0..4 { sum += row_terms[kind][4u * block_row() + (j + thread / 8u) % 4u][quad()]; }
    return sum;
}

// In [slot, head, band].
fn part_of(step: u32) -> u32 { return (slot_of(band.s, step) * args.heads + band.head) * args.bands + band.index; }

fn carried() -> Block {
    var block: Block;
    for i in 0..4 { block[i] = carry_get4(state_at(band.s.index) + i * args.value, band.left[i]); }
    return block;
}

fn carry_on(block: Block) {
    for i in 0..4 { carry_set4(state_at(band.s.index) + i * args.value, band.left[i], block[i]); }
}

// Sets the checkpoints and the parts of y.
fn forward(group: u32) {
    if !choose_band(group) { return; }
    let end = segment_end(band.s);
    var h = carried();
    var words = fetch(args.first_step);
    for (var step = args.first_step; step < end; step++) {
        if step % INTERVAL == 0u {
            for i in 0..4 { checkpoints_set4(checkpoint_at(step) + i * args.value, band.left[i], h[i]); }
        }
        let now = begin_step(step, words, h);
        words = fetch(min(step + 1u, end - 1u));
        h = next_state(h, now);
        share_columns(now.q, h);
        workgroupBarrier();
        if thread < args.value { y_parts_set(part_of(step) * args.value + thread, sum_down(thread)); }
    }
    carry_on(h);
}

// In [entry, element, thread], so that a subgroup's accesses are dense.
fn history_at(group: u32, step: u32) -> u32 { return history_entry(band.s, step, group) * 16u * THREADS + thread; }

fn recall(group: u32, step: u32) -> Block {
    var h: Block;
    for i in 0..16 { h[i / 4u][i % 4u] = history_get(history_at(group, step) + i * THREADS); }
    return h;
}

// A thread sums a block of 4 · 4 of dW, over one half of the band's rows.
var<private> dweight_sums: Block;

fn add_to_dweight() {
    for i in 0..16 {
        let first = thread / 16u * 16u + i / 4u * 4u;
        let h = states[i % 4u][first + block_row() % 4u];
        let inner = inners[i % 4u][first + quad()];
        for j in 0..4 { dweight_sums[j] = fma(vec4f(h[j]), inner, dweight_sums[j]); }
    }
}

// Adds to [head, sequence, band, half, value, value].
fn store_dweight() {
    let part = ((band.head * args.sequences + band.s.index) * args.bands + band.index) * 2u + thread / 16u;
    let column = 4u * quad();
    for j in 0..4 {
        let source = block_row() % 4u * 4u + j;
        let at = (part * args.value + source) * args.value + column;
        let left = select(0u, args.value - column, source < args.value && column < args.value);
        dweight_parts_set4(at, left, dweight_parts_get4(at, left) + dweight_sums[j]);
    }
}

// Once the threads have shared their terms.
fn store_parts(step: u32) {
    if band.row < args.key {
        let at = (slot_of(band.s, step) * args.heads + band.head) * args.key + band.row;
        dq_parts_set(at, sum_across(0u));
        dk_parts_set(at, sum_across(1u));
    }
    let total = sum_down(min(thread, 19u));
    if thread < args.value { dv_parts_set(part_of(step) * args.value + thread, total); }
    if block_row() == 4u { dforget_parts_set(part_of(step) * 4u + quad(), total); }
}

// From the gradient of the state after a step to that of `h`, the state before it. Sets the step's parts.
fn step_back(step: u32, h: Block, g: Block, now: Step) -> Block {
    let z = candidate_of(now);
    var whole: Block;
    for i in 0..4 {
        let sums = fma(vec4f(now.q[i]), now.dy, g[i]);
        // Unlike `clamp`, this keeps NaN.
        let limits = select(vec4f(args.limit), vec4f(-args.limit), sums < vec4f());
        whole[i] = select(sums, limits, abs(sums) > vec4f(args.limit));
    }
    whole = trimmed(whole);
    var inner: Block;
    var dq: vec4f;
    var dk: vec4f;
    var dforget = 0.0;
    for i in 0..4 {
        inner[i] = whole[i] * (1.0 - now.forget) * fma(-z[i], z[i], vec4f(1.0));
        dq[i] = dot(mixed(h[i], z[i], now), now.dy);
        dk[i] = dot(inner[i], now.v);
        dforget += dot(whole[i], h[i] - z[i]);
        whole[i] *= now.forget;
        inners[i][thread] = inner[i];
    }
    row_terms[0][thread] = dq;
    row_terms[1][thread] = dk;
    share_columns(now.k, inner);
    column_terms[block_row()][16u + quad()] = dforget;
    workgroupBarrier();
    for j in 0..4 {
        let at = 16u * j + quad();
        let lines = Block(transposed[at], transposed[at + 4u], transposed[at + 8u], transposed[at + 12u]);
        for i in 0..4 { whole[i] = plus_mix(whole[i], inners[i][4u * block_row() + j], lines); }
    }
    store_parts(step);
    if dweight_parts_given { add_to_dweight(); }
    return whole;
}

// The states of one interval are recomputed into the thread's own part of `history`, and then walked in reverse.
fn backward(group: u32) {
    if !choose_band(group) { return; }
    for i in 0..2 {
        transposed[i * THREADS + thread] = weights_get4(512u * band.head + 256u + 4u * (i * THREADS + thread), 4u);
    }
    var g = carried();
    var end = segment_end(band.s);
    while end > args.first_step {
        let first = (end - 1u) / INTERVAL * INTERVAL;
        var words = fetch(first);
        var h: Block;
        for i in 0..4 { h[i] = checkpoints_get4(checkpoint_at(first) + i * args.value, band.left[i]); }
        for (var step = first; step + 1u < end; step++) {
            let now = begin_step(step, words, h);
            words = fetch(step + 1u);
            for i in 0..16 { history_set(history_at(group, step) + i * THREADS, h[i / 4u][i % 4u]); }
            h = next_state(h, now);
        }
        for (; end > first; end--) {
            let now = begin_step(end - 1u, words, h);
            var earlier: Block;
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
