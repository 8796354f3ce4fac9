// The product of prelude/products.wgsl for aligned 16-bit operands, on cooperative matrices. Each subgroup sums
// DOWN · ACROSS of them. While it takes STAGE terms from `staged`, the next are on their way to the threads' registers.
// A second buffer would save a barrier, but leave room for fewer workgroups or for shorter runs of memory.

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

// This thread's first unit of an operand's first stage, and the last that it may read there. Lines past the end repeat
// the last, and make sums that are never stored.
fn first_indices(source: Source, slice: Slice) -> vec2u {
    let place = unit_place(slice, 0u);
    let last = source.ends.x - select(8u, 1u, slice.along);
    let line = min(source.first_line + place.x, last);
    return vec2u(load_index(source, vec2u(line, place.y)), load_index(source, vec2u(last, place.y)));
}

// `units` are those two, counted in units.
fn unit_to_load(source: Source, slice: Slice, units: vec2u, first: u32, load: u32) -> u32 {
    let runs = load * (THREADS / run_units(slice));
    if slice.along { return min(units.x + runs * (source.strides.x / 8u), units.y) + first / 8u; }
    return units.x + (first + runs) * (source.strides.y / 8u);
}

fn load_a(place: vec2u) -> FragmentA {
    let at = slice_index(A_SLICE, place);
    if A_SLICE.along { return coopLoadT<FragmentA>(&staged[at], pitch(A_SLICE)); }
    return coopLoad<FragmentA>(&staged[at], pitch(A_SLICE));
}

fn load_b(place: vec2u) -> FragmentB {
    let at = slice_units(A_SLICE) + slice_index(B_SLICE, place);
    if B_SLICE.along { return coopLoad<FragmentB>(&staged[at], pitch(B_SLICE)); }
    return coopLoadT<FragmentB>(&staged[at], pitch(B_SLICE));
}

var<private> a_units: vec2u;
var<private> b_units: vec2u;

// This thread's share of a stage.
alias Units = array<vec4u, A_LOADS + B_LOADS>;

fn fetch(first: u32) -> Units {
    let left = max(tile.a.ends.y, first) - first;
    var units = Units();
    for i in 0..A_LOADS {
        let unit = unit_to_load(tile.a, A_SLICE, a_units, first, i);
        if unit_place(A_SLICE, i).y < left { units[i] = a_unit_at(unit); }
    }
    for i in 0..B_LOADS {
        let unit = unit_to_load(tile.b, B_SLICE, b_units, first, i);
        if unit_place(B_SLICE, i).y < left { units[A_LOADS + i] = b_unit_at(unit); }
    }
    return units;
}

fn store_slices(units: Units) {
    for i in 0..A_LOADS { staged[slice_index(A_SLICE, unit_place(A_SLICE, i))] = bitcast<vec4f>(units[i]); }
    for i in 0..B_LOADS {
        let at = slice_units(A_SLICE) + slice_index(B_SLICE, unit_place(B_SLICE, i));
        staged[at] = bitcast<vec4f>(units[A_LOADS + i]);
    }
}

// The columns of a subgroup, and the units of a row of its results.
const WIDTH = ACROSS * MATRIX;
const PITCH = WIDTH / 4u + 1u;

fn store_accumulator_at(at: u32, sums: Accumulator) { coopStoreT(sums, &staged[at], PITCH); }

fn multiply(group: u32) {
    if !find_tile(group) { return; }
    let corner = vec2u(subgroup.x / (TILE_ACROSS / WIDTH) * DOWN * MATRIX, subgroup.x % (TILE_ACROSS / WIDTH) * WIDTH);
    let a_first = first_indices(tile.a, A_SLICE);
    let b_first = first_indices(tile.b, B_SLICE);
    a_units = vec2u(a_unit_of(a_first.x), a_unit_of(a_first.y));
    b_units = vec2u(b_unit_of(b_first.x), b_unit_of(b_first.y));
    var sums: array<Accumulator, DOWN * ACROSS>;
    var fetched = fetch(tile.first_term);
    for (var first = tile.first_term; first < tile.a.ends.y; first += STAGE) {
        workgroupBarrier();
        store_slices(fetched);
        workgroupBarrier();
        if first + STAGE < tile.a.ends.y { fetched = fetch(first + STAGE); }
        for step in 0..STEPS {
            var b: array<FragmentB, ACROSS>;
            for j in 0..ACROSS { b[j] = load_b(vec2u(corner.y + j * MATRIX, step * MATRIX)); }
            for i in 0..DOWN {
                let a = load_a(vec2u(corner.x + i * MATRIX, step * MATRIX));
                for j in 0..ACROSS { sums[i * ACROSS + j] = coopMultiplyAdd(a, b[j], sums[i * ACROSS + j]); }
            }
        }
    }
    workgroupBarrier();

    let start = subgroup.x * MATRIX * PITCH;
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
