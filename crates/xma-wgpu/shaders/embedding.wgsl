// Sets y[token] = table[ids[token]].
fn forward(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let id = ids_index(p.row);
    var values = vec2f(not_a_number());
    if id < args.entries { values = table_get2(table_row(id) + p.column, p.left); } else { raise(); }
    y_set2(y_row(p.row) + p.column, p.left, values);
}

// Backward has the tokens sorted by id. Blocks of them are summed first, so that a frequent id is no long chain.
fn sorted_dy(place: u32, p: Pair) -> vec2f { return dy_get2(dy_row(order_bits(place)) + p.column, p.left); }

fn sum_blocks(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    var sums = vec2f();
    for (var i = 0u; i < BLOCK; i++) { sums += sorted_dy(p.row * BLOCK + i, p); }
    blocks_set2(p.row * args.width + p.column, p.left, sums);
}

// Sets, or adds to, dtable[entry] = Σ dy[token] over that entry's tokens.
fn backward(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    var place = offsets_bits(p.row);
    let end = offsets_bits(p.row + 1u);
    if place == end && args.add != 0u { return; }
    var sums = vec2f();
    while place < end {
        if place % BLOCK == 0u && place + BLOCK <= end {
            sums += blocks_get2(place / BLOCK * args.width + p.column, p.left);
            place += BLOCK;
        } else {
            sums += sorted_dy(place, p);
            place++;
        }
    }
    dtable_write2(dtable_row(p.row) + p.column, p.left, sums);
}
