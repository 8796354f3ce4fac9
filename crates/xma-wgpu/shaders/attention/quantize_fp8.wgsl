// scale = max |x| / 448, and values = x · (1 / scale). A workgroup takes one block of tokens of one head.

fn quantize(group: u32) {
    let first = group % args.blocks * BLOCK;
    let head = group / args.blocks % args.heads;
    let start = group / args.blocks / args.heads * args.length + first;
    let count = min(BLOCK, args.length - first);
    var largest = 0.0;
    for i in strided(count * args.size) {
        largest = larger(largest, abs(x_get(x_token(start + i / args.size, head) + i % args.size)));
    }
    let scale = max(exact_quotient(reduce_max(largest), LARGEST_F8), 0x1p-126f);
    let inverse = exact_quotient(1.0, scale);
    if thread == 0u { scales_set(group, scale); }
    for i in strided(select(count, BLOCK, args.transposed != 0u) * args.size) {
        let token = i / args.size;
        let column = i % args.size;
        var value = 0.0;
        if token < count { value = x_get(x_token(start + token, head) + column) * inverse; }
        let across = (group / args.blocks * args.size + column) * args.blocks * BLOCK + first + token;
        let along = ((start + token) * args.heads + head) * args.size + column;
        values_set_bits(select(along, across, args.transposed != 0u), narrow_f8(value));
    }
}
