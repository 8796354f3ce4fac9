// Reductions over a workgroup without subgroups, in two rounds. Every thread must call them, and all get the same result.

const GATHERERS = select(4u, 16u, THREADS > 32u);
var<workgroup> reduced: array<u32, THREADS>;

fn combined(a: u32, b: u32, is_sum: bool) -> u32 { return select(max(a, b), bitcast<u32>(bitcast<f32>(a) + bitcast<f32>(b)), is_sum); }

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    workgroupBarrier();
    reduced[lane] = bits;
    workgroupBarrier();
    if lane < GATHERERS {
        var part = bits;
        for (var i = lane + GATHERERS; i < THREADS; i += GATHERERS) { part = combined(part, reduced[i], is_sum); }
        reduced[lane] = part;
    }
    workgroupBarrier();
    var whole = reduced[0];
    for (var i = 1u; i < GATHERERS; i++) { whole = combined(whole, reduced[i], is_sum); }
    return whole;
}

fn sum_over(x: f32) -> f32 { return bitcast<f32>(reduce_bits(bitcast<u32>(x), true)); }
fn max_key_over(key: u32) -> u32 { return reduce_bits(key, false); }
