// Sets the records of prelude/gated.wgsl in f32 multiply-adds. CHUNK threads take one chunk of one key head. They share
// out its channels as the slices of prelude/strips.wgsl do, and then solve.wgsl takes each head that has those keys.
//
// With a decay for each channel, they take one head, and also set its queries and keys times their decays:
// `entered_q`, `entered_k` and `remaining_k`. Decays are multiplied up, so none can overflow.

// Each step's row of one square, which has q kᵀ up to the diagonal and k kᵀ past it. Then its q · q and k · k.
const SQUARES = CHUNK_QUADS;
var<private> product_terms: array<StepTerms, CHUNK_QUADS + 1u>;
var<workgroup> chunk_products: array<vec4f, THREADS * (CHUNK_QUADS + 1u)>;

fn first_row() -> u32 { return own_quad() * CHUNK; }
fn product_place(row: u32, quad: u32) -> u32 { return (first_row() + row) * (CHUNK_QUADS + 1u) + quad; }
fn products_at(of_keys: bool, row: u32, quad: u32) -> vec4f { return chunk_products[product_place(row, quad)]; }
fn norm_at(is_key: bool, row: u32) -> f32 { return chunk_products[product_place(row, SQUARES)][u32(is_key)]; }

fn store_entries(start: u32, row: u32, quad: u32, entries: mat2x4f) {
    records_set_quad(start + 4u * (quad * CHUNK + row), 4u, select(entries[0], entries[1], quad % 2u == 1u));
}

fn plus_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// Takes in four channels. `starts` are the sequence's, in q, k and channel_decay.
fn add_products(starts: vec3u, first: u32, channel: u32) {
    let left = args.key - channel;
    let strides = vec3u(args.q.middle_stride, args.k.middle_stride, args.channel_decay.middle_stride);
    var bits: array<array<vec4u, 3>, CHUNK>;
    for i in 0..CHUNK {
        let at = starts + nearest_step(first + i) * strides + channel;
        bits[i] = array(q_fetch(at.x, 1u, left), k_fetch(at.y, 1u, left), channel_decay_fetch(at.z, 1u, left));
    }
    let first_result = ((strip.s.start + first) * args.heads + strip.head) * args.key + channel;
    // Each is decayed up to the step in hand.
    var keys: StepTerms;
    var entered = vec4f(1.0);
    for i in 0..CHUNK {
        let query = first_of(q_quad(bits[i][0], channel), left);
        keys[i] = first_of(k_quad(bits[i][1], channel), left);
        if channel_decay_given && first + i < strip.s.length {
            let decay = decays_of(channel_decay_quad(bits[i][2], channel));
            entered *= decay;
            for j in 0..CHUNK {
                if j < i { keys[j] *= decay; }
            }
            entered_q_set_quad(first_result + i * args.heads * args.key, left, entered * query);
            entered_k_set_quad(first_result + i * args.heads * args.key, left, entered * keys[i]);
        }
        for j in 0..CHUNK {
            if j <= i { product_terms[j / 4u][i][j % 4u] = plus_dot(product_terms[j / 4u][i][j % 4u], query, keys[j]); }
            if j < i && IS_DELTA != 0u {
                product_terms[i / 4u][j][i % 4u] = plus_dot(product_terms[i / 4u][j][i % 4u], keys[i], keys[j]);
            }
        }
        product_terms[SQUARES][i].x = plus_dot(product_terms[SQUARES][i].x, query, query);
        product_terms[SQUARES][i].y = plus_dot(product_terms[SQUARES][i].y, keys[i], keys[i]);
    }
    if !channel_decay_given { return; }
    for i in 0..CHUNK {
        if first + i < strip.s.length { remaining_k_set_quad(first_result + i * args.heads * args.key, left, keys[i]); }
    }
    records_set_quad(triangle_start(chunk_entry(first, CHUNK), TRIANGLES) + channel, 4u, entered);
}

fn share_products() {
    for q in 0..CHUNK_QUADS { chunk_products[product_place(own_step(), q)] = scatter_sums(product_terms[q], false); }
    let norms = 1.0 / sqrt(scatter_sums(product_terms[SQUARES], false) + args.eps);
    chunk_products[product_place(own_step(), SQUARES)] = select(vec4f(1.0), norms, args.normalize_qk != 0u);
}

// Threads past the last job, or in a gap, keep up with the barriers.
fn prepare(group: u32) {
    let job = group * STRIP_QUADS + own_quad();
    let first_record = min(job, args.jobs - 1u) * args.members;
    let first = find_chunk(first_record / args.heads, CHUNK);
    let exists = job < args.jobs && first < strip.s.length;
    strip.head = first_record % args.heads;
    let token = strip.s.start;
    let starts = vec3u(q_token(token, strip.head), k_token(token, strip.head), channel_decay_token(token, strip.head));
    var gate = gate_at(first + own_step(), strip.head);
    for (var channel = 4u * own_slice(); channel < select(0u, args.key, exists); channel += 4u * CHUNK) {
        add_products(starts, first, channel);
    }
    share_products();
    for (var member = 0u; member < args.members; member++) {
        workgroupBarrier();
        chunk_gates[first_row() + own_step()] = gate;
        if member + 1u < args.members { gate = gate_at(first + own_step(), strip.head + member + 1u); }
        workgroupBarrier();
        if exists { write_row(first_record + member, first_row(), own_step()); }
    }
}
