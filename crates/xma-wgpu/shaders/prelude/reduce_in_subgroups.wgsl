// Reductions over a row group, by subgroups of any size. Every thread must call them, and a row group gets one result.

// This thread's subgroup, and its size.
var<private> subgroup: vec2u;
var<workgroup> reduced: array<u32, THREADS / 4u>;

@compute @workgroup_size(THREADS) fn main_with_subgroups(
    @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_id) own: u32, @builtin(subgroup_size) size: u32, @builtin(subgroup_invocation_id) place: u32,
) {
    subgroup = vec2u(own, size);
    enter(own * size + place, id.y * grid.x + id.x);
}

// Over `count` threads, or over the subgroup if that is smaller.
fn among_neighbours(bits: u32, count: u32, is_sum: bool) -> u32 {
    var whole = bits;
    for (var apart = 1u; apart < min(count, subgroup.y); apart *= 2u) {
        whole = combined(whole, subgroupShuffleXor(whole, apart), is_sum);
    }
    return whole;
}

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    var whole = among_neighbours(bits, args.row_threads, is_sum);
    if args.row_threads <= subgroup.y { return whole; }
    workgroupBarrier();
    if lane == subgroup.x * subgroup.y { reduced[subgroup.x] = whole; }
    workgroupBarrier();
    let count = args.row_threads >> countTrailingZeros(subgroup.y);
    let first = (subgroup.x & ~(count - 1u)) + (lane & (min(count, subgroup.y) - 1u));
    whole = reduced[first];
    for (var i = subgroup.y; i < count; i += subgroup.y) { whole = combined(whole, reduced[first + i], is_sum); }
    return among_neighbours(whole, count, is_sum);
}
