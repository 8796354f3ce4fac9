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
