// The sequences of a batch. Mirrors src/ops/recurrent/sequences.rs.

// `start` counts tokens from the start of the whole batch.
struct Sequence { index: u32, start: u32, length: u32 }

fn sequence_at(index: u32) -> Sequence {
    if args.is_packed == 0u { return Sequence(index, index * args.longest, args.longest); }
    let start = offsets_bits(index);
    return Sequence(index, start, offsets_bits(index + 1u) - start);
}

// The last sequence whose start, in units of `unit` and with `gap` more for each sequence before it, is within `place`.
fn last_starting_by(place: u32, unit: u32, gap: u32) -> Sequence {
    var low = 0u;
    var high = args.sequences;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if offsets_bits(middle) / unit + middle * gap <= place {
            low = middle;
        } else {
            high = middle;
        }
    }
    return sequence_at(low);
}

// A token past the last offset lies past the end of the result.
fn owner_of(token: u32) -> Sequence {
    if args.is_packed == 0u { return sequence_at(token / args.longest); }
    return last_starting_by(token, 1u, 0u);
}

// The end of this dispatch's steps.
fn segment_end(s: Sequence) -> u32 { return min(s.length, args.first_step + args.steps); }

// A step's entry in a buffer that holds one segment of each sequence.
fn slot_of(s: Sequence, step: u32) -> u32 {
    return select(s.index * args.steps + step - args.first_step, s.start + step, args.slots_are_tokens != 0u);
}

// M2RNN's entry in a buffer of [slot, head, band] that holds one interval of each sequence.
fn history_entry(s: Sequence, step: u32, group: u32) -> u32 {
    let slot = select(s.index * INTERVAL, s.start, args.history_is_by_tokens != 0u) + step % INTERVAL;
    return slot * args.heads * args.bands + group % (args.heads * args.bands);
}
