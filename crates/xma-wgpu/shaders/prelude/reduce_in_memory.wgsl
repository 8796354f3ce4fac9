// Reductions over the threads of a row, in two stages through workgroup memory. They all get the result.

var<workgroup> reduced: array<u32, THREADS>;

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    let gatherers = min(args.row_threads, 16u);
    let first = thread - thread_in_row();
    workgroupBarrier();
    reduced[thread] = bits;
    workgroupBarrier();
    if thread_in_row() < gatherers {
        var part = bits;
        for (var i = thread + gatherers; i < first + args.row_threads; i += gatherers) {
            part = combined(part, reduced[i], is_sum);
        }
        reduced[thread] = part;
    }
    workgroupBarrier();
    var whole = reduced[first];
    for (var i = 1u; i < gatherers; i++) { whole = combined(whole, reduced[first + i], is_sum); }
    return whole;
}
