// Rows taken PACK neighbouring elements at a time: eight where every access can be 16 bytes wide, and else two.

alias Pack = array<f32, PACK>;
const IS_WIDE = PACK == 8u;

// A pack's bits. Nothing waits for the load until they are unpacked.
struct Fetched { low: vec4u, high: vec4u }

fn pack_sum(a: Pack, b: Pack) -> Pack {
    var sums: Pack;
    for e in 0..PACK { sums[e] = a[e] + b[e]; }
    return sums;
}

// The pack of a thread that has only one. `left` elements of its row remain, and 0 means that it has no work.
fn pack_of(group: u32) -> Pair { return pack_at(item_of(group), PACK); }

fn pack_at(item: u32, size: u32) -> Pair {
    let packs = (args.width + size - 1u) / size;
    let column = item % packs * size;
    return Pair(item / packs, column, select(0u, args.width - column, item < args.items));
}
