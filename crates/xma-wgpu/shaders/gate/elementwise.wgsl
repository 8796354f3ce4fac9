// Sums, activations and gated activations. Every result is set.

fn add(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    y_set_pack(y_start(p.row), p.column, pack_sum(a_pack(a_start(p.row), p.column), b_pack(b_start(p.row), p.column)));
}

// The ups are 1 if there are none.
struct Gated { gate: Pack, up: Pack }

// Where INTERLEAVED, `gate` alternates gates and ups, so a pack of each comes from two packs of it.
fn gated_inputs(p: Pair) -> Gated {
    var x: Gated;
    if INTERLEAVED != 0u {
        let start = gate_start(p.row) + 2u * p.column;
        let both = array(gate_whole_pack(start), gate_whole_pack(start + select(0u, PACK, p.left > 1u)));
        for e in 0..PACK {
            x.gate[e] = both[2u * e / PACK][2u * e % PACK];
            x.up[e] = both[2u * e / PACK][2u * e % PACK + 1u];
        }
        return x;
    }
    x = Gated(gate_pack(gate_start(p.row), p.column), up_pack(up_start(p.row), p.column));
    if !up_given {
        for e in 0..PACK { x.up[e] = 1.0; }
    }
    return x;
}

// y = activation(gate) · up
fn gated_forward(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    var x = gated_inputs(p);
    for e in 0..PACK { x.up[e] *= activate(x.gate[e]).x; }
    y_set_pack(y_start(p.row), p.column, x.up);
}

// dgate = dy · up · activation'(gate);  dup = dy · activation(gate)
fn gated_backward(group: u32) {
    let p = pack_of(group);
    if p.left == 0u { return; }
    let x = gated_inputs(p);
    let dy = dy_pack(dy_start(p.row), p.column);
    var d: Gated;
    for e in 0..PACK {
        let activated = activate(x.gate[e]);
        d.gate[e] = activated.y * x.up[e] * dy[e];
        d.up[e] = activated.x * dy[e];
    }
    if INTERLEAVED == 0u {
        dgate_set_pack(dgate_start(p.row), p.column, d.gate);
        dup_set_pack(dup_start(p.row), p.column, d.up);
        return;
    }
    var both: array<Pack, 2>;
    for e in 0..PACK {
        both[2u * e / PACK][2u * e % PACK] = d.gate[e];
        both[2u * e / PACK][2u * e % PACK + 1u] = d.up[e];
    }
    let start = dgate_start(p.row) + 2u * p.column;
    dgate_set_whole_pack(start, both[0]);
    if p.left > 1u { dgate_set_whole_pack(start + PACK, both[1]); }
}
