// The gated scans a token at a time; xma-gpu's kernels/gated/scan.cuh has the formulas.
//
// A thread takes one column of a state, or in `by_keys` one row, and keeps it in `carry`. So there are no barriers, and
// no limit on the sizes. `q` and `k` are f32 and already normalised, and every token has a `decay` and a `beta`.

// One column or row of one head's state. Element i of it is at `first + i · step` in `carry`.
struct Job { s: Sequence, head: u32, own: u32, first: u32, step: u32 }

fn job_of(item: u32, is_row: bool) -> Job {
    let width = select(args.value, args.key, is_row);
    let state = item / width;
    let own = item % width;
    let is_dense = is_row != (args.value_major != 0u);
    let depth = args.key * args.value / width;
    let first = state * args.key * args.value + select(own, own * depth, is_dense);
    return Job(sequence_at(state / args.heads), state % args.heads, own, first, select(width, 1u, is_dense));
}

fn token_of(job: Job, turn: u32, is_reverse: bool) -> u32 {
    return job.s.start + select(turn, job.s.length - 1u - turn, is_reverse);
}

// These are where a token's row starts, in the contiguous tensors.
fn keys_at(token: u32, head: u32) -> u32 {
    return (token * args.key_heads + head / (args.heads / args.key_heads)) * args.key;
}

fn values_at(token: u32, head: u32) -> u32 { return (token * args.heads + head) * args.value; }

fn decay_at(token: u32, head: u32, channel: u32) -> f32 {
    return decay_get((token * args.heads + head) * args.decay_width + channel % args.decay_width);
}

fn skip_at(job: Job) -> f32 {
    return skip_get(job.head * args.skip_width + job.own / (args.value / args.skip_width));
}

// Sets `out` to y, and `z` to the residuals. Either may be absent.
fn forward(group: u32) {
    if item_of(group) >= args.threads { return; }
    let job = job_of(item_of(group), false);
    for (var turn = args.first_step; turn < segment_end(job.s); turn++) {
        let token = token_of(job, turn, false);
        let keys = keys_at(token, job.head);
        let v = x_get(x_token(token, job.head) + job.own);
        var residual = v;
        for (var i = 0u; i < args.key * args.is_delta; i++) {
            residual -= k_get(keys + i) * decay_at(token, job.head, i) * carry_get(job.first + i * job.step);
        }
        let written = beta_get(token * args.heads + job.head) * residual;
        var y = 0.0;
        for (var i = 0u; i < args.key; i++) {
            let at = job.first + i * job.step;
            let element = decay_at(token, job.head, i) * carry_get(at) + k_get(keys + i) * written;
            carry_set(at, element);
            y += q_get(keys + i) * element;
        }
        if skip_given { y = args.scale * y + skip_at(job) * v; } else { y *= args.scale; }
        if out_given { out_set(out_token(token, job.head) + job.own, y); }
        if z_given { z_set(values_at(token, job.head) + job.own, residual); }
    }
}

// `x` is dy. Sets `out` to dv, and `dw`. Adds to `skip_terms`.
fn reverse(group: u32) {
    if item_of(group) >= args.threads { return; }
    let job = job_of(item_of(group), false);
    var dskip = 0.0;
    for (var turn = args.first_step; turn < segment_end(job.s); turn++) {
        let token = token_of(job, turn, true);
        let keys = keys_at(token, job.head);
        let dy = x_get(x_token(token, job.head) + job.own);
        var gradient = 0.0;
        for (var i = 0u; i < args.key; i++) {
            gradient += k_get(keys + i) * (carry_get(job.first + i * job.step) + q_get(keys + i) * args.scale * dy);
        }
        var dv = beta_get(token * args.heads + job.head) * gradient;
        let erased = select(0.0, dv, args.is_delta != 0u);
        for (var i = 0u; i < args.key; i++) {
            let at = job.first + i * job.step;
            let element = carry_get(at) + q_get(keys + i) * args.scale * dy - k_get(keys + i) * erased;
            carry_set(at, decay_at(token, job.head, i) * element);
        }
        if skip_given { dv += skip_at(job) * dy; }
        out_set(out_token(token, job.head) + job.own, dv);
        dw_set(values_at(token, job.head) + job.own, gradient);
        dskip += dy * z_get(values_at(token, job.head) + job.own);
    }
    skip_terms_set(item_of(group), skip_terms_get(item_of(group)) + dskip);
}

// Where a row of the state is kept after the last token of a span.
fn checkpoint_of(job: Job, step: u32) -> u32 {
    let span = job.s.start / SPAN + job.s.index + step / SPAN;
    return ((span * args.heads + job.head) * args.key + job.own) * args.value;
}

fn ends_span(job: Job, step: u32) -> bool {
    return checkpoints_given && ((step + 1u) % SPAN == 0u || step + 1u == job.s.length);
}

// Goes forward with the state, and sets each head's `dq`, and the parts of `dk` and `dg` that come from reading it.
fn keys_forward(group: u32) {
    if item_of(group) >= args.threads { return; }
    let job = job_of(item_of(group), true);
    for (var turn = args.first_step; turn < segment_end(job.s); turn++) {
        let token = token_of(job, turn, false);
        let values = values_at(token, job.head);
        let dy = x_token(token, job.head);
        let beta = beta_get(token * args.heads + job.head);
        let key = beta * k_get(keys_at(token, job.head) + job.own);
        let factor = decay_at(token, job.head, job.own);
        // The products of the state with dy and with dw, and of z with dy.
        var sums = vec3f();
        for (var i = 0u; i < args.value; i++) {
            let before = factor * carry_get(job.first + i * job.step);
            let after = before + key * z_get(values + i);
            sums += vec3f(before * x_get(dy + i), before * dw_get(values + i), z_get(values + i) * x_get(dy + i));
            carry_set(job.first + i * job.step, after);
            if ends_span(job, turn) { checkpoints_set(checkpoint_of(job, turn) + i, after); }
        }
        let erased = select(0.0, sums.y, args.is_delta != 0u);
        let at = (token * args.heads + job.head) * args.key + job.own;
        dq_set(at, args.scale * (sums.x + key * sums.z));
        dk_set(at, -beta * erased);
        dg_set(at, args.scale * q_get(keys_at(token, job.head) + job.own) * sums.x - key * erased);
    }
}

// Goes back with the state's gradient, and completes `dk` and `dg`.
//
// dg[t] = dg[t + 1] + what token t reads − what it writes for later tokens. Rounding would build up along that sum, so
// at the end of each span it starts afresh from state · dstate.
fn keys_reverse(group: u32) {
    if item_of(group) >= args.threads { return; }
    let job = job_of(item_of(group), true);
    for (var turn = args.first_step; turn < segment_end(job.s); turn++) {
        let token = token_of(job, turn, true);
        let step = token - job.s.start;
        let values = values_at(token, job.head);
        let dy = x_token(token, job.head);
        let beta = beta_get(token * args.heads + job.head);
        let query = args.scale * q_get(keys_at(token, job.head) + job.own);
        let key = beta * k_get(keys_at(token, job.head) + job.own);
        let factor = decay_at(token, job.head, job.own);
        // The products of the state's gradient with z and with the state, and of z with dy.
        var sums = vec3f();
        for (var i = 0u; i < args.value; i++) {
            let after = carry_get(job.first + i * job.step);
            sums += vec3f(after * z_get(values + i), 0.0, z_get(values + i) * x_get(dy + i));
            if ends_span(job, step) { sums.y += after * checkpoints_get(checkpoint_of(job, step) + i); }
            let erased = select(0.0, key * dw_get(values + i), args.is_delta != 0u);
            carry_set(job.first + i * job.step, factor * (after + query * x_get(dy + i) - erased));
        }
        let at = (token * args.heads + job.head) * args.key + job.own;
        dk_set(at, dk_get(at) + beta * (sums.x + query * sums.z));
        if !checkpoints_given { continue; }
        if !ends_span(job, step) { sums.y = dg_get(at + args.heads * args.key); }
        dg_set(at, select(sums.y + (dg_get(at) - key * sums.x), 0.0, step == 0u && args.has_state == 0u));
    }
}
