// RNN:  y = state = tanh(state · W + x)
// GRU:  f = sigmoid(state · Wf + forget_x);  r = sigmoid(state · Wr + reset_x)
//       y = state = f · state + (1 − f) · tanh((r · state) · W + x)
//
// A workgroup takes one head of one sequence. `carry` holds the state, or its gradient, between dispatches.

const IS_GRU = MATRICES == 3u;
const CANDIDATE = 0u;
const FORGET = 1u;
const RESET = 2u;

// Each gate's value and slope, and the candidate before its tanh.
struct Gates { f: mat2x4f, r: mat2x4f, candidate: vec4f }

fn columns_left() -> u32 { return args.size - thread_column(); }

fn gates_at(h: vec4f, token: u32, head: u32) -> Gates {
    var gates = Gates(mat2x4f(), mat2x4f(vec4f(1.0), vec4f()), vec4f());
    publish(0u, h);
    if IS_GRU {
        let forget_at = forget_x_token(token, head) + thread_column();
        gates.f = sigmoid4(times(0u, FORGET, 0u) + forget_x_get4(forget_at, columns_left()));
        let reset_at = reset_x_token(token, head) + thread_column();
        gates.r = sigmoid4(times(0u, RESET, 0u) + reset_x_get4(reset_at, columns_left()));
        publish(0u, first_of(gates.r[0] * h, columns_left()));
    }
    gates.candidate = times(0u, CANDIDATE, 0u) + x_get4(x_token(token, head) + thread_column(), columns_left());
    return gates;
}

// Sets y.
fn forward(group: u32) {
    let head = group % args.heads;
    let s = sequence_at(group / args.heads);
    if args.first_step >= s.length { return; }
    choose_weights(head);
    let carried = group * args.size + thread_column();
    var h = carry_get4(carried, columns_left());
    for (var token = s.start + args.first_step; token < s.start + segment_end(s); token++) {
        let gates = gates_at(h, token, head);
        let z = tanh4(gates.candidate);
        h = first_of(select(z, gates.f[0] * h + (1.0 - gates.f[0]) * z, IS_GRU), columns_left());
        y_set4(y_token(token, head) + thread_column(), columns_left(), h);
    }
    carry_set4(carried, columns_left(), h);
}

// Sets each gate's slopes, [gate, slot, head, size], and what its weight multiplies: r · state and then the state.
// The slots are a window of the tensors' length, for each entry of the batch. A sequence's segments start within it.
fn backward(group: u32) {
    let head = group % args.heads;
    let s = sequence_at(group / args.heads);
    let origin = select(0u, s.start, args.is_packed != 0u);
    let first = max(args.window_start, origin) - origin + args.first_step;
    let end = min(min(s.length, first + args.steps), max(args.window_start + args.window, origin) - origin);
    if first >= end { return; }
    let first_slot = select(s.index * args.window, 0u, args.is_packed != 0u) + origin + first - args.window_start;
    choose_weights(head);
    let left = columns_left();
    let carried = group * args.size + thread_column();
    let plane = args.slots * args.heads * args.size;
    var g = carry_get4(carried, left);
    for (var after = end; after > first; after--) {
        let token = s.start + after - 1u;
        let at = ((first_slot + after - 1u - first) * args.heads + head) * args.size + thread_column();
        var h: vec4f;
        if after > 1u {
            h = y_get4(y_token(token - 1u, head) + thread_column(), left);
        } else {
            h = initial_get4(carried, left);
        }
        let gates = gates_at(h, token, head);
        let whole = clamp_magnitude4(g + dy_get4(dy_token(token, head) + thread_column(), left), args.limit);
        let dx = first_of(whole * (1.0 - gates.f[0]) * 4.0 * sigmoid4(2.0 * gates.candidate)[1], left);
        slopes_set4(at, left, dx);
        factors_set4(at, left, gates.r[0] * h);
        publish(0u, dx);
        g = times(0u, CANDIDATE, 1u);
        if IS_GRU {
            let dforget = first_of(whole * (h - tanh4(gates.candidate)) * gates.f[1], left);
            let dreset = first_of(g * h * gates.r[1], left);
            slopes_set4(FORGET * plane + at, left, dforget);
            slopes_set4(RESET * plane + at, left, dreset);
            factors_set4(plane + at, left, h);
            band_copies[1][thread] = dreset;
            publish(0u, dforget);
            g = whole * gates.f[0] + g * gates.r[0] + times(0u, FORGET, 1u) + times(1u, RESET, 1u);
        }
    }
    carry_set4(carried, left, g);
}
