// Sets each row of y to its token's row of x, or to zeros if it is padding or lies past the last offset.

fn padding_of(s: Sequence) -> u32 { return select(0u, args.longest - s.length, args.pads_left != 0u); }

// A row is shared by args.sharers threads, each of which moves HELD units of this many elements.
const UNIT = select(1u, 4u, IS_WIDE);

fn unit_column(item: u32, unit: u32) -> u32 { return (unit * args.sharers + item % args.sharers) * UNIT; }

fn move_tokens(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let row = item / args.sharers;
    var source = OUT_OF_RANGE;
    if args.unpacks != 0u {
        let s = sequence_at(row / args.longest);
        // A step in the padding on the left wraps around.
        let step = row % args.longest - padding_of(s);
        if step < s.length { source = s.start + step; }
    } else {
        let s = owner_of(row);
        if row - s.start < s.length { source = s.index * args.longest + padding_of(s) + row - s.start; }
    }
    let at = vec2u(x_start(source), y_start(row));
    var units: array<vec4u, HELD>;
    if source != OUT_OF_RANGE {
        for i in 0..HELD { units[i] = x_unit(at.x + min(unit_column(item, i), args.width - UNIT)); }
    }
    for i in 0..HELD {
        if unit_column(item, i) < args.width { y_set_unit(at.y + unit_column(item, i), units[i]); }
    }
}
