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

fn row_query(row: u32) -> u32 { return (job.top + row) / args.members; }
fn row_head(row: u32) -> u32 { return job.kv_head * args.members + (job.top + row) % args.members; }

fn resident_fetch(tensor: u32, row: u32, column: u32) -> Fetched {
    if row_query(row) >= job.queries.length || column >= args.key { return Fetched(); }
    return q_fetch8(q_token(job.queries.start + row_query(row), row_head(row)) + column, args.key - column);
}

fn resident_quads(tensor: u32, bits: Fetched) -> mat2x4f { return q_quads(bits); }
fn streamed_quads(tensor: u32, bits: Fetched) -> mat2x4f { return k_cache_quads(bits); }

// Whether a key is left to the dispatch that has another piece of the cache. A bad block is left to none.
fn is_elsewhere(place: u32) -> bool {
    if IS_IN_PIECES == 0u { return false; }
    if place >= job.end { return true; }
    let block = block_of(job.queries.index, place);
    return block < args.blocks && block - args.first_block >= args.bound_blocks;
}

fn is_chunk_elsewhere(first: u32) -> bool {
    if IS_IN_PIECES == 0u { return false; }
    for (var place = first; place < first + CHUNK; place += BLOCK_SIZE - place % BLOCK_SIZE) {
        if !is_elsewhere(place) { return false; }
    }
    return true;
}

fn slot_start(cache: Place, block: u32, place: u32) -> u32 {
    return cached_row(cache, block - args.first_block, place % BLOCK_SIZE, job.kv_head);
}

// A bad block has keys of NaN and values of 0, so that it spoils only the queries that see it.
fn streamed_fetch(tensor: u32, chunk: Chunk, row: u32, column: u32) -> Fetched {
    let place = chunk.first + row;
    if place >= job.end || column >= args.key || is_elsewhere(place) { return Fetched(); }
    let block = block_of(job.queries.index, place);
    if block >= args.blocks {
        raise();
        let bits = vec4u(select(0u, 0xffffffffu, tensor == 0u));
        return Fetched(bits, bits);
    }
    if tensor == 0u { return k_cache_fetch8(slot_start(args.k_cache, block, place) + column, args.key - column); }
    return v_cache_fetch8(slot_start(args.v_cache, block, place) + column, args.key - column);
}

// Each line of ROWS queries has args.each workgroups. The last have the most to do, so they start first.
fn forward(group: u32) {
    let line = args.lines - 1u - group / args.each % args.lines;
    job.kv_head = group / args.each / args.lines;
    job.queries = sequence_at(min(line, args.sequences - 1u));
    job.top = group % args.each * ROWS;
    if args.is_packed != 0u {
        job.queries = last_starting_by(line, ROWS, 1u);
        job.top += (line - job.queries.start / ROWS - job.queries.index) * ROWS * args.members;
    }
    if job.top / args.members >= job.queries.length { return; }
    let given = lengths_bits(job.queries.index);
    let length = select(given, 0u, given == OUT_OF_RANGE);
    job.level = i32(length) - i32(job.queries.length);
    job.begin = u32(max(job.level + i32(job.top / args.members) - i32(args.oldest), 0));
    job.end = max(job.begin, u32(clamp(job.level + i32((job.top + ROWS - 1u) / args.members) + 1, 0, i32(length))));

    var slopes: vec4f;
    for r in 0..OWN {
        let own = job.level + i32(row_query(own_row(r)));
        sights[r] = Sight(u32(max(own - i32(args.oldest), 0)), u32(clamp(own + 1, 0, i32(job.end))), own);
        slopes[r] = slopes_get(row_head(own_row(r)));
    }
    begin_chunks(Chunk(job.begin + args.first_chunk * CHUNK, 0u));
    resume(group);
    let scale = args.scale * select(1.0, k_scale_get(job.kv_head), k_scale_given);
    let chunks = (job.end - job.begin + CHUNK - 1u) / CHUNK;
    for (var index = args.first_chunk; index < min(args.end_chunk, chunks); index++) {
        let chunk = Chunk(job.begin + index * CHUNK, 0u);
        stage(Chunk(chunk.first + CHUNK, 0u));
        if !is_chunk_elsewhere(chunk.first) { accumulate(softmax_weights(chunk, scale, slopes), 1u, chunk); }
    }
    if suspends(group) { return; }
    let totals = across_rows(running_total, true);
    var starts = vec4u(OUT_OF_RANGE);
    var factors = vec4f(select(1.0, v_scale_get(job.kv_head), v_scale_given));
    for r in 0..OWN {
        let row = own_row(r);
        factors[r] *= with_sink(row_head(row), running_largest[r], totals[r]).factor;
        let start = y1_token(job.queries.start + row_query(row), row_head(row));
        if row_query(row) < job.queries.length { starts[r] = start; }
    }
    store_accumulator(1u, starts, select(factors, vec4f(not_a_number()), given == OUT_OF_RANGE), vec4<bool>());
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
