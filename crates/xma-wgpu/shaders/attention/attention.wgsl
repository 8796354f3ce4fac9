// y = softmax(scale · q kᵀ) v. With p = exp(scores − lse) and ds = p · (dy vᵀ − mean), backward sets
//   dq = scale · ds k;  dk = scale · dsᵀ q;  dv = pᵀ dy
// as y0, y0 and y1, and forward's y is y1. With BY_KEYS, k and v are resident, and q and dy are streamed; otherwise the
// other way round. Dropout's factors multiply dy vᵀ, and the p of y and of dv.

// A workgroup's rows, and the places of the streamed sequence that they can see. Unless sequences are packed, a launch
// has args.slots heads of sequences, from args.first_slot on.
struct Job { resident: Sequence, streamed: Sequence, slot: u32, head: u32, top: u32, level: i32, begin: u32, end: u32 }
var<private> job: Job;

// The places of the sequence's keys that are not padding.
var<private> unpadded: vec2u;

// Sets `ranges` to the given ones, clamped to the keys that exist.
fn clamp_ranges(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    ranges_set_bits(item, select(min(given_index(item), args.keys), 0u, given_long(item).y >= 0x80000000u));
}

// Sets `seed` to the two words of the given one.
fn copy_seed(group: u32) {
    if item_of(group) < 2u { seed_set_bits(thread, given_long(0u)[thread]); }
}

// Under a causal mask the last queries have the most to do, and the first keys.
fn by_length(rank: u32, lines: u32) -> u32 { return select(lines - 1u - rank, rank, BY_KEYS != 0u); }

// About this many workgroups start in order of length, so that the GPU is not left waiting for a long one.
const SORTED_GROUPS = 512u;

// A workgroup's head of a sequence, of `count` with `each` lines, and the rank of its line.
fn longest_first(group: u32, each: u32, count: u32) -> vec2u {
    let together = max(SORTED_GROUPS / each, 1u);
    let first = group / (together * each) * together;
    let present = min(together, count - first);
    let within = group - first * each;
    return vec2u(first + within % present, within / present);
}

// False if the workgroup has no rows.
fn find_job(group: u32) -> bool {
    if args.is_packed == 0u {
        let each = args.lines / args.sequences;
        let turn = longest_first(group, each, args.slots);
        job.slot = turn.x;
        job.head = (args.first_slot + job.slot) % args.resident_heads;
        job.resident = sequence_at((args.first_slot + job.slot) / args.resident_heads);
        job.top = by_length(turn.y, each) * ROWS;
        job.streamed = Sequence(job.resident.index, job.resident.index * args.streamed_longest, args.streamed_longest);
    } else {
        let line = by_length(group % args.lines, args.lines);
        job.head = group / args.lines;
        job.resident = last_starting_by(line, ROWS, 1u);
        job.top = (line - job.resident.start / ROWS - job.resident.index) * ROWS;
        let start = streamed_offsets_bits(job.resident.index);
        job.streamed = Sequence(job.resident.index, start, streamed_offsets_bits(job.resident.index + 1u) - start);
    }
    job.level = select(i32(job.streamed.length) - i32(job.resident.length), 0, args.is_placed != 0u);
    let bounds = job.level + i32(job.top) + bitcast<vec2i>(vec2u(args.least, args.most)) + vec2i(0, i32(ROWS));
    job.begin = u32(clamp(bounds.x, 0, i32(job.streamed.length)));
    job.end = u32(clamp(bounds.y, 0, i32(job.streamed.length)));
    if ranges_given {
        unpadded = vec2u(ranges_bits(2u * job.resident.index), ranges_bits(2u * job.resident.index + 1u));
        if BY_KEYS == 0u {
            job.begin = max(job.begin, unpadded.x);
            job.end = min(job.end, unpadded.y);
        } else if job.top >= unpadded.y || job.top + ROWS <= unpadded.x {
            job.end = 0u;
        }
    }
    job.end = max(job.begin, job.end);
    if stored_given && job.begin < job.end { job.begin -= job.begin % CHUNK; }
    return job.top < job.resident.length;
}

fn has_row(row: u32) -> bool { return job.top + row < job.resident.length; }
fn row_token(own: u32) -> u32 { return job.resident.start + min(job.top + own_row(own), job.resident.length - 1u); }
fn is_elsewhere(place: u32) -> bool { return false; }

// Each of the args.members streamed heads has these.
fn chunk_count() -> u32 { return (job.end - job.begin + CHUNK - 1u) / CHUNK; }
fn end_chunk() -> u32 { return min(args.end_chunk, chunk_count() * args.members); }

fn first_chunk() -> Chunk {
    let count = max(chunk_count(), 1u);
    let member = min(args.first_chunk / count, args.members - 1u);
    return Chunk(job.begin + args.first_chunk % count * CHUNK, job.head * args.members + member);
}

// After the last comes one that is past the end.
fn chunk_after_this(chunk: Chunk) -> Chunk {
    let is_last_head = chunk.head + 1u == (job.head + 1u) * args.members;
    if chunk.first + CHUNK < job.end || is_last_head { return Chunk(chunk.first + CHUNK, chunk.head); }
    return Chunk(job.begin, chunk.head + 1u);
}

// Where the job's first rows are in each side's two tensors, for the first streamed head.
var<private> resident_starts: vec2u;
var<private> streamed_starts: vec2u;

fn begin_job(workgroup: u32) {
    let token = job.resident.start + job.top;
    resident_starts = vec2u(resident0_token(token, job.head), resident1_token(token, job.head));
    let head = job.head * args.members;
    streamed_starts = vec2u(streamed0_token(job.streamed.start, head), streamed1_token(job.streamed.start, head));
    for r in 0..OWN {
        let own = job.level + i32(job.top + own_row(r));
        let bounds = own + bitcast<vec2i>(vec2u(args.least, args.most)) + vec2i(0, 1);
        sights[r] = Sight(u32(max(bounds.x, 0)), u32(clamp(bounds.y, 0, i32(job.end))), own);
    }
    begin_chunks(first_chunk());
    resume(workgroup);
}

fn resident_fetch(tensor: u32, row: u32, column: u32) -> Fetched {
    let left = columns_left(column, width_of(tensor));
    if !has_row(row) || left == 0u { return Fetched(); }
    if tensor == 0u { return resident0_fetch8(resident_starts.x + row * args.resident0.middle_stride + column, left); }
    return resident1_fetch8(resident_starts.y + row * args.resident1.middle_stride + column, left);
}

fn streamed_fetch(tensor: u32, chunk: Chunk, row: u32, column: u32) -> Fetched {
    let left = columns_left(column, width_of(tensor));
    if chunk.first + row >= job.end || left == 0u { return Fetched(); }
    let place = vec2u(chunk.first + row, chunk.head - job.head * args.members);
    if tensor == 0u { return streamed0_fetch8(streamed_starts.x + offset_in(args.streamed0, place) + column, left); }
    return streamed1_fetch8(streamed_starts.y + offset_in(args.streamed1, place) + column, left);
}

// Of a token and a head.
fn offset_in(tensor: Place, place: vec2u) -> u32 {
    return place.x * tensor.middle_stride + place.y * tensor.inner_stride;
}

fn resident_quads(tensor: u32, bits: Fetched) -> mat2x4f {
    if tensor == 0u { return resident0_quads(bits); }
    return resident1_quads(bits);
}

fn streamed_quads(tensor: u32, bits: Fetched) -> mat2x4f {
    if tensor == 0u { return streamed0_quads(bits); }
    return streamed1_quads(bits);
}

fn weight_factors(chunk: Chunk, own: u32, quad: u32) -> vec4f {
    let row = vec4u(job.top + own_row(own));
    if BY_KEYS != 0u { return dropout_factors(job.resident.index, chunk.head, quad_places(chunk, quad), row); }
    return dropout_factors(job.resident.index, chunk.head, row, quad_places(chunk, quad));
}

fn y_starts(tensor: Place) -> vec4u {
    var starts: vec4u;
    for r in 0..OWN {
        let start = row_start(tensor, row_token(r) * tensor.inner + job.head);
        starts[r] = select(OUT_OF_RANGE, start, has_row(own_row(r)));
    }
    return starts;
}

fn forward(group: u32) {
    if !find_job(group) { return; }
    begin_job(group);
    var chunk = first_chunk();
    for (var index = args.first_chunk; index < end_chunk(); index++) {
        stage(chunk_after_this(chunk));
        var weights = softmax_weights(chunk, args.scale, vec4f(slopes_get(job.head)));
        for r in 0..OWN {
            for q in 0..QUADS { weights[r][q] *= weight_factors(chunk, r, q); }
        }
        accumulate(weights, 1u, chunk);
        chunk = chunk_after_this(chunk);
    }
    if suspends(group) { return; }
    let totals = across_rows(running_total, true);
    var factors: vec4f;
    for r in 0..OWN {
        let softmax = with_sink(job.head, running_largest[r], totals[r]);
        factors[r] = softmax.factor;
        if place_in_row() == 0u && has_row(own_row(r)) { lse_set(lse_token(row_token(r), job.head), softmax.lse); }
    }
    store_accumulator(1u, y_starts(args.y1), factors, vec4<bool>());
}

// Sets [token, head, 2] to each query's lse, or the largest float if it sees nothing, and its mean, dy · y − dlse.
// Sets `sink_terms` to each query's term of its sink's gradient.
// Eight threads take a query.
fn normalisers(group: u32) {
    let row = min(item_of(group), args.items - 1u) / 8u;
    var terms = vec4f();
    for (var column = thread % 8u * 8u; column < args.value; column += 64u) {
        let y = y_quads(y_fetch8(y_row(row) + column, args.value - column));
        let dy = dy_quads(dy_fetch8(dy_row(row) + column, args.value - column));
        terms += y[0] * dy[0] + y[1] * dy[1];
    }
    let mean = dot(sum_across(terms, 8u, 1u), vec4f(1.0)) - dlse_get(dlse_row(row));
    if thread % 8u != 0u || item_of(group) >= args.items { return; }
    let given = lse_get(lse_row(row));
    normalisers_set2(2u * row, 2u, vec2f(select(given, LARGEST, is_masked(given)), mean));
    if sink_terms_given {
        sink_terms_set(row, select(-exponential(sinks_get(row % args.heads) - given) * mean, 0.0, is_masked(given)));
    }
}

// For two chunks of streamed queries in turn: all their lse, and then their means.
var<workgroup> chunk_normalisers: array<vec4f, CHUNK>;

// The four of them that this thread brings. Those past the end repeat the last.
fn fetch_normalisers(chunk: Chunk) -> vec4f {
    if BY_KEYS == 0u || thread >= CHUNK / 2u || chunk.first >= job.end { return vec4f(); }
    let places = min(chunk.first + 4u * thread % CHUNK + vec4u(0u, 1u, 2u, 3u), vec4u(job.end - 1u));
    let at = 2u * ((job.streamed.start + places) * args.heads + chunk.head) + 4u * thread / CHUNK;
    return vec4f(normalisers_get(at.x), normalisers_get(at.y), normalisers_get(at.z), normalisers_get(at.w));
}

fn quad_normalisers(turn: u32, quad: u32, part: u32) -> vec4f {
    return chunk_normalisers[((2u * turn + part) * CHUNK + quad_start(quad)) / 4u];
}

// The keys' pass may leave ds in `stored`, for `stored_queries`. That takes register tiles with four rows to a thread,
// whose keys are then kept side by side: as [query head, keys / 4, queries, 4], in whole chunks of both.
fn stored_at(slot: u32, key_quad: u32, query: u32) -> u32 {
    return 4u * ((slot * args.stored_key_quads + key_quad) * args.stored_queries + query);
}

fn store_dscores(dscores: Scores, chunk: Chunk) {
    let slot = job.slot * args.members + chunk.head % args.members;
    for q in 0..QUADS {
        var by_keys: mat4x4f;
        for r in 0..OWN { by_keys[r] = dscores[r][q]; }
        let by_queries = transpose(by_keys);
        for pair in 0..2 {
            let at = stored_at(slot, job.top / 4u + own_row(0u), chunk.first + quad_start(q) + 2u * pair);
            stored_set8(at, 8u, mat2x4f(by_queries[2u * pair], by_queries[2u * pair + 1u]));
        }
    }
}

// Past the last chunk, the last comes again.
fn fetch_dscores(chunk: Chunk) -> array<array<vec4u, QUADS>, OWN> {
    let first = min(chunk.first, 4u * args.stored_key_quads - CHUNK);
    var bits: array<array<vec4u, QUADS>, OWN>;
    for r in 0..OWN {
        for q in 0..QUADS {
            bits[r][q] = stored_fetch(stored_at(job.slot, (first + quad_start(q)) / 4u, job.top + own_row(r)), 1u, 4u);
        }
    }
    return bits;
}

// Sets y0 to dq. What no query sees may not have been stored.
fn stored_queries(group: u32) {
    if !find_job(group) { return; }
    begin_job(group);
    var chunk = first_chunk();
    var bits = fetch_dscores(chunk);
    for (var index = args.first_chunk; index < end_chunk(); index++) {
        let next = chunk_after_this(chunk);
        stage(next);
        var dscores: Scores;
        for r in 0..OWN {
            for q in 0..QUADS {
                let places = chunk.first + quad_start(q) / 4u + vec4u(0u, 1u, 2u, 3u) * (CHUNK / 4u);
                let is_seen = (places >= vec4u(sights[r].begin)) & (places < vec4u(sights[r].end));
                dscores[r][q] = select(vec4f(), stored_quad(bits[r][q], 4u * own_row(r)), is_seen);
            }
        }
        bits = fetch_dscores(next);
        accumulate(dscores, 0u, chunk);
        chunk = next;
    }
    if suspends(group) { return; }
    store_accumulator(0u, y_starts(args.y0), vec4f(args.scale), vec4<bool>());
}

// It makes whichever of y0 and y1 are given.
fn backward(group: u32) {
    if !find_job(group) { return; }
    begin_job(group);
    var own_normalisers: array<vec2f, OWN>;
    if BY_KEYS == 0u {
        for r in 0..OWN { own_normalisers[r] = normalisers_get2(2u * (row_token(r) * args.heads + job.head), 2u); }
    }
    var chunk = first_chunk();
    var brought = fetch_normalisers(chunk);
    for (var index = args.first_chunk; index < end_chunk(); index++) {
        let next = chunk_after_this(chunk);
        if BY_KEYS != 0u && thread < CHUNK / 2u { chunk_normalisers[index % 2u * CHUNK / 2u + thread] = brought; }
        brought = fetch_normalisers(next);
        stage(next);
        var weights = products(0u, chunk);
        var dscores: Scores;
        if y0_given { dscores = products(1u, chunk); }
        for r in 0..OWN {
            var lse: array<vec4f, QUADS>;
            var factors: array<vec4f, QUADS>;
            for q in 0..QUADS {
                var mean = vec4f(own_normalisers[r].y);
                lse[q] = vec4f(own_normalisers[r].x);
                if BY_KEYS != 0u {
                    lse[q] = quad_normalisers(index % 2u, q, 0u);
                    mean = quad_normalisers(index % 2u, q, 1u);
                }
                factors[q] = weight_factors(chunk, r, q);
                dscores[r][q] = dscores[r][q] * factors[q] - mean;
            }
            if is_plain(chunk, r) {
                for q in 0..QUADS {
                    weights[r][q] = weights_of(weights[r][q] * args.scale - lse[q]);
                    dscores[r][q] *= weights[r][q];
                }
            } else {
                for q in 0..QUADS {
                    let capped_dots = capped(weights[r][q] * args.scale);
                    let scores = masked_scores(capped_dots, chunk, r, q, slopes_get(chunk.head));
                    let is_hidden = bitcast<vec4u>(scores) == vec4u(0xff800000u);
                    if args.softcap != 0.0 { dscores[r][q] *= 1.0 - capped_dots * capped_dots; }
                    weights[r][q] = select(weights_of(scores - lse[q]), vec4f(), is_hidden);
                    dscores[r][q] = select(dscores[r][q] * weights[r][q], vec4f(), is_hidden);
                }
            }
            for q in 0..QUADS { weights[r][q] *= factors[q]; }
        }
        if stored_given { store_dscores(dscores, chunk); }
        if y0_given { accumulate(dscores, 0u, chunk); }
        if y1_given { accumulate(weights, 1u, chunk); }
        chunk = next;
    }
    if suspends(group) { return; }
    // A padded key has shared a tile with others, and has spoilt only its own sums.
    var is_padding: vec4<bool>;
    for r in 0..OWN {
        let place = job.top + own_row(r);
        is_padding[r] = ranges_given && BY_KEYS != 0u && (place < unpadded.x || place >= unpadded.y);
    }
    store_accumulator(0u, y_starts(args.y0), vec4f(args.scale), is_padding);
    store_accumulator(1u, y_starts(args.y1), vec4f(1.0), is_padding);
}

// lse' = ln(exp(lse) + exp(part_lse)), and y' is the mean of y and part_y under those weights. It replaces both.
fn merge(group: u32) {
    let both = vec2f(lse_get(group), part_lse_get(group));
    let largest = larger(larger(-LARGEST, both.x), both.y);
    let weights = vec2f(exponential(both.x - largest), exponential(both.y - largest));
    let total = weights.x + weights.y;
    storageBarrier();
    if thread == 0u {
        lse_set(group, keeping_nan(total, select(largest + log(total), minus_infinity(), total == 0.0)));
    }
    for (var i = 2u * thread; i < args.width; i += 2u * THREADS) {
        let left = args.width - i;
        let parts = mat2x2f(y_get2(y_row(group) + i, left), part_y_get2(part_y_row(group) + i, left));
        y_set2(y_row(group) + i, left, parts * (weights * share_of(total)));
    }
}
