// The products of prelude/flash.wgsl in f32 multiply-adds, for any dtype. Eight threads share each OWN rows. Both sides
// pass through workgroup memory in slices, so that any head fits. While one is used, the next is on its way to the
// threads' registers. So a chunk's products come first, in order, and then its sums.

// The columns of a slice, in fours. One more keeps neighbouring rows in different banks.
const PITCH = 9u;
const WEIGHT_PITCH = CHUNK / 4u + 1u;
// The resident rows' slice, and then their weights.
var<workgroup> by_rows: array<vec4f, ROWS * WEIGHT_PITCH>;
var<workgroup> by_chunk: array<vec4f, CHUNK * PITCH>;

var<private> accumulator: array<Sums, PARTS>;

// Each four threads are a square. Their reads then come in equal pairs, which a GPU serves as one.
fn own_row(own: u32) -> u32 { return own * (THREADS / 8u) + thread / 16u * 2u + thread % 2u; }
fn place_in_row() -> u32 { return thread / 2u % 8u; }
fn quad_start(quad: u32) -> u32 { return 32u * quad + 4u * place_in_row(); }
fn part_column(part: u32) -> u32 { return 32u * part + 4u * place_in_row(); }

fn across_rows(values: vec4f, is_sum: bool) -> vec4f { return reduce_across(values, 16u, 2u, is_sum); }
fn must_rescale(growth: vec4f) -> bool { return true; }
fn read_part(part: u32) -> Sums { return accumulator[part]; }
fn write_part(part: u32, sums: Sums) { accumulator[part] = sums; }

var<private> fetched_resident: array<Fetched, ROW_LOADS>;
var<private> fetched_streamed: array<Fetched, QUADS>;
var<private> next_chunk: Chunk;

// 32 columns of both sides, for `products`.
fn fetch_columns(tensor: u32, chunk: Chunk, start: u32) {
    let column = start + thread % 4u * 8u;
    for i in 0..ROW_LOADS { fetched_resident[i] = resident_fetch(tensor, (i * THREADS + thread) / 4u, column); }
    for i in 0..QUADS { fetched_streamed[i] = streamed_fetch(tensor, chunk, (i * THREADS + thread) / 4u, column); }
}

// Every column of DEPTH streamed rows, for `accumulate`. Stored weights have the order of another pass's threads.
const DEPTH = CHUNK / SLICES;
const UNITS = 4u * SLICES;

fn fetch_rows(tensor: u32, chunk: Chunk, first: u32) {
    for i in 0..QUADS {
        let row = first + (i * THREADS + thread) / UNITS;
        let place = select(row, row % 4u * (CHUNK / 4u) + row / 4u, HAS_STORED_WEIGHTS != 0u);
        fetched_streamed[i] = streamed_fetch(tensor, chunk, place, thread % UNITS * 8u);
    }
}

// With HAS_STORED_WEIGHTS, a chunk has no products.
fn fetch_start_of(chunk: Chunk) {
    if HAS_STORED_WEIGHTS != 0u {
        fetch_rows(0u, chunk, 0u);
    } else {
        fetch_columns(0u, chunk, 0u);
    }
}

fn begin_chunks(first: Chunk) {
    next_chunk = first;
    fetch_start_of(first);
}

fn stage(next: Chunk) {
    // The chunk before may have been passed over.
    if IS_IN_PIECES != 0u { fetch_columns(0u, next_chunk, 0u); }
    next_chunk = next;
}

// The fours of columns, two at a time so that one's reads overlap the other's sums.
generator column_steps(COLUMNS) {
    for (var pair = 0u; 8u * pair < COLUMNS; pair++) {
        for second in 0..2 {
            let step = 2u * pair + second;
            yield step;
        }
    }
}

// Of a tensor's resident rows with its chunk.
fn products(tensor: u32, chunk: Chunk) -> Scores {
    var sums: Scores;
    for (var start = 0u; start < width_of(tensor); start += 32u) {
        workgroupBarrier();
        for i in 0..ROW_LOADS {
            let both = resident_quads(tensor, fetched_resident[i]);
            for q in 0..2 { by_rows[(i * THREADS + thread) / 4u * PITCH + thread % 4u * 2u + q] = both[q]; }
        }
        for i in 0..QUADS {
            // The rows that the eight threads read together become neighbours.
            let place = 32u * i + thread / 4u % 4u * 8u + thread / 16u;
            let both = streamed_quads(tensor, fetched_streamed[i]);
            for q in 0..2 { by_chunk[place * PITCH + thread % 4u * 2u + q] = both[q]; }
        }
        if start + 32u < width_of(tensor) {
            fetch_columns(tensor, chunk, start + 32u);
        } else if tensor == 0u && FIRST_PARTS > 0u {
            fetch_columns(1u, chunk, 0u);
        } else {
            fetch_rows(tensor_of(0u), chunk, 0u);
        }
        workgroupBarrier();
        for step in column_steps(min(width_of(tensor) - start, 32u)) {
            var own: array<vec4f, OWN>;
            for r in 0..OWN { own[r] = by_rows[own_row(r) * PITCH + step]; }
            for q in 0..QUADS {
                var other: mat4x4f;
                for i in 0..4 { other[i] = by_chunk[(32u * q + 8u * i + place_in_row()) * PITCH + step]; }
                other = transpose(other);
                for r in 0..OWN { sums[r][q] = plus_product(sums[r][q], other, own[r]); }
            }
        }
    }
    return sums;
}

// accumulator += weights · the chunk of a tensor.
fn accumulate(weights: Scores, tensor: u32, chunk: Chunk) {
    workgroupBarrier();
    for r in 0..OWN {
        for q in 0..QUADS { by_rows[own_row(r) * WEIGHT_PITCH + quad_start(q) / 4u] = weights[r][q]; }
    }
    for (var first = 0u; first < CHUNK; first += DEPTH) {
        workgroupBarrier();
        for i in 0..QUADS {
            let both = streamed_quads(tensor, fetched_streamed[i]);
            for q in 0..2 { by_chunk[2u * (i * THREADS + thread) + q] = both[q]; }
        }
        if first + DEPTH < CHUNK {
            fetch_rows(tensor, chunk, first + DEPTH);
        } else if tensor != tensor_of(PARTS - 1u) {
            fetch_rows(1u, chunk, 0u);
        } else {
            fetch_start_of(next_chunk);
        }
        workgroupBarrier();
        for (var row = 0u; row < DEPTH; row += 4u) {
            var own: array<vec4f, OWN>;
            for r in 0..OWN { own[r] = by_rows[own_row(r) * WEIGHT_PITCH + (first + row) / 4u]; }
            for p in 0..PARTS {
                if tensor_of(p) == tensor {
                    var other: mat4x4f;
                    for i in 0..4 { other[i] = by_chunk[(row + i) * 2u * UNITS + part_column(part_within(p)) / 4u]; }
                    for r in 0..OWN { accumulator[p][r][0] = plus_product(accumulator[p][r][0], other, own[r]); }
                }
            }
        }
    }
}
