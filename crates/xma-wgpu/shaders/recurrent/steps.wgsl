// Moves the states of a step's entries between the pool, `states`, and `carry`, which has `args.entry_len` for each.

fn slot_of(entry: u32) -> u32 {
    if slots_given { return slots_index(entry); }
    return entry;
}

fn has_slot(entry: u32) -> bool { return slot_of(entry) < args.pool; }

// Each element of the pool is a row of its own, since any of its axes may have gaps.
fn place_in_pool(item: u32) -> u32 {
    return states_row(slot_of(item / args.entry_len) * args.entry_len + item % args.entry_len);
}

fn check_slots(group: u32) {
    let entry = item_of(group);
    if entry < args.items && !has_slot(entry) && slots_long(entry).y < 0x80000000u { raise(); }
}

fn gather_states(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let entry = item / args.entry_len;
    let is_kept = has_slot(entry) && !(is_new_given && any(is_new_long(entry) != vec2u()));
    if is_kept { carry_set(item, states_get(place_in_pool(item))); } else { carry_set(item, 0.0); }
}

fn scatter_states(group: u32) {
    let item = item_of(group);
    if item < args.items && has_slot(item / args.entry_len) { states_set(place_in_pool(item), carry_get(item)); }
}

// Zeroes the outputs of the entries that have no slot. Each has `args.entry_rows` rows.
fn clear_padding(group: u32) {
    let p = pair_of(group);
    if p.left == 0u || has_slot(p.row / args.entry_rows) { return; }
    y_set2(y_row(p.row) + p.column, p.left, vec2f());
}
