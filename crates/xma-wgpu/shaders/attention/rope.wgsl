// Rotates each pair of a head by position · frequency.

fn find_rates(group: u32) {
    let pair = item_of(group);
    if pair >= args.items { return; }
    let rate = rate_of(pair);
    rates_set_bits(2u * pair, rate.x);
    rates_set_bits(2u * pair + 1u, rate.y);
}

fn pair_at(column: u32) -> u32 { return select(column % args.pairs, column / 2u, args.interleaved != 0u); }

// An element that turns, given its pair's cosine and sine.
fn turned(row: u32, column: u32, cos_and_sin: vec2f) -> f32 {
    let pair = pair_at(column);
    let places = select(vec2u(pair, pair + args.pairs), vec2u(2u * pair, 2u * pair + 1u), args.interleaved != 0u);
    let angle = cos_and_sin * vec2f(1.0, args.direction);
    let inputs = vec2f(x_get(x_row(row) + places.x), x_get(x_row(row) + places.y));
    return dot(inputs, select(angle.yx, vec2f(angle.x, -angle.y), column == places.x));
}

fn rotated_element(row: u32, column: u32) -> f32 {
    if column >= 2u * args.pairs { return x_get(x_row(row) + column); }
    let pair = pair_at(column);
    let rate = vec2u(rates_bits(2u * pair), rates_bits(2u * pair + 1u));
    return turned(row, column, rotation(row / args.heads, pair, rate));
}

fn element_by_tables(row: u32, column: u32) -> f32 {
    if column >= 2u * args.pairs { return x_get(x_row(row) + column); }
    let token = row / args.heads;
    let pair = pair_at(column);
    return turned(row, column, vec2f(cosines_get(cosines_row(token) + pair), sines_get(sines_row(token) + pair)));
}

fn rotate_by_tables(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let rotated = vec2f(element_by_tables(p.row, p.column), element_by_tables(p.row, beside(p.column)));
    y_set2(y_row(p.row) + p.column, p.left, rotated);
}

fn rotate(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let rotated = vec2f(rotated_element(p.row, p.column), rotated_element(p.row, beside(p.column)));
    y_set2(y_row(p.row) + p.column, p.left, rotated);
}
