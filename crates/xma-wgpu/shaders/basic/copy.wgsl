// Copies, casts and fills between any layouts. Each of `args.axes`, innermost first, is a size and the strides of x and
// y.

// Where a row of the innermost axis starts, in x and in y.
fn starts_of(row: u32) -> vec2u {
    var starts = vec2u();
    var rest = row;
    for (var axis = 1u; axis < args.rank; axis++) {
        starts += rest % args.axes[axis].x * args.axes[axis].yz;
        rest /= args.axes[axis].x;
    }
    return starts;
}

// Without x, y is filled with the eight bytes of args.low and args.high, over and over.
fn move_bits(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let at = starts_of(item / args.axes[0].x) + item % args.axes[0].x * args.axes[0].yz;
    let pattern = select(args.low, args.high, (args.y.offset + at.y) % 2u == 1u);
    y_set_bits(at.y, select(pattern, x_bits(at.x), x_given));
}

// The same, 16 bytes at a time. Sizes and strides are in words.
fn move_units(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let units = args.axes[0].x / 4u;
    let at = starts_of(item / units) + item % units * 4u;
    y_set_unit(at.y, select(vec2u(args.low, args.high).xyxy, x_unit(at.x), x_given));
}

// y = x · scale · scale_by, set or added.
fn convert(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let strides = args.axes[0].yz;
    let at = starts_of(p.row) + p.column * strides;
    var values = vec2f(x_get(at.x), x_get(at.x + select(0u, strides.x, p.left > 1u)));
    // A product may flush a subnormal that a plain cast keeps.
    if args.is_scaled != 0u { values *= args.scale * select(1.0, scale_by_get(0u), scale_by_given); }
    y_write2(at.y, select(1u, p.left, strides.y == 1u), values);
    if strides.y != 1u && p.left > 1u { y_write2(at.y + strides.y, 1u, values.yy); }
}

fn set_bytes(group: u32) {
    if thread < args.items { y_set_bits(thread, args.bytes >> (8u * thread)); }
}
