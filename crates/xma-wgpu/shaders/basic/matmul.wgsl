// The product of prelude/products.wgsl in f32 multiply-adds. A thread sums a block of 4 · 4 in each quarter of a tile
// of 128, or one block of a tile of 64. The next DEPTH terms are on their way to its registers meanwhile.

const TILE = TILE_DOWN;
const DEPTH = 16u;
const QUADS = TILE / 4u;
// For a and then b, each term's lines in fours.
var<workgroup> slices: array<vec4f, 2u * DEPTH * QUADS>;

// A thread loads four terms of four lines of one operand. Eight neighbours have different lines, and so store to
// different banks. `along` is whether a load runs along the terms.
struct Share { is_b: bool, source: Source, along: bool, quad: u32, term: u32 }

fn thread_share() -> Share {
    let is_b = thread >= TILE;
    var source = tile.a;
    if is_b { source = tile.b; }
    let along = select(args.a_along, args.b_along, is_b) != 0u;
    return Share(is_b, source, along, thread % 8u + thread % TILE / 32u * 8u, thread / 8u % 4u * 4u);
}

fn first_place(share: Share, first: u32) -> vec2u {
    return vec2u(share.source.first_line + 4u * share.quad, first + share.term);
}

var<private> fetched: array<vec4u, 4>;

fn fetch(share: Share, first: u32) {
    let run = select(vec2u(1u, 0u), vec2u(0u, 1u), share.along);
    let stride = dot(run, share.source.strides);
    for i in 0..4 {
        let extent = 1u + run * select(0u, 3u, IS_WIDE);
        let place = load_place(share.source, first_place(share, first) + i * run.yx, extent);
        let index = load_index(share.source, place);
        let left = dot(run, share.source.ends - place);
        if share.is_b {
            fetched[i] = b_fetch(index, stride, left);
        } else {
            fetched[i] = a_fetch(index, stride, left);
        }
    }
}

fn store_slice(share: Share, first: u32) {
    let place = first_place(share, first);
    let column = select(place.x, place.y, share.along);
    var block: mat4x4f;
    for i in 0..4 { block[i] = select(a_quad(fetched[i], column), b_quad(fetched[i], column), share.is_b); }
    if share.along { block = transpose(block); }
    let at = (u32(share.is_b) * DEPTH + share.term) * QUADS + share.quad;
    for i in 0..4 { slices[at + i * QUADS] = select(vec4f(), block[i], place.y + i < share.source.ends.y); }
}

struct Blocks { first: mat4x4f, right: mat4x4f, below: mat4x4f, last: mat4x4f }

fn multiply(group: u32) {
    if !find_tile(group) { return; }
    let share = thread_share();
    // Each four threads are a square. Their reads of the slices then come in equal pairs, which a GPU serves as one.
    let down = thread % 2u + thread / 16u % 2u * 2u + thread / 64u * 4u;
    let across = thread / 2u % 8u + thread / 32u % 2u * 8u;
    let is_inside = tile.a.first_line + 4u * down < tile.a.ends.x && tile.b.first_line + 4u * across < args.columns;
    var sums: Blocks;
    for (var next = tile.first_term; next < tile.a.ends.y + DEPTH; next += DEPTH) {
        let loads = next < tile.a.ends.y && thread < 2u * TILE;
        if loads { fetch(share, next); }
        if next > tile.first_term && is_inside {
            for (var term = 0u; term < DEPTH; term++) {
                let at = vec2u(term * QUADS + down, (DEPTH + term) * QUADS + across);
                let a = slices[at.x];
                let b = slices[at.y];
                sums.first = plus_outer(sums.first, a, b);
                if TILE == 128u {
                    let a_below = slices[at.x + 16u];
                    let b_right = slices[at.y + 16u];
                    sums.right = plus_outer(sums.right, a, b_right);
                    sums.below = plus_outer(sums.below, a_below, b);
                    sums.last = plus_outer(sums.last, a_below, b_right);
                }
            }
        }
        workgroupBarrier();
        if loads { store_slice(share, next); }
        workgroupBarrier();
    }
    // The sums move up one by one, since an index would take them out of registers.
    for (var block = 0u; block < TILE * TILE / 4096u; block++) {
        var rows = sums.first;
        sums = Blocks(sums.right, sums.below, sums.last, mat4x4f());
        for (var row = 0u; row < 4u; row++) {
            store_sums(block / 2u * 64u + 4u * down + row, block % 2u * 64u + 4u * across, rows[0]);
            rows = mat4x4f(rows[1], rows[2], rows[3], vec4f());
        }
    }
}
