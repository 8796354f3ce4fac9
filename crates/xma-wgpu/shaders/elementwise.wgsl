// Sums, activations and gated activations. Every result is set.

fn add(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    y_set2(y_row(p.row) + p.column, p.left, a_get2(a_row(p.row) + p.column, p.left) + b_get2(b_row(p.row) + p.column, p.left));
}

// The gates and then the ups, which are 1 if there are none. Where INTERLEAVED, `gate` alternates the two.
fn gated_inputs(p: Pair) -> mat2x2f {
    if INTERLEAVED != 0u {
        let both = gate_get4(gate_row(p.row) + 2u * p.column, 2u * p.left);
        return mat2x2f(both.xz, both.yw);
    }
    return mat2x2f(gate_get2(gate_row(p.row) + p.column, p.left), select(vec2f(1.0), up_get2(up_row(p.row) + p.column, p.left), up_given));
}

// y = activation(gate) · up
fn gated_forward(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let x = gated_inputs(p);
    y_set2(y_row(p.row) + p.column, p.left, activate2(x[0])[0] * x[1]);
}

// dgate = dy · up · activation'(gate);  dup = dy · activation(gate)
fn gated_backward(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let x = gated_inputs(p);
    let activated = activate2(x[0]);
    let dy = dy_get2(dy_row(p.row) + p.column, p.left);
    let d = vec4f(activated[1] * x[1] * dy, activated[0] * dy);
    if INTERLEAVED != 0u {
        dgate_set4(dgate_row(p.row) + 2u * p.column, 2u * p.left, d.xzyw);
    } else {
        dgate_set2(dgate_row(p.row) + p.column, p.left, d.xy);
        dup_set2(dup_row(p.row) + p.column, p.left, d.zw);
    }
}
