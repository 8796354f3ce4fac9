// Adds to counts[bin] the elements of a piece of x that equal bin. The first bins are tallied in the workgroup.

const TALLIES = 1024u;
var<workgroup> tallies: array<atomic<u32>, TALLIES>;

fn count(group: u32) {
    let tallied = min(args.bins, TALLIES);
    for (var bin = lane; bin < tallied; bin += THREADS) { atomicStore(&tallies[bin], 0u); }
    workgroupBarrier();
    for (var i = group * args.piece + lane; i < min(args.length, (group + 1u) * args.piece); i += THREADS) {
        let bin = x_index(i);
        if bin < tallied { atomicAdd(&tallies[bin], 1u); } else if bin < args.bins { counts_increase(bin, 1u); }
    }
    workgroupBarrier();
    for (var bin = lane; bin < tallied; bin += THREADS) {
        let tally = atomicLoad(&tallies[bin]);
        if tally != 0u { counts_increase(bin, tally); }
    }
}
