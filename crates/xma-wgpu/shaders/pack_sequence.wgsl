// Sets each row of y to its token's row of x, or to zeros if it is padding or lies past the last offset.

fn padding_of(s: Sequence) -> u32 { return select(0u, args.longest - s.length, args.pads_left != 0u); }

fn move_tokens(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let row = item / args.width;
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
    var bits = 0u;
    if source != OUT_OF_RANGE { bits = x_bits(x_row(source) + item % args.width); }
    y_set_bits(y_row(row) + item % args.width, bits);
}
