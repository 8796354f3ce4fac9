// The norm of many tensors, as the norm of their pieces' norms, and their scaling in place.

fn piece_norms(group: u32) {
    let first = group * args.piece;
    let end = min(args.length, (group + 1u) * args.piece);
    var largest = 0.0;
    for i in strided_from(first, end) { largest = larger(largest, abs(x_get(i))); }
    let unit = unit_near(reduce_max(largest));
    var squares = 0.0;
    for i in strided_from(first, end) {
        let ratio = opaque(x_get(i) / unit);
        squares += ratio * ratio;
    }
    squares = reduce_sum(squares);
    if thread == 0u { norms_set(group, unit * sqrt(squares)); }
}

fn scale(group: u32) {
    let p = pair_of(group);
    let factor = clip_factor();
    if p.left != 0u && (is_nan(factor) || factor != 1.0) {
        x_set2(p.column, p.left, x_get2(p.column, p.left) * factor);
    }
}
