// Causal attention over a paged cache, and the append that fills it. A workgroup's rows are the heads of one group, for
// one query after another, so each key is read once for its whole group.

// Sets `checked` to each sequence's number of keys, or to OUT_OF_RANGE.
fn check_lengths(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let is_bad = given_index(item) > args.longest;
    if is_bad { raise(); }
    checked_set_bits(item, select(given_index(item), OUT_OF_RANGE, is_bad));
}

// `level` is the position of the sequence's first query.
struct Job { queries: Sequence, kv_head: u32, top: u32, level: i32, begin: u32, end: u32 }
var<private> job: Job;

fn row_query() -> u32 { return (job.top + tile_row()) / args.members; }
fn row_head() -> u32 { return job.kv_head * args.members + (job.top + tile_row()) % args.members; }

fn resident_values(tensor: u32, column: u32, left: u32) -> vec4f {
    if row_query() >= job.queries.length { return vec4f(); }
    return q_get4(q_token(job.queries.start + row_query(), row_head()) + column, left)
        * select(1.0, k_scale_get(job.kv_head), k_scale_given);
}

// Whether a key is left to the dispatch that has another piece of the cache. A bad block is left to none.
fn is_elsewhere(place: u32) -> bool {
    if IS_IN_PIECES == 0u { return false; }
    if place >= job.end { return true; }
    let block = block_of(job.queries.index, place);
    return block < args.blocks && block - args.first_block >= args.bound_blocks;
}

fn is_chunk_elsewhere(first: u32) -> bool {
    if IS_IN_PIECES == 0u { return false; }
    for (var place = first; place < first + EDGE; place += args.block_size - place % args.block_size) {
        if !is_elsewhere(place) { return false; }
    }
    return true;
}

// A bad block has keys of NaN and values of 0, so that it spoils only the queries that see it.
fn streamed_values(tensor: u32, place: u32, column: u32, left: u32) -> vec4f {
    if place >= job.end || left == 0u || is_elsewhere(place) { return vec4f(); }
    let block = block_of(job.queries.index, place);
    if block >= args.blocks {
        raise();
        return vec4f(select(0.0, not_a_number(), tensor == 0u));
    }
    let slot = (block - args.first_block) * args.block_size + place % args.block_size;
    if tensor == 0u { return k_cache_stored4(k_cache_token(slot, job.kv_head) + column, left); }
    return v_cache_stored4(v_cache_token(slot, job.kv_head) + column, left);
}

// Each line of EDGE queries has args.each workgroups.
fn forward(group: u32) {
    let line = group / args.each % args.lines;
    job.kv_head = group / args.each / args.lines;
    job.queries = sequence_at(min(line, args.sequences - 1u));
    job.top = group % args.each * EDGE;
    if args.is_packed != 0u {
        job.queries = last_starting_by(line, EDGE, 1u);
        job.top += (line - job.queries.start / EDGE - job.queries.index) * EDGE * args.members;
    }
    if job.top / args.members >= job.queries.length { return; }
    let given = lengths_bits(job.queries.index);
    let length = select(given, 0u, given == OUT_OF_RANGE);
    job.level = i32(length) - i32(job.queries.length);
    job.begin = u32(max(job.level + i32(job.top / args.members) - i32(args.oldest), 0));
    job.end = max(job.begin, u32(clamp(job.level + i32((job.top + EDGE - 1u) / args.members) + 1, 0, i32(length))));

    resume(group);
    let chunks = (job.end - job.begin + EDGE - 1u) / EDGE;
    for (var chunk = args.first_chunk; chunk < min(args.end_chunk, chunks); chunk++) {
        let first = job.begin + chunk * EDGE;
        if is_chunk_elsewhere(first) { continue; }
        let places = score_places(first);
        let ages = job.level + i32(row_query()) - vec4i(places);
        var is_visible = (ages >= vec4i()) & (ages <= vec4i(i32(args.oldest)));
        for i in 0..4 { is_visible[i] = is_visible[i] && !is_elsewhere(places[i]); }
        let dots = capped(products(0u, first, args.dim));
        attend(scores_of(dots, slopes_get(row_head()), vec4f(ages), is_visible), vec4f(1.0), first, args.dim);
    }
    if suspends(group) { return; }
    let factor = finish_softmax(row_head()).factor * select(1.0, v_scale_get(job.kv_head), v_scale_given);
    if row_query() >= job.queries.length { return; }
    let y_at = y_token(job.queries.start + row_query(), row_head());
    store_accumulator(y_at, args.dim, select(factor, not_a_number(), given == OUT_OF_RANGE));
}

// cache[slot] = x / scale
fn append(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let head = p.row % args.cache.inner;
    let token = p.row / args.cache.inner;
    if !is_slot_written(slots_long(token)) { return; }
    let slot = slots_index(token) - args.first_slot;
    if slot >= args.bound_slots { return; }
    var values = x_get2(x_row(p.row) + p.column, p.left);
    if scale_given { values = exact_quotients(values, scale_get(head)); }
    cache_store2(cache_token(slot, head) + p.column, p.left, values);
}
