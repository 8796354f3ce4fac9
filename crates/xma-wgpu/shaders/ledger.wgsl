// Ends every compute pass. It is a whole module, and is not linked. Mirrors src/ledger.rs.

struct Expected { passes: u32, uploaded: u32 }
struct Ledger { fault_code: u32, cut_loop: u32, passes: u32, uploaded: u32 }

@group(0) @binding(0) var<uniform> expected: Expected;
@group(0) @binding(1) var<storage, read_write> ledger: Ledger;

@compute @workgroup_size(1) fn main() {
    if ledger.passes + 1u == expected.passes && ledger.uploaded == expected.uploaded {
        ledger.passes = expected.passes;
    }
}
