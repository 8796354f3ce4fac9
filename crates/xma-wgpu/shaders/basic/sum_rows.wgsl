// Each of x's sets of args.count rows is cut into args.runs runs, whose sums are set or added to the rows of y.

fn sum_runs(group: u32) {
    let p = pair_of(group);
    if p.left == 0u { return; }
    let first = p.row % args.runs * args.run_length;
    var sums = vec2f();
    for (var row = first; row < min(args.count, first + args.run_length); row++) {
        sums += x_get2(x_row(p.row / args.runs * args.count + row) + p.column, p.left);
    }
    y_write2(p.row * args.width + p.column, p.left, sums);
}
