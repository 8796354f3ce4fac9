// The five forms of a binding. A launch uses one.

@group(0) @binding(BINDING) var<storage, read> readBINDING: array<u32>;
fn readBINDING_load(word: u32) -> u32 { return readBINDING[word]; }

@group(0) @binding(BINDING) var<storage, read_write> writeBINDING: array<u32>;
fn writeBINDING_load(word: u32) -> u32 { return writeBINDING[word]; }
fn writeBINDING_store(word: u32, bits: u32) { writeBINDING[word] = bits; }
fn writeBINDING_merge(word: u32, bits: u32, mask: u32) {
    writeBINDING[word] = (writeBINDING[word] & ~mask) | (bits & mask);
}

@group(0) @binding(BINDING) var<storage, read_write> atomicBINDING: array<atomic<u32>>;
fn atomicBINDING_load(word: u32) -> u32 { return atomicLoad(&atomicBINDING[word]); }
fn atomicBINDING_store(word: u32, bits: u32) { atomicStore(&atomicBINDING[word], bits); }
fn atomicBINDING_add(word: u32, count: u32) { atomicAdd(&atomicBINDING[word], count); }
fn atomicBINDING_max(word: u32, bits: u32) { atomicMax(&atomicBINDING[word], bits); }

// The rest of the word may be another thread's.
fn atomicBINDING_merge(word: u32, bits: u32, mask: u32) { atomicBINDING_MERGE(word, bits, mask); }

// One atomic, since lavapipe is slow to compile each. Two threads that wrote the same element would undo each other.
fn atomicBINDING_flip(word: u32, bits: u32, mask: u32) {
    atomicXor(&atomicBINDING[word], (atomicBINDING_load(word) ^ bits) & mask);
}

fn atomicBINDING_exchange(word: u32, bits: u32, mask: u32) {
    loop {
        let old = atomicBINDING_load(word);
        if atomicCompareExchangeWeak(&atomicBINDING[word], old, (old & ~mask) | (bits & mask)).exchanged { return; }
    }
}

@group(0) @binding(BINDING) var<storage, read> wide_readBINDING: array<vec4u>;
fn wide_readBINDING_load(word: u32) -> u32 { return wide_readBINDING[word / 4u][word % 4u]; }
fn wide_readBINDING_unit(unit: u32) -> vec4u { return wide_readBINDING[unit]; }

@group(0) @binding(BINDING) var<storage, read_write> wide_writeBINDING: array<vec4u>;
fn wide_writeBINDING_load(word: u32) -> u32 { return wide_writeBINDING[word / 4u][word % 4u]; }
fn wide_writeBINDING_unit(unit: u32) -> vec4u { return wide_writeBINDING[unit]; }
fn wide_writeBINDING_set_unit(unit: u32, bits: vec4u) { wide_writeBINDING[unit] = bits; }
