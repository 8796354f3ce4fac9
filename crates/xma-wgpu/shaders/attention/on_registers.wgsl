// The products of prelude/flash.wgsl in f32 multiply-adds, for any dtype. Eight threads share each OWN rows. Both sides
// pass through workgroup memory in slices, so that any head fits.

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
fn weights_of(x: vec4f) -> vec4f { return exponentials(x); }
fn read_part(part: u32) -> Sums { return accumulator[part]; }
fn write_part(part: u32, sums: Sums) { accumulator[part] = sums; }

fn begin_chunks(first: Chunk) {}
fn stage(next: Chunk) {}

// Of a tensor's resident rows with its chunk.
fn products(tensor: u32, chunk: Chunk) -> Scores {
    var sums: Scores;
    for (var start = 0u; start < width_of(tensor); start += 32u) {
        let column = start + thread % 4u * 8u;
        var resident: array<Fetched, ROWS * 4u / THREADS>;
        var streamed: array<Fetched, QUADS>;
        for i in 0..ROW_LOADS { resident[i] = resident_fetch(tensor, (i * THREADS + thread) / 4u, column); }
        for i in 0..QUADS { streamed[i] = streamed_fetch(tensor, chunk, (i * THREADS + thread) / 4u, column); }
        workgroupBarrier();
        for i in 0..ROW_LOADS {
            let both = resident_quads(tensor, resident[i]);
            for q in 0..2 { by_rows[(i * THREADS + thread) / 4u * PITCH + thread % 4u * 2u + q] = both[q]; }
        }
        for i in 0..QUADS {
            // The rows that the eight threads read together become neighbours.
            let place = 32u * i + thread / 4u % 4u * 8u + thread / 16u;
            let both = streamed_quads(tensor, streamed[i]);
            for q in 0..2 { by_chunk[place * PITCH + thread % 4u * 2u + q] = both[q]; }
        }
        workgroupBarrier();
        let steps = (min(width_of(tensor) - start, 32u) + 3u) / 4u;
        for (var step = 0u; step < steps; step++) {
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

// accumulator += weights · the chunk of a tensor. A slice has every column of DEPTH rows.
fn accumulate(weights: Scores, tensor: u32, chunk: Chunk) {
    const DEPTH = CHUNK / SLICES;
    const UNITS = 4u * SLICES;
    workgroupBarrier();
    for r in 0..OWN {
        for q in 0..QUADS { by_rows[own_row(r) * WEIGHT_PITCH + quad_start(q) / 4u] = weights[r][q]; }
    }
    for (var first = 0u; first < CHUNK; first += DEPTH) {
        var streamed: array<Fetched, QUADS>;
        for i in 0..QUADS {
            streamed[i] = streamed_fetch(tensor, chunk, first + (i * THREADS + thread) / UNITS, thread % UNITS * 8u);
        }
        workgroupBarrier();
        for i in 0..QUADS {
            let both = streamed_quads(tensor, streamed[i]);
            for q in 0..2 { by_chunk[2u * (i * THREADS + thread) + q] = both[q]; }
        }
        workgroupBarrier();
        for (var row = 0u; row < DEPTH; row += 4u) {
            var own: array<vec4f, OWN>;
            for r in 0..OWN { own[r] = by_rows[own_row(r) * WEIGHT_PITCH + (first + row) / 4u]; }
            for p in 0..PARTS {
                var other: mat4x4f;
                for i in 0..4 { other[i] = by_chunk[(row + i) * 2u * UNITS + part_column(p) / 4u]; }
                for r in 0..OWN { accumulator[p][r][0] = plus_product(accumulator[p][r][0], other, own[r]); }
            }
        }
    }
}
