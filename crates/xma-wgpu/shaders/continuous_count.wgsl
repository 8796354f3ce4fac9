// Adds to counts[bin] the elements of a piece of x that equal bin. The first bins are tallied in the workgroup.

const TALLIES = 1024u;
var<workgroup> tallies: array<atomic<u32>, TALLIES>;

fn count(group: u32) {
    let tallied = min(args.bins, TALLIES);
    for (var bin = lane; bin < tallied; bin += THREADS) { atomicStore(&tallies[bin], 0u); }
    workgroupBarrier();
    let end = min(args.length, (group + 1u) * args.piece);
    for (var first = group * args.piece + lane; first < end; first += 8u * THREADS) {
        // Loaded first, so that they are in flight together.
        var bins: array<u32, 8>;
        for i in 0..8 { bins[i] = x_index(min(first + i * THREADS, end - 1u)); }
        for i in 0..8 {
            let bin = select(OUT_OF_RANGE, bins[i], first + i * THREADS < end);
            if bin < tallied { atomicAdd(&tallies[bin], 1u); } else if bin < args.bins { counts_increase(bin, 1u); }
        }
    }
    workgroupBarrier();
    for (var bin = lane; bin < tallied; bin += THREADS) {
        let tally = atomicLoad(&tallies[bin]);
        if tally != 0u { counts_increase(bin, tally); }
    }
}
