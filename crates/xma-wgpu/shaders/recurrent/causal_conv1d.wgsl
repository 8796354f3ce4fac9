// y[t] = activation(Σ weight[j] · x[t − history + j] + bias), where the state is x before step 0. Rows are tokens and
// columns are channels. A `time` is a step plus the history, so that the state has the times from 0.
//
// Backward first sets `slopes` = dy · activation'. Then dx[t] = Σ weight[j] · slopes[t + history − j] + what the final
// state passes back, for t before 0 too, and dweight[j] = Σ slopes[t] · x[t − history + j]. Everything is set.

fn channels_of(p: Pair) -> vec2u { return vec2u(p.column, beside(p.column)); }
fn state_places(s: Sequence, age: u32, p: Pair) -> vec2u {
    return (s.index * args.width + channels_of(p)) * args.history + age;
}
fn slopes_at(token: u32, p: Pair) -> vec2f { return slopes_get2(token * args.width + p.column, p.left); }

fn tap(j: u32, p: Pair) -> vec2f {
    let at = channels_of(p) * (args.history + 1u) + j;
    return vec2f(weight_get(at.x), weight_get(at.y));
}

fn input_at(s: Sequence, time: u32, p: Pair) -> vec2f {
    if time >= args.history { return x_get2(x_row(s.start + time - args.history) + p.column, p.left); }
    let at = state_places(s, time, p);
    return vec2f(state_get(at.x), state_get(at.y));
}

fn input_gradient_at(s: Sequence, time: u32, p: Pair) -> vec2f {
    var d = vec2f();
    if time >= s.length {
        let at = state_places(s, time - s.length, p);
        d = vec2f(dfinal_state_get(at.x), dfinal_state_get(at.y));
    }
    for (var reader = max(time, args.history) - args.history; reader < min(s.length, time + 1u); reader++) {
        d += tap(time - reader, p) * slopes_at(s.start + reader, p);
    }
    return d;
}

// Sets y, which with dy is the slopes.
fn convolve(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let s = owner_of(p.row);
    if p.row - s.start >= s.length { return; }
    var sums = bias_get2(p.column, p.left);
    for (var j = 0u; j <= args.history; j++) { sums += tap(j, p) * input_at(s, p.row - s.start + j, p); }
    let activated = activate2(sums);
    let slopes = activated[1] * dy_get2(dy_row(p.row) + p.column, p.left);
    y_set2(y_row(p.row) + p.column, p.left, select(activated[0], slopes, dy_given));
}

fn input_gradient(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let s = owner_of(p.row);
    if p.row - s.start < s.length {
        dx_set2(dx_row(p.row) + p.column, p.left, input_gradient_at(s, p.row - s.start + args.history, p));
    }
}

// The rows of the two kernels below are a sequence and an age.
fn set_state(s: Sequence, p: Pair, values: vec2f) {
    let at = state_places(s, p.row % args.history, p);
    new_state_set(at.x, values.x);
    if p.left > 1u { new_state_set(at.y, values.y); }
}

fn final_state(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let s = sequence_at(p.row / args.history);
    set_state(s, p, input_at(s, s.length + p.row % args.history, p));
}

fn state_gradient(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let s = sequence_at(p.row / args.history);
    set_state(s, p, input_gradient_at(s, p.row % args.history, p));
}

// The rows are a run of tokens and a tap. The last tap is the bias, whose input is 1.
fn weight_parts(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let run = p.row / (args.history + 2u);
    let j = p.row % (args.history + 2u);
    var sums = vec2f();
    var s = Sequence();
    for (var token = run * args.run_length; token < min(args.tokens, (run + 1u) * args.run_length); token++) {
        if token - s.start >= s.length { s = owner_of(token); }
        if token - s.start >= s.length { break; }
        var term = slopes_at(token, p);
        if j <= args.history { term *= input_at(s, token - s.start + j, p); }
        sums += term;
    }
    if j > args.history {
        bias_parts_set2(run * args.width + p.column, p.left, sums);
    } else {
        let at = (run * args.width + channels_of(p)) * (args.history + 1u) + j;
        weight_parts_set(at.x, sums.x);
        weight_parts_set(at.y, sums.y);
    }
}

// The kernels below are for up to 8 TAPS, and aligned rows. A thread takes eight channels of a run of tokens, and
// slides a window along it in registers.

alias Eight = mat2x4f;

fn times8(a: Eight, b: Eight) -> Eight { return Eight(a[0] * b[0], a[1] * b[1]); }

fn taps_of(column: u32) -> array<Eight, TAPS> {
    var taps: array<Eight, TAPS>;
    for j in 0..TAPS {
        for e in 0..8 { taps[j][e / 4u][e % 4u] = weight_get((column + e) * TAPS + j); }
    }
    return taps;
}

fn inputs_at(s: Sequence, time: u32, column: u32) -> Eight {
    if time >= args.history { return x_get8(x_start(s.start + time - args.history) + column); }
    var inputs: Eight;
    for e in 0..8 { inputs[e / 4u][e % 4u] = state_get((s.index * args.width + column + e) * args.history + time); }
    return inputs;
}

// The tokens of a run that a sequence has. The window starts afresh at the first, and in each further sequence.
generator tokens_of(RUN, SEQUENCE) {
    let run_end = min(args.tokens, (RUN + 1u) * args.run_length);
    for (var token = RUN * args.run_length; token < run_end; token++) {
        let is_fresh = token - SEQUENCE.start >= SEQUENCE.length;
        if is_fresh { SEQUENCE = owner_of(token); }
        if token - SEQUENCE.start >= SEQUENCE.length { break; }
        yield token, is_fresh;
    }
}

// Sets y, which with dy is the slopes, and then the run's parts too.
fn slide(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    let taps = taps_of(p.column);
    let bias = bias_get8(p.column);
    var window: array<Eight, TAPS>;
    var parts: array<Eight, TAPS + 1u>;
    var s = Sequence();
    for (token, is_fresh) in tokens_of(p.row, s) {
        if is_fresh {
            for j in 0..HISTORY { window[j] = inputs_at(s, token - s.start + j, p.column); }
        }
        window[HISTORY] = x_get8(x_start(token) + p.column);
        var values = bias;
        for j in 0..TAPS { values += times8(taps[j], window[j]); }
        for e in 0..8 {
            let activated = activate(values[e / 4u][e % 4u]);
            values[e / 4u][e % 4u] = select(activated.x, activated.y, dy_given);
        }
        if dy_given {
            values = times8(values, dy_get8(dy_start(token) + p.column));
            for j in 0..TAPS { parts[j] += times8(values, window[j]); }
            parts[TAPS] += values;
        }
        y_set8(y_start(token) + p.column, 8u, values);
        for j in 0..HISTORY { window[j] = window[j + 1u]; }
    }
    if !bias_parts_given { return; }
    bias_parts_set8(p.row * args.width + p.column, 8u, parts[TAPS]);
    for j in 0..TAPS {
        for e in 0..8 { weight_parts_set((p.row * args.width + p.column + e) * TAPS + j, parts[j][e / 4u][e % 4u]); }
    }
}

// Zeros past the end of the sequence.
fn later_slopes(s: Sequence, token: u32, column: u32) -> Eight {
    if token - s.start >= s.length { return Eight(); }
    return slopes_get8(token * args.width + column);
}

fn slide_back(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    let taps = taps_of(p.column);
    var window: array<Eight, TAPS>;
    var s = Sequence();
    for (token, is_fresh) in tokens_of(p.row, s) {
        if is_fresh {
            for j in 0..HISTORY { window[j] = later_slopes(s, token + j, p.column); }
        }
        window[HISTORY] = later_slopes(s, token + HISTORY, p.column);
        var sums = Eight();
        let time = token - s.start + HISTORY;
        if dfinal_state_given && time >= s.length {
            let first = (s.index * args.width + p.column) * HISTORY + time - s.length;
            for e in 0..8 { sums[e / 4u][e % 4u] = dfinal_state_get(first + e * HISTORY); }
        }
        for j in 0..TAPS {
            if token + j - s.start < s.length { sums += times8(taps[HISTORY - j], window[j]); }
        }
        dx_set8(dx_start(token) + p.column, 8u, sums);
        for j in 0..HISTORY { window[j] = window[j + 1u]; }
    }
}
