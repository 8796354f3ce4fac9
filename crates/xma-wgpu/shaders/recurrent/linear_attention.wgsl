// One scan serves linear attention and its three gradients:
//   state += in_scale · b cᵀ;  y = out_scale · aᵀ state
// over the steps in order or in reverse. It sets y, and keeps the state in `carry` between dispatches.

// Where the sequence starts in a, b, c and y.
var<private> starts: vec4u;

fn places_at(turn: u32) -> vec4u {
    let strides = vec4u(args.a.middle_stride, args.b.middle_stride, args.c.middle_stride, args.y.middle_stride);
    return starts + select(turn, strip.s.length - 1u - turn, args.reverse != 0u) * strides;
}

fn load_rows(vector: u32, turn: u32, row: u32) -> vec4f {
    if vector == 0u { return a_load4(places_at(turn).x, row, args.depth); }
    return b_load4(places_at(turn).y, row, args.depth);
}

fn load_columns(vector: u32, turn: u32, column: u32) -> vec4f {
    return c_load4(places_at(turn).z, column, args.width) * args.in_scale;
}

fn store_results(turn: u32, column: u32, results: array<vec4f, 3>) {
    y_set4(places_at(turn).w + column, args.width - column, results[0] * args.out_scale);
}

fn scan(group: u32) {
    if !begin_strip(group) { return; }
    let first = strip.s.start;
    let head = strip.head;
    starts = vec4u(a_token(first, head), b_token(first, head), c_token(first, head), y_token(first, head));
    for turn in turns() {
        let c = columns_at(0u, turn);
        var y = vec4f();
        for b in 0..HELD {
            state_blocks[b] = plus_outer(state_blocks[b], rows_at(1u, turn, b), c);
            y = plus_product(y, state_blocks[b], rows_at(0u, turn, b));
        }
        set_result(0u, turn, sum_slices(y));
    }
    end_strip();
}
