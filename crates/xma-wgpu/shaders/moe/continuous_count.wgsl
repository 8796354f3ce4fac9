// Adds to counts[bin] the elements of a piece of x that equal bin. The first bins are tallied in the workgroup.

const TALLIES = 1024u;
var<workgroup> tallies: array<atomic<u32>, TALLIES>;

// The bins of STEP neighbours, from `index` on.
fn bins_at(index: u32) -> vec4u {
    if !IS_WIDE { return vec4u(x_index(index)); }
    let unit = x_unit(index);
    if STEP == 4u { return unit; }
    return select(vec2u(OUT_OF_RANGE), unit.xz, unit.yw == vec2u()).xyxy;
}

fn count(group: u32) {
    let tallied = min(args.bins, TALLIES);
    for bin in strided(tallied) { atomicStore(&tallies[bin], 0u); }
    workgroupBarrier();
    let end = min(args.length, (group + 1u) * args.piece);
    for (var first = group * args.piece + thread * STEP; first < end; first += 4u * THREADS * STEP) {
        // Loaded first, so that they are in flight together.
        var bins: array<vec4u, 4>;
        for i in 0..4 { bins[i] = bins_at(min(first + i * THREADS * STEP, end - STEP)); }
        for i in 0..4 {
            if first + i * THREADS * STEP < end {
                for e in 0..STEP {
                    let bin = bins[i][e];
                    if bin < tallied {
                        atomicAdd(&tallies[bin], 1u);
                    } else if bin < args.bins {
                        counts_increase(bin, 1u);
                    }
                }
            }
        }
    }
    workgroupBarrier();
    for bin in strided(tallied) {
        let tally = atomicLoad(&tallies[bin]);
        if tally != 0u { counts_increase(bin, tally); }
    }
}
