// The values of a quantised weight. Its product with a few rows is in basic/project.wgsl.

fn store_block(line: u32, column: u32, block: Block, is_bad: bool) {
    let start = y_start(line) + column;
    for eighth in 0..4 {
        let scales = scales_of(block, eighth / 2u);
        var values: mat2x4f;
        for q in 0..2 {
            let levels = levels_of(block, 2u * eighth + q, scales.zero);
            values[q] = select(levels * scales.scale - scales.least, vec4f(not_a_number()), is_bad);
        }
        y_set8(start + 8u * eighth, 8u, values);
    }
}

// A thread takes a block of a row. Each 16 take as many rows, so that they read neighbouring words.
fn dequantize(group: u32) {
    let item = item_of(group);
    let block = item / TILE_ROWS % args.blocks;
    let line = item / TILE_ROWS / args.blocks * TILE_ROWS + item % TILE_ROWS;
    if line >= args.count { return; }
    var id = args.first_line + line;
    if ids_given { id = ids_index(line); }
    let is_bad = id >= args.entries;
    if is_bad { raise(); }
    let row = id % args.outputs;
    let tile = select(tile_of(id / args.outputs, row), 0u, is_bad);
    if tile >= args.bound_tiles { return; }
    let blocks = fetch_blocks(tile, row / 4u * 4u, block);
    var own = blocks[0];
    for r in 0..4 {
        if row % 4u == r { own = blocks[r]; }
    }
    store_block(line, block * BLOCK_COLUMNS, own, is_bad);
}
