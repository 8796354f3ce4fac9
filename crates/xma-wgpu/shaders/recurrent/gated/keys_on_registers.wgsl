// Sets the gradients of the normalised queries and keys and of the decay, in f32 multiply-adds. Two scans on
// prelude/strips.wgsl go a token at a time over the transposed state, so that no chunk's state is stored:
//
//   forward                           reverse
//   state   = decay · state           written = dstate z
//   read    = state dy                dstate  = decay · (dstate + scale · q ⊗ dy − beta k ⊗ dw)
//   erased  = state dw
//   state  += beta k ⊗ z
//
// Then, with direct = z · dy:
//
//   dq    = scale · (read + direct · beta k)
//   dk    = beta · (written − erased + direct · scale · q)
//   dg[t] = dg[t + 1] + scale · q read − beta k (erased + written)
//
// Rounding would build up along that last sum, so at the end of each SPAN tokens it starts afresh from state · dstate.

// The vectors along the rows, which are the value's channels, and the slots along the columns.
const DY = 0u;
const Z = 1u;
const DW = 2u;
const DECAY = 0u;
const KEY = 1u;
const QUERY = 2u;

// Where the sequence starts in dy and z, and in q, k and the two kinds of decay.
var<private> row_starts: vec2u;
var<private> column_starts: vec4u;

// A token's head among those of the contiguous tensors.
fn entry_of(step: u32) -> u32 { return (strip.s.start + step) * args.heads + strip.head; }

fn fetch_rows(vector: u32, step: u32, row: u32) -> vec4u {
    let at = row_starts + step * vec2u(args.dy.middle_stride, args.z.middle_stride) + row;
    if vector == DY { return dy_fetch(at.x, 1u, args.value - row); }
    if vector == Z { return z_fetch(at.y, 1u, args.value - row); }
    return dw_fetch(entry_of(step) * args.value + row, 1u, args.value - row);
}

fn rows_from(vector: u32, bits: vec4u, row: u32) -> vec4f {
    return select(select(dw_quad(bits, row), z_quad(bits, row), vector == Z), dy_quad(bits, row), vector == DY);
}

fn fetch_factors(step: u32) -> vec4u {
    return records_fetch(factors_start(chunk_entry(step, CHUNK), step % CHUNK), 1u, 4u);
}

// The bits of this thread's step.
struct Columns { q: vec4u, k: vec4u, channel_decay: vec4u, factors: vec4u, decay: u32, decay_at: u32 }

fn fetch_columns(first: u32) -> Columns {
    let step = nearest_step(first + own_step());
    let column = nearest_quad(strip_column(), args.key);
    let left = args.key - column;
    let of_keys = vec2u(args.q.middle_stride, args.k.middle_stride);
    let at = column_starts + step * vec4u(of_keys, args.channel_decay.middle_stride, args.log_decay.middle_stride);
    return Columns(
        q_fetch(at.x + column, 1u, left),
        k_fetch(at.y + column, 1u, left),
        channel_decay_fetch(at.z + column, 1u, left),
        fetch_factors(step),
        log_decay_word(at.w),
        at.w,
    );
}

// Padding neither decays nor writes.
fn stage_all_columns(first: u32, bits: Columns) {
    let exists = first + own_step() < strip.s.length;
    let factors = factors_of(bits.factors);
    var decays = vec4f(decay_of(log_decay_value_in(bits.decay, bits.decay_at)));
    if channel_decay_given { decays = decays_of(channel_decay_quad(bits.channel_decay, strip_column())); }
    stage_columns(DECAY, select(vec4f(1.0), decays, exists));
    stage_columns(KEY, select(0.0, factors.beta * factors.key, exists) * k_quad(bits.k, strip_column()));
    if IS_REVERSE != 0u {
        stage_columns(QUERY, select(0.0, args.scale * factors.query, exists) * q_quad(bits.q, strip_column()));
    }
}

fn begin_scan(group: u32) -> bool {
    if !find_strip(group, 4u * STRIP_QUADS) { return false; }
    let first = strip.s.start;
    let head = strip.head;
    let of_decays = vec2u(channel_decay_token(first, head), log_decay_token(first, head));
    row_starts = vec2u(dy_token(first, head), z_token(first, head));
    column_starts = vec4u(q_token(first, head), k_token(first, head), of_decays);
    load_state_blocks();
    return true;
}

// Each STEPS steps of the segment, once they are staged.
generator staged_steps() {
    fetch_steps(first_step_at(args.first_step, STEPS));
    var next_columns = fetch_columns(fetched_step);
    for (var turn = args.first_step; turn < segment_end(strip.s); turn += STEPS) {
        let first = fetched_step;
        workgroupBarrier();
        stage_steps();
        stage_all_columns(first, next_columns);
        if turn + STEPS < segment_end(strip.s) {
            fetch_steps(first_step_at(turn + STEPS, STEPS));
            next_columns = fetch_columns(fetched_step);
        }
        workgroupBarrier();
        yield first;
    }
    store_state_blocks();
}

fn decay_columns(step: u32) {
    let decays = columns_at(DECAY, step);
    for b in 0..HELD {
        for i in 0..4 { state_blocks[b][i] *= decays; }
    }
}

// Where this thread's results go, and how many there are.
fn result_place(first: u32) -> vec2u {
    let place = own_place() + vec2u(first, 0u);
    let left = select(0u, columns_left(place.y, args.key), place.x < strip.s.length);
    return vec2u(entry_of(place.x) * args.key + place.y, left);
}

fn ends_span(first: u32) -> bool {
    return checkpoints_given && ((first + STEPS) % SPAN == 0u || first + STEPS >= strip.s.length);
}

// Where four columns of a row of the state are kept at the end of a span.
fn checkpoint_at(first: u32, row: u32, column: u32) -> u32 {
    return (chunk_entry(first, SPAN) * args.value + row) * args.key + column;
}

fn store_checkpoint(first: u32) {
    let left = columns_left(strip_column(), args.key);
    for b in 0..HELD {
        for i in 0..4 {
            let at = checkpoint_at(first, held_row(b) + i, strip_column());
            if held_row(b) + i < args.value && left > 0u { checkpoints_set_quad(at, left, state_blocks[b][i]); }
        }
    }
}

fn forward(group: u32) {
    if !begin_scan(group) { return; }
    for first in staged_steps() {
        var terms = array<StepTerms, 2>();
        for step in 0..STEPS {
            decay_columns(step);
            terms[0][step] = read_blocks(DY, step);
            if IS_DELTA != 0u { terms[1][step] = read_blocks(DW, step); }
            write_blocks(Z, step, columns_at(KEY, step));
        }
        let read = scatter_sums(terms[0], false);
        var erased = vec4f();
        if IS_DELTA != 0u { erased = scatter_sums(terms[1], false); }
        let place = result_place(first);
        if place.y > 0u {
            read_set_quad(place.x, place.y, read);
            erased_set_quad(place.x, place.y, erased);
        }
        if ends_span(first) { store_checkpoint(first); }
    }
}

// Sets `overlaps` to state · dstate. Rows past the end, whose dstate is 0, repeat the last, since a branch would keep
// the loads from being in flight together.
fn store_overlap(first: u32) {
    let column = nearest_quad(strip_column(), args.key);
    var terms = vec4f();
    for b in 0..HELD {
        for i in 0..4 {
            let at = checkpoint_at(first, min(held_row(b) + i, args.value - 1u), column);
            terms += state_blocks[b][i] * bitcast<vec4f>(checkpoints_fetch(at, 1u, args.key - column));
        }
    }
    let sums = sum_slices(terms);
    if own_slice() == 0u && strip_column() < args.key {
        overlaps_set_quad(chunk_entry(first, SPAN) * args.key + column, args.key - column, sums);
    }
}

fn reverse(group: u32) {
    if !begin_scan(group) { return; }
    for first in staged_steps() {
        if ends_span(first) { store_overlap(first); }
        var terms: StepTerms;
        for back in 0..STEPS {
            const step = STEPS - 1u - back;
            terms[step] = read_blocks(Z, step);
            write_blocks(DY, step, columns_at(QUERY, step));
            if IS_DELTA != 0u { write_blocks(DW, step, -columns_at(KEY, step)); }
            decay_columns(step);
        }
        let written = scatter_sums(terms, false);
        let place = result_place(first);
        if place.y > 0u { written_set_quad(place.x, place.y, written); }
    }
}

// Sets dq and dk, and the terms of dg: `channel_terms`, or else `terms` for each of args.parts runs of 32 channels.
// A thread takes four channels of one token and key head. Those that have none keep up with the sums.
fn combine(group: u32) {
    let item = min(item_of(group), args.items - 1u);
    let row = item / (8u * args.parts);
    let token = row / args.key_heads;
    let own_channel = item % (8u * args.parts) * 4u;
    let channel = nearest_quad(own_channel, args.key);
    let left = args.key - channel;
    strip.s = owner_of(token);
    let has_token = item_of(group) < args.items && token - strip.s.start < strip.s.length;
    let exists = has_token && own_channel < args.key;
    let members = args.heads / args.key_heads;
    let first_head = row % args.key_heads * members;
    let q = q_quad(q_fetch(q_token(token, first_head) + channel, 1u, left), channel);
    let k = k_quad(k_fetch(k_token(token, first_head) + channel, 1u, left), channel);
    var dq = vec4f();
    var dk = vec4f();
    for (strip.head = first_head; strip.head < first_head + members; strip.head++) {
        let entry = token * args.heads + strip.head;
        let at = entry * args.key + channel;
        var terms = vec4f();
        if exists {
            let factors = factors_of(fetch_factors(token - strip.s.start));
            let query = args.scale * factors.query * q;
            let key = factors.beta * factors.key * k;
            let read = bitcast<vec4f>(read_fetch(at, 1u, left));
            let erased = bitcast<vec4f>(erased_fetch(at, 1u, left));
            let written = bitcast<vec4f>(written_fetch(at, 1u, left));
            dq += args.scale * (read + direct_get(entry) * key);
            dk += factors.beta * (written - erased + direct_get(entry) * query);
            terms = first_of(query * read - key * (erased + written), left);
            channel_terms_set_quad(at, left, terms);
        }
        if terms_given {
            let sum = sum_across(vec4f(dot(terms, vec4f(1.0))), 8u, 1u).x;
            if has_token && thread % 8u == 0u { terms_set(entry * args.parts + channel / 32u, sum); }
        }
    }
    if exists {
        dq_set_quad(row * args.key + channel, left, dq);
        dk_set_quad(row * args.key + channel, left, dk);
    }
}

// Sets dg, which may be `terms` itself. A thread takes one of a head's args.width decays, back through a span.
fn sum_decay_terms(group: u32) {
    let item = item_of(group);
    if item >= args.items { return; }
    let first = find_chunk(item / args.width / args.heads, SPAN);
    if first >= strip.s.length { return; }
    strip.head = item / args.width % args.heads;
    let channels = args.key / args.width;
    var sum = 0.0;
    for (var i = 0u; i < channels; i += 4u) {
        sum += dot(overlaps_get4(item * channels + i, channels - i), vec4f(1.0));
    }
    for (var end = min(first + SPAN, strip.s.length); end > first; end--) {
        let at = entry_of(end - 1u) * args.width + item % args.width;
        for (var i = 0u; i < args.parts; i += 4u) {
            sum += dot(terms_get4(at * args.parts + i, args.parts - i), vec4f(1.0));
        }
        dg_set(at, select(sum, 0.0, end == 1u && args.has_state == 0u));
    }
}
