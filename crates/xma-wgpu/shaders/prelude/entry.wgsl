// How a kernel starts, finds its share of the work, and reports a bad value.

@group(0) @binding(0) var<uniform> args: Arguments;

// This thread's place in its workgroup.
var<private> thread: u32;

@compute @workgroup_size(THREADS) fn main(
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
) {
    enter(index, id.y * grid.x + id.x);
}

// A long launch is cut into several dispatches, each with a range of the workgroups.
fn enter(index: u32, group_in_dispatch: u32) {
    thread = index;
    let group = args.first_group + group_in_dispatch;
    if group >= args.end_group { return; }
    kernel(group);
    // After 65535 iterations in all, lavapipe leaves every loop at its first. No compiler can foresee this one's.
    if flags_given {
        var left = args.end_group | 4u;
        while left != 0u { left >>= 1u; }
        if left != 0u { flags_mark(1u); }
    }
}

fn raise() { flags_raise(0u, args.fault); }

fn item_of(group: u32) -> u32 { return group * THREADS + thread; }

// Two neighbours in a row, so that 16-bit results are stored a word at a time. `left` elements of the row remain, and 0
// means that this thread has no work.
struct Pair { row: u32, column: u32, left: u32 }

fn pair_of(group: u32) -> Pair {
    let item = item_of(group);
    let pairs = (args.width + 1u) / 2u;
    let column = item % pairs * 2u;
    return Pair(item / pairs, column, select(0u, args.width - column, item < args.items));
}

// The second column of a pair, or the first again at the end of an odd row.
fn beside(column: u32) -> u32 { return min(column + 1u, args.width - 1u); }
