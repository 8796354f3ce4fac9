// Reductions over a team, by subgroups of any size. Every thread must call them, and a team gets one result.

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

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    var whole = bits;
    for (var apart = 1u; apart < min(args.team, subgroup.y); apart *= 2u) { whole = combined(whole, subgroupShuffleXor(whole, apart), is_sum); }
    if args.team <= subgroup.y { return whole; }
    workgroupBarrier();
    if lane == subgroup.x * subgroup.y { reduced[subgroup.x] = whole; }
    workgroupBarrier();
    let count = args.team >> countTrailingZeros(subgroup.y);
    let first = subgroup.x & ~(count - 1u);
    whole = reduced[first];
    for (var i = 1u; i < count; i++) { whole = combined(whole, reduced[first + i], is_sum); }
    return whole;
}
