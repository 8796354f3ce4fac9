// y = x weightᵀ + bias for a row of x at a time, set or added. OUTPUT_THREADS threads take each output.

const OUTPUT_THREADS = 16u;
var<workgroup> shares: array<f32, THREADS>;

// Neighbouring workgroups take the same outputs, so that the weight is fetched once for all the rows.
fn multiply(group: u32) {
    let row = group % args.rows;
    let output = item_of(group / args.rows) / OUTPUT_THREADS;
    let starts = vec2u(x_row(row), weight_row(min(output, args.outputs - 1u)));
    var sums = vec4f();
    for (var i = thread % OUTPUT_THREADS * 4u; i < args.inputs; i += 4u * OUTPUT_THREADS) {
        sums += x_get4(starts.x + i, args.inputs - i) * weight_get4(starts.y + i, args.inputs - i);
    }
    shares[thread] = dot(sums, vec4f(1.0));
    workgroupBarrier();
    if thread % OUTPUT_THREADS != 0u || output >= args.outputs { return; }
    var total = bias_get(output);
    for (var i = 0u; i < OUTPUT_THREADS; i++) { total += shares[thread + i]; }
    y_write2(y_row(row) + output, 1u, vec2f(total));
}
