// Reductions over the threads of a row, in two stages through workgroup memory. They all get the result.

var<workgroup> reduced: array<u32, THREADS>;

fn reduce_bits(bits: u32, is_sum: bool) -> u32 {
    let gatherers = min(row_threads(), 16u);
    let first = thread - thread_in_row();
    workgroupBarrier();
    reduced[thread] = bits;
    workgroupBarrier();
    if thread_in_row() < gatherers {
        var part = bits;
        for (var i = thread + gatherers; i < first + row_threads(); i += gatherers) {
            part = combined(part, reduced[i], is_sum);
        }
        reduced[thread] = part;
    }
    workgroupBarrier();
    var whole = reduced[first];
    for (var i = 1u; i < gatherers; i++) { whole = combined(whole, reduced[first + i], is_sum); }
    return whole;
}

var<workgroup> summed: array<vec4f, THREADS>;

// As in reduce_in_subgroups.wgsl.
fn reduce_across(values: vec4f, count: u32, stride: u32, is_sum: bool) -> vec4f {
    let gatherers = min(count, 8u * stride);
    let first = thread / count * count;
    workgroupBarrier();
    summed[thread] = values;
    workgroupBarrier();
    if count > gatherers {
        if thread - first < gatherers {
            var part = values;
            for (var i = gatherers; i < count; i += gatherers) { part = combined4(part, summed[thread + i], is_sum); }
            summed[thread] = part;
        }
        workgroupBarrier();
    }
    var sums = summed[first + thread % stride];
    for (var i = thread % stride + stride; i < gatherers; i += stride) {
        sums = combined4(sums, summed[first + i], is_sum);
    }
    return sums;
}

fn step_order() -> u32 { return 0u; }
fn scatter_sums(terms: StepTerms, is_reordered: bool) -> vec4f { return scatter_sums_in_turn(terms); }
