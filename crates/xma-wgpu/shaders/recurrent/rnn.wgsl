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

// A step's inputs are each gate's x, and in backward then dy and the state before the step.
const DY = MATRICES;
const BEFORE = MATRICES + 1u;
alias Inputs = array<vec4f, 5>;

// Slices load the inputs of STAGED steps together, so that few steps wait for memory.
const STAGED = max(SLICES, 8u);
var<workgroup> staged: array<vec4f, select(1u, INPUTS * STAGED * QUADS, SLICES > 1u)>;

var<private> own_weights: array<vec4f, 2u * MATRICES * max(TERMS, 1u)>;

// Where the sequence starts in the gates' x and in dy, and in y.
var<private> starts: vec4u;
var<private> y_first: u32;

fn own_columns() -> u32 { return columns_left(thread_column(), args.size); }
// Of the slices, which all have the same values, one stores them.
fn stored_columns() -> u32 { return select(0u, own_columns(), thread % SLICES == 0u); }

fn begin_head(s: Sequence, head: u32) {
    choose_weights(head);
    for matrix in 0..MATRICES {
        for i in 0..TERMS {
            let quad = (2u * matrix * SIDE + thread % SLICES * TERMS + i) * QUADS + thread / SLICES;
            own_weights[2u * matrix * TERMS + i] = stored_weights(quad);
            own_weights[(2u * matrix + 1u) * TERMS + i] = stored_weights(quad + SIDE * QUADS);
        }
    }
    let at = s.start;
    starts = vec4u(x_token(at, head), forget_x_token(at, head), reset_x_token(at, head), dy_token(at, head));
    y_first = y_token(at, head);
}

// As `times`. Slices share out the terms, TERMS each, whose weights they keep in registers.
fn product(copy: u32, matrix: u32, transposed: u32) -> vec4f {
    if SLICES == 1u { return times(copy, matrix, transposed); }
    var sums = vec4f();
    for i in 0..TERMS {
        let h = band_copies[copy][thread % SLICES * TERMS / 4u + i / 4u][i % 4u];
        sums = fma(vec4f(h), own_weights[(2u * matrix + transposed) * TERMS + i], sums);
    }
    return sum_across(sums, SLICES, 1u);
}

fn load_inputs(step: u32) -> Inputs {
    let strides =
        vec4u(args.x.middle_stride, args.forget_x.middle_stride, args.reset_x.middle_stride, args.dy.middle_stride);
    let at = starts + step * strides;
    var inputs: Inputs;
    inputs[CANDIDATE] = x_load4(at.x, thread_column(), args.size);
    if IS_GRU {
        inputs[FORGET] = forget_x_load4(at.y, thread_column(), args.size);
        inputs[RESET] = reset_x_load4(at.z, thread_column(), args.size);
    }
    if dy_given {
        inputs[DY] = dy_load4(at.w, thread_column(), args.size);
        inputs[BEFORE] = y_load4(y_first + (max(step, 1u) - 1u) * args.y.middle_stride, thread_column(), args.size);
    }
    return inputs;
}

// Of one of the steps from `first` to `end`, which forward takes upwards and backward downwards.
fn inputs_at(step: u32, first: u32, end: u32) -> Inputs {
    if SLICES == 1u { return load_inputs(step); }
    let turn = select(step - first, end - 1u - step, dy_given);
    if turn % STAGED == 0u {
        // Every thread has passed a barrier since it read the last of the old ones.
        for (var place = thread % SLICES; place < STAGED; place += SLICES) {
            let later = min(turn + place, end - 1u - first);
            let inputs = load_inputs(select(first + later, end - 1u - later, dy_given));
            for i in 0..INPUTS { staged[(i * QUADS + thread / SLICES) * STAGED + place] = inputs[i]; }
        }
        workgroupBarrier();
    }
    var inputs: Inputs;
    for i in 0..INPUTS { inputs[i] = staged[(i * QUADS + thread / SLICES) * STAGED + turn % STAGED]; }
    return inputs;
}

fn gates_at(h: vec4f, inputs: Inputs) -> Gates {
    var gates = Gates(mat2x4f(), mat2x4f(vec4f(1.0), vec4f()), vec4f());
    publish(0u, h);
    if IS_GRU {
        gates.f = sigmoid4(product(0u, FORGET, 0u) + inputs[FORGET]);
        gates.r = sigmoid4(product(0u, RESET, 0u) + inputs[RESET]);
        publish(0u, first_of(gates.r[0] * h, own_columns()));
    }
    gates.candidate = product(0u, CANDIDATE, 0u) + inputs[CANDIDATE];
    return gates;
}

// Sets y.
fn forward(group: u32) {
    let s = sequence_at(group / args.heads);
    if args.first_step >= s.length { return; }
    begin_head(s, group % args.heads);
    let carried = group * args.size + thread_column();
    var h = carry_get4(carried, own_columns());
    for (var step = args.first_step; step < segment_end(s); step++) {
        let gates = gates_at(h, inputs_at(step, args.first_step, segment_end(s)));
        let z = tanh4(gates.candidate);
        h = first_of(select(z, gates.f[0] * h + (1.0 - gates.f[0]) * z, IS_GRU), own_columns());
        if stored_columns() > 0u { y_set4(y_first + step * args.y.middle_stride + thread_column(), own_columns(), h); }
    }
    carry_set4(carried, stored_columns(), h);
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
    begin_head(s, head);
    let left = own_columns();
    let carried = group * args.size + thread_column();
    let plane = args.slots * args.heads * args.size;
    var g = carry_get4(carried, left);
    for (var after = end; after > first; after--) {
        let at = ((first_slot + after - 1u - first) * args.heads + head) * args.size + thread_column();
        let inputs = inputs_at(after - 1u, first, end);
        var h = inputs[BEFORE];
        if after == 1u { h = initial_get4(carried, left); }
        let gates = gates_at(h, inputs);
        let whole = clamp_magnitude4(g + inputs[DY], args.limit);
        let dx = first_of(whole * (1.0 - gates.f[0]) * 4.0 * sigmoid4(2.0 * gates.candidate)[1], left);
        slopes_set4(at, stored_columns(), dx);
        factors_set4(at, stored_columns(), gates.r[0] * h);
        publish(0u, dx);
        g = product(0u, CANDIDATE, 1u);
        if IS_GRU {
            let dforget = first_of(whole * (h - tanh4(gates.candidate)) * gates.f[1], left);
            let dreset = first_of(g * h * gates.r[1], left);
            slopes_set4(FORGET * plane + at, stored_columns(), dforget);
            slopes_set4(RESET * plane + at, stored_columns(), dreset);
            factors_set4(plane + at, stored_columns(), h);
            set_copy(1u, dreset);
            publish(0u, dforget);
            g = whole * gates.f[0] + g * gates.r[0] + product(0u, FORGET, 1u) + product(1u, RESET, 1u);
        }
    }
    carry_set4(carried, stored_columns(), g);
}
