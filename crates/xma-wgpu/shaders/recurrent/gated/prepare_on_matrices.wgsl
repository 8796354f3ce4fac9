// Sets the records of prelude/gated.wgsl on cooperative matrices. A workgroup takes one chunk of one key head: four
// subgroups make q kᵀ and k kᵀ, and then solve.wgsl takes each head that shares them.

// The queries' factors, and then the keys'.
var<workgroup> chunk_norms: array<f32, 2u * CHUNK>;

// Where the sequence starts in q and k.
var<private> starts: vec2u;

fn depth_units(step: u32, row: u32) -> array<vec4u, 2> {
    let at = starts + step * vec2u(args.q.middle_stride, args.k.middle_stride) + row;
    return array(q_unit(at.x), k_unit(at.y));
}

fn norm_factor(step: u32, is_key: bool) -> f32 {
    if args.normalize_qk == 0u { return 1.0; }
    var squares = vec4f();
    for (var at = step * DEPTH_PITCH; at < step * DEPTH_PITCH + DEPTH_UNITS; at++) {
        let both = q_quads(Fetched(bitcast<vec4u>(select(chunk_a[at], chunk_b[at], is_key)), vec4u()));
        squares += both[0] * both[0] + both[1] * both[1];
    }
    return 1.0 / sqrt(dot(squares, vec4f(1.0)) + args.eps);
}

fn products_at(of_keys: bool, row: u32, quad: u32) -> vec4f {
    return exchange[(u32(of_keys) * CHUNK + row) * OWN_PITCH + quad];
}

fn norm_at(is_key: bool, row: u32) -> f32 { return chunk_norms[u32(is_key) * CHUNK + row]; }

fn store_entries(start: u32, row: u32, quad: u32, entries: mat2x4f) {
    let at = start + 4u * (quad / 2u * CHUNK + row);
    if quad % 2u == 0u { records_set_unit(at, bitcast<vec4u>(to_operands(entries[0], entries[1]))); }
}

fn prepare(group: u32) {
    let chunk = group / args.key_heads;
    let first = find_chunk(chunk, CHUNK);
    if first >= strip.s.length { return; }
    let members = args.heads / args.key_heads;
    strip.head = group % args.key_heads * members;
    starts = vec2u(q_token(strip.s.start, strip.head), k_token(strip.s.start, strip.head));
    fetch_a_and_b(first, strip.s.length);
    var gate = gate_at(first + thread % CHUNK, strip.head + min(thread / CHUNK, members - 1u));
    stage_a_and_b();
    workgroupBarrier();
    // This leaves the rows of q kᵀ in `exchange`, and then those of k kᵀ.
    _ = to_lanes(products_with_b(subgroup.x >= 2u, subgroup.x % 2u));
    if thread < 2u * CHUNK { chunk_norms[thread] = norm_factor(thread % CHUNK, thread >= CHUNK); }
    for (var earlier = 0u; earlier < members; earlier += THREADS / CHUNK) {
        let member = earlier + thread / CHUNK;
        workgroupBarrier();
        chunk_gates[thread] = gate;
        if member + THREADS / CHUNK < members {
            gate = gate_at(first + thread % CHUNK, strip.head + member + THREADS / CHUNK);
        }
        workgroupBarrier();
        let record = chunk * args.heads + strip.head + member;
        if member < members { write_row(record, thread / CHUNK * CHUNK, thread % CHUNK); }
    }
}
