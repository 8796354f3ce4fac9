// The sweep under norms, softmax, losses and routers: read a row, reduce it, and write a row. Mirrors src/rows.rs.
//
// `row_threads` threads share a row, so a workgroup takes several short rows. Each thread holds HELD packs in
// registers, and those of all the row's threads are one chunk. A row has args.chunks chunks, and IS_LONG if that is
// more than one. Sweeps alternate in direction, so that each starts with the chunk that is still in registers, and goes
// on to those that are still cached:
//
//   for chunk in sweep(args.chunks, COLD, load(chunk)) {           chunks 0, 1, 2
//       for (slot, column) in packs(chunk) { total += ... }
//   }
//   total = reduce_sum(total);
//   for chunk in sweep_back(args.chunks, WARM, load(chunk)) {      chunk 2 as it is, then 1, 0
//       for (slot, column) in packs_within(row.width, chunk) { y_set_pack(...); }
//   }
//
// A kernel that prefetches has a `load` that takes the chunk fetched before, and then fetches the next.
// A kernel that holds nothing in registers has a workgroup for each row, and goes over it with `strided`.

// Threads past the last row keep up with the barriers: they have the last row, with no width.
struct Row { index: u32, width: u32 }

fn row_at(index: u32) -> Row { return Row(min(index, args.rows - 1u), select(0u, args.width, index < args.rows)); }

// Where a row has the whole workgroup, the compiler knows each column, and that every thread has the same row.
fn row_threads() -> u32 { return select(args.row_threads, THREADS, IS_ONE_ROW != 0u); }

// This thread's row, or its run of rows if it has several.
fn row_index(group: u32) -> u32 {
    return select(item_of(group) >> countTrailingZeros(args.row_threads), group, IS_ONE_ROW != 0u);
}

// This thread's place among those of its row, whose number is a power of two.
fn thread_in_row() -> u32 { return thread & (row_threads() - 1u); }
fn is_leader(row: Row) -> bool { return thread_in_row() == 0u && row.width > 0u; }

fn chunk_width() -> u32 { return HELD * PACK * row_threads(); }
fn column_at(chunk: u32, slot: u32) -> u32 {
    return ((chunk * HELD + slot) * row_threads() + thread_in_row()) * PACK;
}

// How a sweep starts: with nothing in registers, with its first chunk there, or with its second on the way too.
const COLD = 0u;
const WARM = 1u;
const PREFETCHED = 2u;

// Runs the statement LOAD for each chunk that is not in registers, and then the loop's body.
generator sweep(CHUNKS, START, LOAD) {
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        if START == COLD || chunk > 0u { LOAD; }
        yield chunk;
    }
}

generator sweep_back(CHUNKS, START, LOAD) {
    for (chunk, copy) in unrolled_sweep_back(1, CHUNKS, START, LOAD) {
        yield chunk;
    }
}

// CHUNKS is a multiple of COPIES. `copy` is a constant, so an array that it indexes stays in registers.
generator unrolled_sweep_back(COPIES, CHUNKS, START, LOAD) {
    for (var chunks_left = CHUNKS; chunks_left > 0u; chunks_left -= COPIES) {
        for copy in 0..COPIES {
            let chunk = chunks_left - copy - 1u;
            if START == COLD || ((START == WARM || IS_LONG != 0u) && chunks_left - copy < CHUNKS) { LOAD; }
            yield chunk, copy;
        }
    }
}

// What to prefetch in a sweep that `sweep_back` follows. It is past the end if the row has only one chunk.
fn chunk_after(chunk: u32) -> u32 { return select(chunk + 1u, chunk - 1u, chunk + 1u == args.chunks); }

// This thread's packs of a chunk, even those past the end of the row.
generator packs(CHUNK) {
    for slot in 0..HELD {
        let column = column_at(CHUNK, slot);
        yield slot, column;
    }
}

generator packs_within(WIDTH, CHUNK) {
    for (slot, column) in packs(CHUNK) {
        if column < WIDTH {
            yield slot, column;
        }
    }
}

// A pack past the end is read from the last, since a branch would keep a thread's loads from being in flight together.
fn readable(column: u32) -> u32 { return min(column, (args.width - 1u) / PACK * PACK); }

// Whether an element exists, of a pack that does.
fn is_within(column: u32, element: u32) -> bool { return IS_WIDE || column + element < args.width; }

// Adds the terms that lie in the row, of the pack at `column`.
fn plus_terms(total: f32, column: u32, terms: Pack) -> f32 {
    var part = 0.0;
    for e in 0..PACK { part += select(0.0, terms[e], is_within(column, e)); }
    return total + select(0.0, part, column < args.width);
}

// The workgroup's threads take the indices below END one each, over and over.
generator strided(END) {
    for (var index = thread; index < END; index += THREADS) {
        yield index;
    }
}

generator strided_from(FIRST, END) {
    for (var index = FIRST + thread; index < END; index += THREADS) {
        yield index;
    }
}

// Over the threads of a row, which are the whole workgroup unless the launch divides it. Every thread must call them.
fn reduce_sum(x: f32) -> f32 { return bitcast<f32>(reduce_bits(bitcast<u32>(x), true)); }
fn reduce_max_key(key: u32) -> u32 { return reduce_bits(key, false); }
fn reduce_max(x: f32) -> f32 { return float_of(reduce_max_key(key_of(x))); }

fn combined(a: u32, b: u32, is_sum: bool) -> u32 {
    return select(max(a, b), bitcast<u32>(bitcast<f32>(a) + bitcast<f32>(b)), is_sum);
}

fn combined4(a: vec4f, b: vec4f, is_sum: bool) -> vec4f { return select(max(a, b), a + b, is_sum); }
fn sum_across(values: vec4f, count: u32, stride: u32) -> vec4f { return reduce_across(values, count, stride, true); }
