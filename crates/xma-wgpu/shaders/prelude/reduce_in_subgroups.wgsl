// Reductions over a workgroup, by subgroups of any size. Every thread must call them, and all get the same result.

// This thread's subgroup, how many there are, and its place in its own.
var<private> subgroup: vec3u;
var<workgroup> reduced: array<u32, THREADS>;

@compute @workgroup_size(THREADS) fn main_with_subgroups(
    @builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_id) own: u32, @builtin(num_subgroups) count: u32, @builtin(subgroup_invocation_id) place: u32,
) {
    subgroup = vec3u(own, count, place);
    enter(thread, id.y * grid.x + id.x);
}

fn post(bits: u32) {
    workgroupBarrier();
    if subgroup.z == 0u { reduced[subgroup.x] = bits; }
    workgroupBarrier();
}

fn sum_over(x: f32) -> f32 {
    post(bitcast<u32>(subgroupAdd(x)));
    var total = 0.0;
    for (var i = 0u; i < subgroup.y; i++) { total += bitcast<f32>(reduced[i]); }
    return total;
}

fn max_key_over(key: u32) -> u32 {
    post(subgroupMax(key));
    var most = 0u;
    for (var i = 0u; i < subgroup.y; i++) { most = max(most, reduced[i]); }
    return most;
}
