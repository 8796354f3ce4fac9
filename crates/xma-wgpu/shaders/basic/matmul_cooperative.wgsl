// The product of prelude/products.wgsl for aligned f16 operands, on cooperative matrices of side MATRIX with f32 sums.
// Each of eight subgroups sums DOWN · ACROSS of them. The next STAGE terms are on their way to the threads' registers
// meanwhile.

alias Left = coop_matMATRIXxMATRIX<f16, A>;
alias Right = coop_matMATRIXxMATRIX<f16, B>;
alias Sums = coop_matMATRIXxMATRIX<f32, C>;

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

// The line and the term of one of the LOADS packs that this thread brings.
fn pack_place(along: bool, load: u32) -> vec2u {
    let pack = load * THREADS + lane;
    return select(
        vec2u(pack % (TILE / 8u) * 8u, pack / (TILE / 8u)),
        vec2u(pack / (STAGE / 8u), pack % (STAGE / 8u) * 8u),
        along,
    );
}

fn pack_index(source: Source, along: bool, load: u32, first: u32) -> u32 {
    let place = vec2u(source.first_line, first) + pack_place(along, load);
    return load_index(source, load_place(source, place, select(vec2u(8u, 1u), vec2u(1u, 8u), along)));
}

fn stash(slice: u32, along: bool, load: u32, first: u32, unit: vec4u) {
    let place = pack_place(along, load);
    let words = select(vec4u(), unit, first + place.y < tile.a.ends.y);
    let at = slice * SLICE + slice_index(along, place);
    halves[at] = vec4<f16>(widen4(words.xy, false));
    halves[at + 1u] = vec4<f16>(widen4(words.zw, false));
}

fn left_at(place: vec2u) -> Left {
    if A_ALONG != 0u { return coopLoadT<Left>(&halves[slice_index(true, place)], pitch(true)); }
    return coopLoad<Left>(&halves[slice_index(false, place)], pitch(false));
}

fn right_at(place: vec2u) -> Right {
    if B_ALONG != 0u { return coopLoad<Right>(&halves[SLICE + slice_index(true, place)], pitch(true)); }
    return coopLoadT<Right>(&halves[SLICE + slice_index(false, place)], pitch(false));
}

// Every thread of the workgroup calls it. naga cannot tell that of a loop whose bounds are in private variables.
fn plus_product(left: Left, right: Right, sums: Sums) -> Sums { return coopMultiplyAdd(left, right, sums); }

fn multiply(group: u32) {
    if !find_tile(group) { return; }
    let corner = vec2u(subgroup.x / 4u * DOWN, subgroup.x % 4u * ACROSS) * MATRIX;
    var sums: array<Sums, DOWN * ACROSS>;
    var fetched: array<array<vec4u, 2>, LOADS>;
    for (var next = tile.first_term; next < tile.a.ends.y + STAGE; next += STAGE) {
        let brings = next < tile.a.ends.y;
        if brings {
            for i in 0..LOADS {
                fetched[i] = array(
                    a_unit(pack_index(tile.a, A_ALONG != 0u, i, next)),
                    b_unit(pack_index(tile.b, B_ALONG != 0u, i, next)),
                );
            }
        }
        if next > tile.first_term {
            for (var term = 0u; term < STAGE; term += MATRIX) {
                var rights: array<Right, ACROSS>;
                for j in 0..ACROSS { rights[j] = right_at(vec2u(corner.y + j * MATRIX, term)); }
                for i in 0..DOWN {
                    let left = left_at(vec2u(corner.x + i * MATRIX, term));
                    for j in 0..ACROSS { sums[i * ACROSS + j] = plus_product(left, rights[j], sums[i * ACROSS + j]); }
                }
            }
        }
        workgroupBarrier();
        if brings {
            for i in 0..LOADS {
                stash(0u, A_ALONG != 0u, i, next, fetched[i][0]);
                stash(1u, B_ALONG != 0u, i, next, fetched[i][1]);
            }
        }
        workgroupBarrier();
    }
    // Which thread has which sum is not known, so each matrix passes through workgroup memory.
    let own = subgroup.x * MATRIX * MATRIX;
    for (var matrix = 0u; matrix < DOWN * ACROSS; matrix++) {
        for i in 0..DOWN {
            for j in 0..ACROSS {
                if matrix == i * ACROSS + j { coopStoreT(sums[i * ACROSS + j], &results[own], MATRIX); }
            }
        }
        workgroupBarrier();
        for (var place = lane % (THREADS / 8u) * 4u; place < MATRIX * MATRIX; place += THREADS / 2u) {
            let at = own + place;
            let four = vec4f(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
            store_sums(
                corner.x + matrix / ACROSS * MATRIX + place / MATRIX,
                corner.y + matrix % ACROSS * MATRIX + place % MATRIX,
                four,
            );
        }
        workgroupBarrier();
    }
}
