// What the kernels that write or read a paged cache share.

// A negative slot is padding, and one past args.capacity is a fault.
fn is_slot_written(slot: vec2u) -> bool {
    let is_within_cache = slot.y == 0u && slot.x < args.capacity;
    if !is_within_cache && slot.y < 0x80000000u { raise(); }
    return is_within_cache;
}

// The block that `table` gives for one of a sequence's keys.
fn block_of(sequence: u32, place: u32) -> u32 {
    return table_index(sequence * args.table.middle_stride + place / BLOCK_SIZE * args.table.inner_stride);
}

// Where a head's row starts, for a place within a block.
fn cached_row(cache: Place, block: u32, place: u32, head: u32) -> u32 {
    return block * cache.outer_stride + place * cache.middle_stride + head * cache.inner_stride;
}
