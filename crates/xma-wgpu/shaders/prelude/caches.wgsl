// What the kernels that write or read a paged cache share.

// A negative slot is padding, and one past args.capacity is a fault.
fn is_slot_written(slot: vec2u) -> bool {
    let is_within_cache = slot.y == 0u && slot.x < args.capacity;
    if !is_within_cache && slot.y < 0x80000000u { raise(); }
    return is_within_cache;
}

// The block that `table` gives for one of a sequence's keys.
fn block_of(sequence: u32, place: u32) -> u32 {
    return table_index(sequence * args.table.middle_stride + place / args.block_size * args.table.inner_stride);
}
