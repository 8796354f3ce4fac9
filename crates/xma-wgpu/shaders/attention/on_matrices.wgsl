// The products of prelude/flash.wgsl on cooperative matrices. A subgroup has MATRIX rows, which stay in its registers,
// and a few lanes share each. The next chunk is on its way to the threads' registers while this one is used.

// In units of 16 bytes. An odd pitch keeps neighbouring rows in different banks.
const PITCHES = vec2u(KEY_STEPS, VALUE_STEPS) * (MATRIX / 8u) | vec2u(1u);
var<workgroup> chunk_rows: array<vec4f, CHUNK * (PITCHES.x + PITCHES.y)>;

var<private> resident: array<FragmentA, KEY_STEPS + VALUE_STEPS>;
var<private> accumulator: array<Accumulator, PARTS * BLOCKS>;
var<private> fetched: array<vec4u, KEY_LOADS + VALUE_LOADS>;

fn own_row(own: u32) -> u32 { return subgroup.x * MATRIX + lane_row(); }
fn place_in_row() -> u32 { return lane() / MATRIX; }
fn quad_start(quad: u32) -> u32 { return lane_column(quad); }
fn part_column(part: u32) -> u32 { return part * CHUNK + quad_start(0u); }

fn across_rows(values: vec4f, is_sum: bool) -> vec4f {
    var whole = values.x;
    for (var distance = MATRIX; distance < SUBGROUP; distance *= 2u) {
        let other = subgroupShuffleXor(whole, distance);
        whole = select(max(whole, other), whole + other, is_sum);
    }
    return vec4f(whole);
}

// Rescaling takes the sums through memory, so it waits until a weight would pass 2⁸. Dropout needs that room itself.
fn must_rescale(growth: vec4f) -> bool { return subgroupAny(growth.x > select(5.5, 0.0, HAS_DROPOUT != 0u)); }

fn read_part(part: u32) -> Sums {
    var sums: array<Accumulator, BLOCKS>;
    for b in 0..BLOCKS { sums[b] = accumulator[part * BLOCKS + b]; }
    return Sums(to_lanes(sums));
}

fn write_part(part: u32, sums: Sums) {
    let matrices = from_lanes(sums[0]);
    for b in 0..BLOCKS { accumulator[part * BLOCKS + b] = matrices[b]; }
}

// The row and the unit of one of this thread's loads. The row may be past the chunk.
fn unit_place(tensor: u32, load: u32) -> vec2u {
    let units = select(KEY_STEPS, VALUE_STEPS, tensor == 1u) * MATRIX / 8u;
    return vec2u((load * THREADS + thread) / units, (load * THREADS + thread) % units);
}

fn fetch_unit(tensor: u32, load: u32, chunk: Chunk) {
    let place = unit_place(tensor, load);
    if place.x >= CHUNK { return; }
    fetched[tensor * KEY_LOADS + load] = streamed_fetch(tensor, chunk, place.x, 8u * place.y).low;
}

fn chunk_index(tensor: u32, row: u32, unit: u32) -> u32 {
    return tensor * CHUNK * PITCHES.x + row * PITCHES[tensor] + unit;
}

fn store_unit(tensor: u32, load: u32) {
    let place = unit_place(tensor, load);
    if place.x < CHUNK {
        chunk_rows[chunk_index(tensor, place.x, place.y)] = bitcast<vec4f>(fetched[tensor * KEY_LOADS + load]);
    }
}

fn fetch(chunk: Chunk) {
    for i in 0..KEY_LOADS { fetch_unit(0u, i, chunk); }
    for i in 0..VALUE_LOADS { fetch_unit(1u, i, chunk); }
}

fn begin_chunks(first: Chunk) {
    fetch(first);
    var units: array<vec4u, RESIDENT_STEPS>;
    let unit = place_in_row() % (MATRIX / 8u);
    for i in 0..RESIDENT_STEPS {
        const tensor = u32(i >= KEY_STEPS);
        units[i] = resident_fetch(tensor, own_row(0u), (i - tensor * KEY_STEPS) * MATRIX + 8u * unit).low;
    }
    // A round takes as many fragments as a row of `exchange` has room for.
    for round in 0..ROUNDS {
        subgroupBarrier();
        for i in 0..RESIDENT_STEPS {
            if i / (2u * BLOCKS) == round && place_in_row() == unit {
                exchange[row_exchange() + i % (2u * BLOCKS) * MATRIX / 8u + unit] = bitcast<vec4f>(units[i]);
            }
        }
        subgroupBarrier();
        for i in 0..RESIDENT_STEPS {
            let at = own_exchange() + i % (2u * BLOCKS) * MATRIX / 8u;
            if i / (2u * BLOCKS) == round { resident[i] = coopLoadT<FragmentA>(&exchange[at], OWN_PITCH); }
        }
    }
}

// Makes the chunk that was fetched the one in use, and fetches the next.
fn stage(next: Chunk) {
    workgroupBarrier();
    for i in 0..KEY_LOADS { store_unit(0u, i); }
    for i in 0..VALUE_LOADS { store_unit(1u, i); }
    fetch(next);
    workgroupBarrier();
}

fn plus_step(sums: Accumulator, tensor: u32, step: u32, block: u32) -> Accumulator {
    let at = chunk_index(tensor, block * MATRIX, step * MATRIX / 8u);
    let streamed = coopLoad<FragmentB>(&chunk_rows[at], PITCHES[tensor]);
    return coopMultiplyAdd(resident[tensor * KEY_STEPS + step], streamed, sums);
}

// Of a tensor's resident rows with its chunk.
fn products(tensor: u32, chunk: Chunk) -> Scores {
    var sums: array<Accumulator, BLOCKS> = array<Accumulator, BLOCKS>();
    if tensor == 0u {
        for step in 0..KEY_STEPS {
            for b in 0..BLOCKS { sums[b] = plus_step(sums[b], 0u, step, b); }
        }
    } else {
        for step in 0..VALUE_STEPS {
            for b in 0..BLOCKS { sums[b] = plus_step(sums[b], 1u, step, b); }
        }
    }
    return Scores(to_lanes(sums));
}

fn accumulate_step(weights: FragmentA, tensor: u32, block: u32, step: u32) {
    let start = chunk_index(tensor, block * MATRIX, step * MATRIX / 8u);
    let streamed = coopLoadT<FragmentB>(&chunk_rows[start], PITCHES[tensor]);
    let at = tensor * FIRST_PARTS * BLOCKS + step;
    accumulator[at] = coopMultiplyAdd(weights, streamed, accumulator[at]);
}

// accumulator += weights · the chunk of a tensor.
fn accumulate(weights: Scores, tensor: u32, chunk: Chunk) {
    share_operands(weights[0]);
    for b in 0..BLOCKS {
        let own = coopLoadT<FragmentA>(&exchange[operands_at(b)], OWN_PITCH);
        if tensor == 0u {
            for step in 0..KEY_STEPS { accumulate_step(own, 0u, b, step); }
        } else {
            for step in 0..VALUE_STEPS { accumulate_step(own, 1u, b, step); }
        }
    }
}
