// Rows taken PACK neighbouring elements at a time: eight where every access can be 16 bytes wide, and else two. Mirrors
// src/packs.rs.

alias Pack = array<f32, PACK>;
const IS_WIDE = PACK == 8u;

// A pack's bits. Nothing waits for the load until they are opened.
struct Fetched { low: vec4u, high: vec4u }

fn pack_sum(a: Pack, b: Pack) -> Pack {
    var sums: Pack;
    for e in 0..PACK { sums[e] = a[e] + b[e]; }
    return sums;
}

// The pack of a thread that has only one. `left` elements of its row remain, and 0 means that it has no work.
fn pack_of(group: u32) -> Pair {
    let item = item_of(group);
    let packs = (args.width + PACK - 1u) / PACK;
    let column = item % packs * PACK;
    return Pair(item / packs, column, select(0u, args.width - column, item < args.items));
}

// A row group of args.row_threads threads takes a row in args.rounds rounds, in each of which a thread holds HELD
// packs. A second pass goes backwards, so that it starts with what is still in registers, and goes on to what is still
// cached. IS_LONG is whether there are several rounds; then each is fetched while the one before is worked on.
fn row_group_of(group: u32) -> u32 { return item_of(group) >> countTrailingZeros(args.row_threads); }

// The round that a thread needs after one of the first pass. It is past the end if the row has only one.
fn round_after(turn: u32) -> u32 { return select(turn + 1u, turn - 1u, turn + 1u == args.rounds); }

// A row group past the end keeps up with the barriers: it has the last row, with no width.
struct Row { index: u32, width: u32 }

fn row_at(index: u32) -> Row { return Row(min(index, args.rows - 1u), select(0u, args.width, index < args.rows)); }
fn leads(row: Row) -> bool { return member() == 0u && row.width > 0u; }
fn column_at(turn: u32, pack: u32) -> u32 { return ((turn * HELD + pack) * args.row_threads + member()) * PACK; }

// A pack past the end is read from the last, since a branch would keep a thread's loads from being in flight together.
fn readable(column: u32) -> u32 { return min(column, (args.width - 1u) / PACK * PACK); }

// Whether an element exists, of a pack that does.
fn is_within(column: u32, element: u32) -> bool { return IS_WIDE || column + element < args.width; }
