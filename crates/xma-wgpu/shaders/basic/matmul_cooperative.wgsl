// The product of prelude/products.wgsl for aligned f16 operands, on cooperative matrices of side MATRIX with f32 sums.
// Each of eight subgroups sums DOWN · ACROSS of them. The next STAGE terms are on their way to the threads' registers
// meanwhile.

alias FragmentA = coop_matMATRIXxMATRIX<f16, A>;
alias FragmentB = coop_matMATRIXxMATRIX<f16, B>;
alias Accumulator = coop_matMATRIXxMATRIX<f32, C>;

const STAGE = 2u * MATRIX;
// An operand's slice keeps the order that it has in memory, in fours. Two more in each run keep runs in different
// banks.
const SLICE = TILE * (STAGE / 4u + 2u);
var<workgroup> halves: array<vec4<f16>, 2u * SLICE>;
var<workgroup> results: array<f32, 8u * MATRIX * MATRIX>;

// `along` is whether an operand's runs are along the terms.
fn pitch(along: bool) -> u32 { return select(TILE, STAGE, along) / 4u + 2u; }
fn slice_index(along: bool, place: vec2u) -> u32 {
    return select(place.y, place.x, along) * pitch(along) + select(place.x, place.y, along) / 4u;
}

// The line and the term of one of the LOADS packs that this thread loads.
fn pack_place(along: bool, load: u32) -> vec2u {
    let pack = load * THREADS + thread;
    let across_terms = vec2u(pack % (TILE / 8u) * 8u, pack / (TILE / 8u));
    let along_terms = vec2u(pack / (STAGE / 8u), pack % (STAGE / 8u) * 8u);
    return select(across_terms, along_terms, along);
}

fn pack_index(source: Source, along: bool, load: u32, first: u32) -> u32 {
    let place = vec2u(source.first_line, first) + pack_place(along, load);
    return load_index(source, load_place(source, place, select(vec2u(8u, 1u), vec2u(1u, 8u), along)));
}

fn store_slice(slice: u32, along: bool, load: u32, first: u32, unit: vec4u) {
    let place = pack_place(along, load);
    let words = select(vec4u(), unit, first + place.y < tile.a.ends.y);
    let at = slice * SLICE + slice_index(along, place);
    halves[at] = vec4<f16>(widen4(words.xy, false));
    halves[at + 1u] = vec4<f16>(widen4(words.zw, false));
}

fn load_a(place: vec2u) -> FragmentA {
    if A_ALONG != 0u { return coopLoadT<FragmentA>(&halves[slice_index(true, place)], pitch(true)); }
    return coopLoad<FragmentA>(&halves[slice_index(false, place)], pitch(false));
}

fn load_b(place: vec2u) -> FragmentB {
    if B_ALONG != 0u { return coopLoad<FragmentB>(&halves[SLICE + slice_index(true, place)], pitch(true)); }
    return coopLoadT<FragmentB>(&halves[SLICE + slice_index(false, place)], pitch(false));
}

// Every thread of the workgroup calls it. naga cannot tell that of a loop whose bounds are in private variables.
fn multiply_add(a: FragmentA, b: FragmentB, sums: Accumulator) -> Accumulator { return coopMultiplyAdd(a, b, sums); }

fn multiply(group: u32) {
    if !find_tile(group) { return; }
    let corner = vec2u(subgroup.x / 4u * DOWN, subgroup.x % 4u * ACROSS) * MATRIX;
    var sums: array<Accumulator, DOWN * ACROSS>;
    var fetched: array<array<vec4u, 2>, LOADS>;
    for (var next = tile.first_term; next < tile.a.ends.y + STAGE; next += STAGE) {
        let loads = next < tile.a.ends.y;
        if loads {
            for i in 0..LOADS {
                let a = a_unit(pack_index(tile.a, A_ALONG != 0u, i, next));
                let b = b_unit(pack_index(tile.b, B_ALONG != 0u, i, next));
                fetched[i] = array(a, b);
            }
        }
        if next > tile.first_term {
            for (var term = 0u; term < STAGE; term += MATRIX) {
                var b: array<FragmentB, ACROSS>;
                for j in 0..ACROSS { b[j] = load_b(vec2u(corner.y + j * MATRIX, term)); }
                for i in 0..DOWN {
                    let a = load_a(vec2u(corner.x + i * MATRIX, term));
                    for j in 0..ACROSS { sums[i * ACROSS + j] = multiply_add(a, b[j], sums[i * ACROSS + j]); }
                }
            }
        }
        workgroupBarrier();
        if loads {
            for i in 0..LOADS {
                store_slice(0u, A_ALONG != 0u, i, next, fetched[i][0]);
                store_slice(1u, B_ALONG != 0u, i, next, fetched[i][1]);
            }
        }
        workgroupBarrier();
    }
    // Which thread has which sum is not known, so each matrix passes through workgroup memory.
    let start = subgroup.x * MATRIX * MATRIX;
    for (var matrix = 0u; matrix < DOWN * ACROSS; matrix++) {
        for i in 0..DOWN {
            for j in 0..ACROSS {
                if matrix == i * ACROSS + j { coopStoreT(sums[i * ACROSS + j], &results[start], MATRIX); }
            }
        }
        workgroupBarrier();
        for (var place = thread % (THREADS / 8u) * 4u; place < MATRIX * MATRIX; place += THREADS / 2u) {
            let at = start + place;
            let four = vec4f(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
            let row = corner.x + matrix / ACROSS * MATRIX + place / MATRIX;
            let column = corner.y + matrix % ACROSS * MATRIX + place % MATRIX;
            store_sums(row, column, four);
        }
        workgroupBarrier();
    }
}
