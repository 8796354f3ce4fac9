// The three forms of a binding. A launch uses one.

@group(0) @binding(BINDING) var<storage, read> readBINDING: array<u32>;
fn readBINDING_load(word: u32) -> u32 { return readBINDING[word]; }

@group(0) @binding(BINDING) var<storage, read_write> writeBINDING: array<u32>;
fn writeBINDING_load(word: u32) -> u32 { return writeBINDING[word]; }
fn writeBINDING_store(word: u32, bits: u32) { writeBINDING[word] = bits; }
fn writeBINDING_merge(word: u32, bits: u32, mask: u32) { writeBINDING[word] = (writeBINDING[word] & ~mask) | (bits & mask); }

@group(0) @binding(BINDING) var<storage, read_write> atomicBINDING: array<atomic<u32>>;
fn atomicBINDING_load(word: u32) -> u32 { return atomicLoad(&atomicBINDING[word]); }
fn atomicBINDING_store(word: u32, bits: u32) { atomicStore(&atomicBINDING[word], bits); }
fn atomicBINDING_add(word: u32, count: u32) { atomicAdd(&atomicBINDING[word], count); }
fn atomicBINDING_max(word: u32, bits: u32) { atomicMax(&atomicBINDING[word], bits); }

// The rest of the word may be another thread's.
fn atomicBINDING_merge(word: u32, bits: u32, mask: u32) {
    atomicAnd(&atomicBINDING[word], ~mask);
    atomicOr(&atomicBINDING[word], bits & mask);
}
