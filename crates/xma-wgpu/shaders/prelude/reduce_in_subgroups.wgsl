// Reductions over the threads of a row, by subgroups of any size. They all get the result.

// This thread's subgroup, and its size.
var<private> subgroup: vec2u;
var<workgroup> reduced: array<u32, THREADS / 4u>;

@compute @workgroup_size(THREADS) fn main_with_subgroups(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_id) index: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    subgroup = vec2u(index, size);
    enter(index * size + lane, id.y * grid.x + id.x);
}

// Over `count` threads, or over the subgroup if that is smaller.
fn butterfly(bits: u32, count: u32, is_sum: bool) -> u32 {
    var whole = bits;
    for (var distance = 1u; distance < min(count, subgroup.y); distance *= 2u) {
        whole = combined(whole, subgroupShuffleXor(whole, distance), is_sum);
    }
    return whole;
}

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    var whole = butterfly(bits, row_threads(), is_sum);
    if row_threads() <= subgroup.y { return whole; }
    workgroupBarrier();
    if thread == subgroup.x * subgroup.y { reduced[subgroup.x] = whole; }
    workgroupBarrier();
    let count = row_threads() >> countTrailingZeros(subgroup.y);
    let first = (subgroup.x & ~(count - 1u)) + (thread & (min(count, subgroup.y) - 1u));
    whole = reduced[first];
    for (var i = subgroup.y; i < count; i += subgroup.y) { whole = combined(whole, reduced[first + i], is_sum); }
    return butterfly(whole, count, is_sum);
}

var<workgroup> summed: array<vec4f, THREADS>;

// The sums or the largest over the threads that are a multiple of `stride` apart, within each run of `count`.
// Both are constants and powers of two, and `stride` is at most 4.
fn reduce_across(values: vec4f, count: u32, stride: u32, is_sum: bool) -> vec4f {
    var sums = values;
    for step in 0..7 {
        const distance = 1u << step;
        if distance >= stride && distance < min(count, subgroup.y) {
            sums = combined4(sums, subgroupShuffleXor(sums, distance), is_sum);
        }
    }
    if count <= subgroup.y { return sums; }
    workgroupBarrier();
    if thread - subgroup.x * subgroup.y < stride { summed[subgroup.x * stride + thread % stride] = sums; }
    workgroupBarrier();
    let parts = count >> countTrailingZeros(subgroup.y);
    let first = (subgroup.x & ~(parts - 1u)) * stride + thread % stride;
    sums = summed[first];
    for (var part = 1u; part < parts; part++) { sums = combined4(sums, summed[first + part * stride], is_sum); }
    return sums;
}

fn are_slices_in_subgroup() -> bool { return PAIRED * SLICES <= min(subgroup.y, 32u); }

// A slice that may take its steps in any order takes `t ^ step_order()` in place `t`, which spares it the selects.
fn step_order() -> u32 { return select(0u, own_step(), are_slices_in_subgroup()); }

// The reduce-scatter of strips.wgsl. In each round a slice keeps half of its steps, and hands on the other half.
fn scatter_sums(terms: StepTerms, is_reordered: bool) -> vec4f {
    if !are_slices_in_subgroup() { return scatter_sums_in_turn(terms); }
    var sums = terms;
    for level in 0..5 {
        const bit = 1u << level;
        let swaps = !is_reordered && (own_slice() & bit) != 0u;
        for t in 0..STEPS {
            if bit < SLICES && t % (2u * bit) == 0u {
                let other = sums[(t + bit) % STEPS];
                let received = subgroupShuffleXor(select(other, sums[t], swaps), PAIRED * bit);
                sums[t] = select(sums[t], other, swaps) + received;
            }
        }
    }
    return sums[0];
}
