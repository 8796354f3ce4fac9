// The product of prelude/products.wgsl for aligned 16-bit operands, on cooperative matrices. Each subgroup sums
// DOWN · ACROSS of them. While it takes STAGE terms from one half of `staged`, the next are on their way to the other.

// An operand's slice keeps the order that it has in memory, in units of eight. One more in each run keeps runs in
// different banks. `along` is whether the runs are along the terms.
struct Slice { along: bool, lines: u32 }
const A_SLICE = Slice(A_ALONG != 0u, TILE_DOWN);
const B_SLICE = Slice(B_ALONG != 0u, TILE_ACROSS);

// The results pass through it too.
var<workgroup> staged: array<vec4f, UNITS>;

fn run_units(slice: Slice) -> u32 { return select(slice.lines, STAGE, slice.along) / 8u; }
fn pitch(slice: Slice) -> u32 { return run_units(slice) + 1u; }
fn slice_units(slice: Slice) -> u32 { return select(STAGE, slice.lines, slice.along) * pitch(slice); }

// `place` is a line and a term.
fn slice_index(slice: Slice, place: vec2u) -> u32 {
    return select(place.y, place.x, slice.along) * pitch(slice) + select(place.x, place.y, slice.along) / 8u;
}

// Of one of the units that this thread loads.
fn unit_place(slice: Slice, load: u32) -> vec2u {
    let run = load * (THREADS / run_units(slice)) + thread / run_units(slice);
    let place = vec2u(run, thread % run_units(slice) * 8u);
    return select(place.yx, place, slice.along);
}

// In the first stage. Lines past the end repeat the last, and make sums that are never stored.
fn unit_index(source: Source, slice: Slice, load: u32) -> u32 {
    let place = unit_place(slice, load);
    let line = min(source.first_line + place.x, source.ends.x - select(8u, 1u, slice.along));
    return load_index(source, vec2u(line, place.y));
}

fn load_a(start: u32, place: vec2u) -> FragmentA {
    if A_SLICE.along { return coopLoadT<FragmentA>(&staged[start + slice_index(A_SLICE, place)], pitch(A_SLICE)); }
    return coopLoad<FragmentA>(&staged[start + slice_index(A_SLICE, place)], pitch(A_SLICE));
}

fn load_b(start: u32, place: vec2u) -> FragmentB {
    if B_SLICE.along { return coopLoad<FragmentB>(&staged[start + slice_index(B_SLICE, place)], pitch(B_SLICE)); }
    return coopLoadT<FragmentB>(&staged[start + slice_index(B_SLICE, place)], pitch(B_SLICE));
}

var<private> indices: array<u32, A_LOADS + B_LOADS>;
var<private> fetched: array<vec4u, A_LOADS + B_LOADS>;

fn fetch(first: u32) {
    let left = max(tile.a.ends.y, first) - first;
    for i in 0..A_LOADS {
        fetched[i] = vec4u();
        if unit_place(A_SLICE, i).y < left { fetched[i] = a_unit(indices[i] + first * tile.a.strides.y); }
    }
    for i in 0..B_LOADS {
        const at = A_LOADS + i;
        fetched[at] = vec4u();
        if unit_place(B_SLICE, i).y < left { fetched[at] = b_unit(indices[at] + first * tile.b.strides.y); }
    }
}

fn store_slices(start: u32) {
    for i in 0..A_LOADS { staged[start + slice_index(A_SLICE, unit_place(A_SLICE, i))] = bitcast<vec4f>(fetched[i]); }
    for i in 0..B_LOADS {
        let at = start + slice_units(A_SLICE) + slice_index(B_SLICE, unit_place(B_SLICE, i));
        staged[at] = bitcast<vec4f>(fetched[A_LOADS + i]);
    }
}

// The columns of a subgroup, and the units of a row of its results.
const WIDTH = ACROSS * MATRIX;
const PITCH = WIDTH / 4u + 1u;

fn store_accumulator_at(at: u32, sums: Accumulator) { coopStoreT(sums, &staged[at], PITCH); }

fn multiply(group: u32) {
    if !find_tile(group) { return; }
    let corner = vec2u(subgroup.x / (TILE_ACROSS / WIDTH) * DOWN * MATRIX, subgroup.x % (TILE_ACROSS / WIDTH) * WIDTH);
    for i in 0..A_LOADS { indices[i] = unit_index(tile.a, A_SLICE, i); }
    for i in 0..B_LOADS { indices[A_LOADS + i] = unit_index(tile.b, B_SLICE, i); }
    var sums: array<Accumulator, DOWN * ACROSS>;
    var start = 0u;
    fetch(tile.first_term);
    for (var first = tile.first_term; first < tile.a.ends.y; first += STAGE) {
        store_slices(start);
        fetch(first + STAGE);
        workgroupBarrier();
        let b_start = start + slice_units(A_SLICE);
        for step in 0..STEPS {
            var b: array<FragmentB, ACROSS>;
            for j in 0..ACROSS { b[j] = load_b(b_start, vec2u(corner.y + j * MATRIX, step * MATRIX)); }
            for i in 0..DOWN {
                let a = load_a(start, vec2u(corner.x + i * MATRIX, step * MATRIX));
                for j in 0..ACROSS { sums[i * ACROSS + j] = coopMultiplyAdd(a, b[j], sums[i * ACROSS + j]); }
            }
        }
        start = slice_units(A_SLICE) + slice_units(B_SLICE) - start;
    }
    workgroupBarrier();

    start = subgroup.x * MATRIX * PITCH;
    for (var down = 0u; down < DOWN; down++) {
        for i in 0..DOWN {
            if down == i {
                for j in 0..ACROSS { store_accumulator_at(start + j * MATRIX / 4u, sums[i * ACROSS + j]); }
            }
        }
        subgroupBarrier();
        for (var place = 8u * lane(); place < MATRIX * WIDTH; place += 8u * SUBGROUP) {
            let at = start + place / WIDTH * PITCH + place % WIDTH / 4u;
            let row = corner.x + down * MATRIX + place / WIDTH;
            store_sums8(row, corner.y + place % WIDTH, staged[at], staged[at + 1u]);
        }
        subgroupBarrier();
    }
}
