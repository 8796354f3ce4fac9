// token = the first argmax of logit / temperature − ln(wait), for exponentially distributed waits, among the logits
// that top-k, top-p and min-p keep. `least` holds the key of the smallest logit that the first two keep.

// Both zeros have one key, and NaN has the largest.
fn logit_key(x: f32) -> u32 { return select(key_of(select(x, 0.0, x == 0.0)), 0xffffffffu, is_nan(x)); }

// After the penalties. `row` is where the row starts in `logits` and in `seen`.
fn logit_at(row: vec2u, token: u32) -> f32 {
    let x = logits_get(row.x + token);
    let mark = seen_get(row.y + token);
    if mark == 0.0 || !is_finite(x) { return x; }
    let scaled = select(x * args.repetition_penalty, divided(x, args.repetition_penalty), x > 0.0);
    return scaled - select(0.0, args.presence_penalty, mark > 0.0);
}

// The key of each part's largest logit.
var<workgroup> part_tops: array<u32, THREADS>;

// The number of the logits from a key up, or with `by_mass` the sum of their exponentials.
fn weight_from(row: vec2u, key: u32, largest: f32) -> f32 {
    var total = 0.0;
    for (var part = thread / args.part_threads; part < args.parts; part += THREADS / args.part_threads) {
        // Near the answer, few parts have such a logit.
        if part_tops[part] < key { continue; }
        let end = min((part + 1u) * args.part, args.width);
        for (var i = part * args.part + thread % args.part_threads; i < end; i += args.part_threads) {
            let x = logit_at(row, i);
            if logit_key(x) >= key {
                total += select(1.0, exponential(divided(x - largest, args.temperature)), args.by_mass != 0u);
            }
        }
    }
    return reduce_sum(total);
}

// Raises `least` to the largest key from which the logits weigh enough, a bit at a time.
fn narrow_choice(group: u32) {
    let row = vec2u(logits_row(group), seen_row(group));
    let largest = float_of(top_of(group).x);
    if thread < args.parts { part_tops[thread] = tops_bits(2u * (group * args.parts + thread)); }
    workgroupBarrier();
    let floor = least_bits(group);
    let wanted = args.wanted * select(1.0, weight_from(row, floor, largest), args.by_mass != 0u);
    var key = 0u;
    for (var bit = 0x80000000u; bit != 0u; bit >>= 1u) {
        key |= select(0u, bit, weight_from(row, max(key | bit, floor), largest) >= wanted);
    }
    storageBarrier();
    if thread == 0u { least_set_bits(group, max(key, floor)); }
}

// As `Sample::uniform` in xma-core.
fn split_mix(state: vec2u, index: vec2u) -> vec2u {
    var z = long_sum(state, long_product(long_sum(index, vec2u(1u, 0u)), vec2u(0x7f4a7c15u, 0x9e3779b9u)));
    z = long_product(z ^ long_shifted(z, -30), vec2u(0x1ce4e5b9u, 0xbf58476du));
    z = long_product(z ^ long_shifted(z, -27), vec2u(0x133111ebu, 0x94d049bbu));
    return z ^ long_shifted(z, -31);
}

// The best of each thread's key and token. Of equal keys, the first token wins.
fn reduce_best(best: vec2u) -> vec2u {
    let winner = reduce_max_key(best.x);
    return vec2u(winner, ~reduce_max_key(select(0u, ~best.y, best.x == winner)));
}

// Each of a row's args.parts has an entry in `tops`, for its largest logit, and in `leaders`.
fn top_of(row: u32) -> vec2u {
    let at = 2u * (row * args.parts + min(thread, args.parts - 1u));
    return reduce_best(vec2u(tops_bits(at), tops_bits(at + 1u)));
}

fn leader_of(row: u32) -> vec2u {
    let at = 2u * (row * args.parts + min(thread, args.parts - 1u));
    return reduce_best(vec2u(leaders_bits(at), leaders_bits(at + 1u)));
}

// Sets `bests` to the key and the token of a part's best lead. Without `tops`, the leads are the logits.
fn search_part(group: u32) {
    let index = group / args.parts;
    let row = vec2u(logits_row(index), seen_row(index));
    var largest = 0.0;
    var state = vec2u();
    var floor = 0u;
    if tops_given {
        largest = float_of(top_of(index).x);
        state = split_mix(split_mix(vec2u(args.low, args.high), vec2u()), draws_long(index));
        floor = max(least_bits(index), select(0u, logit_key(largest - args.margin), args.has_margin != 0u));
    }
    let first = group % args.parts * args.part;
    var best = vec2u();
    for i in strided_from(first, min(first + args.part, args.width)) {
        let x = logit_at(row, i);
        var lead = x;
        if tops_given {
            let drawn = min((f32(split_mix(state, vec2u(i, 0u)).y) + 0.5) * 0x1p-32f, 1.0 - 0x1p-24f);
            lead = divided(x - largest, args.temperature) - log(-log_one_plus(-drawn));
        }
        if logit_key(x) >= floor && logit_key(lead) > best.x { best = vec2u(logit_key(lead), i); }
    }
    best = reduce_best(best);
    if thread < 2u { bests_set_bits(2u * group + thread, best[thread]); }
}

// `tokens` is in words, args.words for each.
fn choose(group: u32) {
    let top = top_of(group);
    var token = top.y;
    if leaders_given { token = leader_of(group).y; }
    if thread >= args.words { return; }
    let is_valid = is_finite(float_of(top.x));
    if !is_valid { raise(); }
    tokens_set_bits(group * args.words + thread, select(0xffffffffu, select(token, 0u, thread > 0u), is_valid));
}
