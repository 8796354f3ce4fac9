// Reductions over a row group without subgroups, in two rounds. Every thread must call them, and a row group gets one
// result.

var<workgroup> reduced: array<u32, THREADS>;

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    let gatherers = min(args.row_threads, 16u);
    let first = lane - member();
    workgroupBarrier();
    reduced[lane] = bits;
    workgroupBarrier();
    if member() < gatherers {
        var part = bits;
        for (var i = lane + gatherers; i < first + args.row_threads; i += gatherers) {
            part = combined(part, reduced[i], is_sum);
        }
        reduced[lane] = part;
    }
    workgroupBarrier();
    var whole = reduced[first];
    for (var i = 1u; i < gatherers; i++) { whole = combined(whole, reduced[first + i], is_sum); }
    return whole;
}
