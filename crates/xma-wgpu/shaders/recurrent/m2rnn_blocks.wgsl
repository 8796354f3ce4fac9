// The recurrence of m2rnn.wgsl for values of up to SIDE, which is 16, 32 or 64, with the same parts and carry. Reads of
// workgroup memory bound it, so a thread keeps a block of 4 · 4 of the state, padded with zeros. A band has BLOCK_ROWS
// rows of blocks. Each step's inputs are loaded during the step before.

const ROWS = 4u * BLOCK_ROWS;
// Up to this, a thread's columns of W fit its registers.
const IS_NARROW = QUADS == 4u;
// One more keeps rows of blocks in different banks.
const PITCH = select(QUADS + 1u, QUADS, IS_NARROW);

alias Block = mat4x4f;

// `left` is the columns that exist, from the thread's first, in each of its rows.
struct Band { s: Sequence, head: u32, index: u32, row: u32, left: vec4u, within: u32, starts: vec4u, dy_start: u32 }
var<private> band: Band;

var<private> resident_weights: array<vec4f, 16>;
// The blocks of W, by their rows.
var<workgroup> weight_blocks: array<array<vec4f, QUADS * (QUADS + 1u)>, 4>;
// A step's v and dy, and then the band's q and k.
var<workgroup> tokens: array<f32, 2u * (SIDE + ROWS)>;
// Each thread's block, by its rows.
var<workgroup> states: array<array<vec4f, BLOCK_ROWS * PITCH>, 4>;
var<workgroup> inners: array<array<vec4f, BLOCK_ROWS * PITCH>, 4>;
// For each row of blocks, its sums down the columns and then its threads' shares of dforget.
var<workgroup> column_terms: array<array<f32, SIDE + QUADS>, BLOCK_ROWS>;
// Each thread's shares of dq and of dk.
var<workgroup> row_terms: array<array<vec4f, BLOCK_ROWS * PITCH>, 2>;

// In a wider state each four threads are a square. Their reads then come in equal pairs, which a GPU serves as one.
fn block_row() -> u32 { return select(thread / (2u * QUADS) * 2u + thread % 2u, thread / QUADS, IS_NARROW); }
fn quad() -> u32 { return select(thread / 2u, thread, IS_NARROW) % QUADS; }
fn own_block() -> u32 { return block_row() * PITCH + quad(); }

fn weight_block(down: u32, across: u32) -> Block {
    var block: Block;
    for i in 0..4 { block[i] = weight_blocks[i][down * (QUADS + 1u) + across]; }
    return block;
}

// The blocks in a row of them, in fours.
generator blocks_across() {
    for (var four = 0u; four < QUADS; four += 4u) {
        for within in 0..4 {
            let block = four + within;
            yield block, within;
        }
    }
}

// False if the band has no steps in this dispatch. The first ROWS threads load and store for their `band.row`.
fn choose_band(group: u32) -> bool {
    let head = group / args.bands % args.heads;
    let s = sequence_at(group / args.bands / args.heads);
    if args.first_step >= s.length { return false; }
    let row = group % args.bands * ROWS + thread % ROWS;
    let top = group % args.bands * ROWS + 4u * block_row();
    let read = min(vec2u(row, thread % SIDE), vec2u(args.key, args.value) - 1u);
    let starts = vec4u(
        q_token(s.start, head) + read.x,
        k_token(s.start, head) + read.x,
        v_token(s.start, head) + read.y,
        forget_token(s.start, head),
    );
    let has_rows = top + vec4u(0u, 1u, 2u, 3u) < vec4u(args.key);
    let left = select(vec4u(), vec4u(max(args.value, 4u * quad()) - 4u * quad()), has_rows);
    let within = (head * args.key + top) * args.value + 4u * quad();
    band = Band(s, head, group % args.bands, row, left, within, starts, dy_token(s.start, head) + read.y);
    let first = 2u * SIDE * SIDE * head;
    for i in 0..16 { resident_weights[i] = weights_get4(first + 16u * i + 4u * quad(), select(0u, 4u, IS_NARROW)); }
    if !IS_NARROW || dy_given {
        for at in strided(SIDE * QUADS) {
            weight_blocks[at / QUADS % 4u][at / SIDE * (QUADS + 1u) + at % QUADS] = weights_get4(first + 4u * at, 4u);
        }
    }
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
    workgroupBarrier();
    if thread < SIDE {
        tokens[thread] = select(0.0, v_value_in(words.inputs.z, at.z), thread < args.value);
        if dy_given { tokens[SIDE + thread] = select(0.0, dy_value_in(words.dy, dy_at(step)), thread < args.value); }
    }
    if thread < ROWS {
        tokens[2u * SIDE + thread] = select(0.0, q_value_in(words.inputs.x, at.x), band.row < args.key);
        tokens[2u * SIDE + ROWS + thread] = select(0.0, k_value_in(words.inputs.y, at.y), band.row < args.key);
    }
    for i in 0..4 { states[i][own_block()] = h[i]; }
    workgroupBarrier();
    let q = token_quad(2u * QUADS + block_row());
    let k = token_quad(2u * QUADS + BLOCK_ROWS + block_row());
    return Step(q, k, token_quad(quad()), token_quad(QUADS + quad()), forget_value_in(words.inputs.w, at.w));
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
    for (block, within) in blocks_across() {
        var lines: Block;
        for i in 0..4 { lines[i] = resident_weights[4u * within + i]; }
        if !IS_NARROW { lines = weight_block(block, quad()); }
        for i in 0..4 { z[i] = plus_product(z[i], lines, states[i][block_row() * PITCH + block]); }
    }
    for i in 0..4 { z[i] = quick_tanh(z[i]); }
    return trimmed(z);
}

fn mixed(h: vec4f, z: vec4f, now: Step) -> vec4f { return now.forget * h + (1.0 - now.forget) * z; }

fn next_state(h: Block, z: Block, now: Step) -> Block {
    var next: Block;
    for i in 0..4 { next[i] = mixed(h[i], z[i], now); }
    return trimmed(next);
}

fn share_columns(factors: vec4f, block: Block) {
    let sums = plus_product(vec4f(), block, factors);
    for e in 0..4 { column_terms[block_row()][4u * quad() + e] = sums[e]; }
}

fn sum_down(column: u32) -> f32 {
    var sums = vec2f();
    for i in 0..BLOCK_ROWS { sums[i % 2u] += column_terms[i][column]; }
    return sums.x + sums.y;
}

// For `band.row`. Rows of blocks start at different places, and so in different banks.
fn sum_along(kind: u32) -> f32 {
    var sum = 0.0;
    for j in 0..QUADS { sum += row_terms[kind][thread / 4u * PITCH + (j + thread / 8u) % QUADS][thread % 4u]; }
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
        h = next_state(h, candidate_of(now), now);
        share_columns(now.q, h);
        workgroupBarrier();
        if thread < args.value { y_parts_set(part_of(step) * args.value + thread, sum_down(thread)); }
    }
    carry_on(h);
}

// An entry of `history` has KEPT of these: the state before a step, and the step's candidate.
const STATE = 0u;
const CANDIDATE = 1u;

// In [entry, kept, element, thread], so that a subgroup's accesses are dense.
fn history_at(group: u32, step: u32, kept: u32) -> u32 {
    return (history_entry(band.s, step, group) * KEPT + kept) * 16u * THREADS + thread;
}

fn remember(group: u32, step: u32, kept: u32, block: Block) {
    if kept < KEPT {
        for i in 0..16 { history_set(history_at(group, step, kept) + i * THREADS, block[i / 4u][i % 4u]); }
    }
}

fn recall(group: u32, step: u32, kept: u32) -> Block {
    var block: Block;
    if kept < KEPT {
        for i in 0..16 { block[i / 4u][i % 4u] = history_get(history_at(group, step, kept) + i * THREADS); }
    }
    return block;
}

// A thread sums OWNED blocks of 4 · 4 of dW, over one of SHARES shares of the band's rows.
const OWNERS = BLOCK_ROWS / SHARES;
var<private> dweight_sums: array<Block, OWNED>;

fn add_to_dweight() {
    let first = block_row() / OWNERS * OWNERS;
    for (var down = first; down < first + OWNERS; down++) {
        for i in 0..4 {
            let inner = inners[i][down * PITCH + quad()];
            for b in 0..OWNED {
                let h = states[i][down * PITCH + b * OWNERS + block_row() % OWNERS];
                dweight_sums[b] = plus_outer(dweight_sums[b], h, inner);
            }
        }
    }
}

// Adds to [head, sequence, band, share, value, value].
fn store_dweight() {
    let part = ((band.head * args.sequences + band.s.index) * args.bands + band.index) * SHARES + block_row() / OWNERS;
    let column = 4u * quad();
    for b in 0..OWNED {
        for j in 0..4 {
            let source = (b * OWNERS + block_row() % OWNERS) * 4u + j;
            let at = (part * args.value + source) * args.value + column;
            let left = select(0u, args.value - column, source < args.value && column < args.value);
            dweight_parts_set4(at, left, dweight_parts_get4(at, left) + dweight_sums[b][j]);
        }
    }
}

// Once the threads have shared their terms.
fn store_parts(step: u32) {
    if thread < ROWS && band.row < args.key {
        let at = (slot_of(band.s, step) * args.heads + band.head) * args.key + band.row;
        dq_parts_set(at, sum_along(0u));
        dk_parts_set(at, sum_along(1u));
    }
    for column in strided(SIDE + QUADS) {
        let total = sum_down(column);
        if column < args.value { dv_parts_set(part_of(step) * args.value + column, total); }
        if column >= SIDE { dforget_parts_set(part_of(step) * QUADS + column - SIDE, total); }
    }
}

// From the gradient of the state after a step to that of `h`, the state before it. Sets the step's parts.
fn step_back(step: u32, h: Block, z: Block, g: Block, now: Step) -> Block {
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
        inners[i][own_block()] = inner[i];
    }
    row_terms[0][own_block()] = dq;
    row_terms[1][own_block()] = dk;
    share_columns(now.k, inner);
    column_terms[block_row()][SIDE + quad()] = dforget;
    workgroupBarrier();
    for (block, within) in blocks_across() {
        let lines = transpose(weight_block(quad(), block));
        for i in 0..4 { whole[i] = plus_product(whole[i], lines, inners[i][block_row() * PITCH + block]); }
    }
    store_parts(step);
    if dweight_parts_given { add_to_dweight(); }
    return whole;
}

// The states of one interval are recomputed into the thread's own part of `history`, and then walked in reverse.
fn backward(group: u32) {
    if !choose_band(group) { return; }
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
            remember(group, step, STATE, h);
            let z = candidate_of(now);
            remember(group, step, CANDIDATE, z);
            h = next_state(h, z, now);
        }
        var z: Block;
        for (let last = end - 1u; end > first; end--) {
            let now = begin_step(end - 1u, words, h);
            // An interval's first step loads what it will not use, since a branch would wait for these loads.
            let before = max(end - 1u, first + 1u) - 1u;
            words = fetch(before);
            let earlier = array(recall(group, before, STATE), recall(group, before, CANDIDATE));
            if KEPT == 1u || end - 1u == last { z = candidate_of(now); }
            g = step_back(end - 1u, h, z, g, now);
            h = earlier[STATE];
            z = earlier[CANDIDATE];
        }
    }
    store_dweight();
    carry_on(g);
}
