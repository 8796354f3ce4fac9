// The values of a quantised weight. Its product with a few rows is in basic/project.wgsl.

fn eight_values(block: Block, eighth: u32) -> mat2x4f {
    let scales = scales_of(block, eighth / 2u);
    var values: mat2x4f;
    for q in 0..2 { values[q] = levels_of(block, 2u * eighth + q, scales.zero) * scales.scale - scales.least; }
    return values;
}

// A thread takes eight columns of LINES rows of y: of one, or of four that are neighbours in their tile too.
fn dequantize(group: u32) {
    let p = pack_at(item_of(group), 8u);
    if p.left == 0u { return; }
    let line = p.row * LINES;
    var id = args.first_line + line;
    if ids_given { id = ids_index(line); }
    let is_bad = id >= args.entries;
    if is_bad { raise(); }
    let matrix = id / args.outputs;
    let row = id - matrix * args.outputs;
    let tile = select(tile_of(matrix, row), 0u, is_bad);
    if tile >= args.bound_tiles { return; }
    let blocks = fetch_blocks(tile, row / 4u * 4u, p.column / BLOCK_COLUMNS);
    for l in 0..LINES {
        var block = blocks[l];
        for r in 0..4 {
            if LINES == 1u && row % 4u == r { block = blocks[r]; }
        }
        var values = eight_values(block, p.column % BLOCK_COLUMNS / 8u);
        if is_bad { values = mat2x4f(vec4f(not_a_number()), vec4f(not_a_number())); }
        y_set8(y_start(line + l) + p.column, 8u, values);
    }
}
