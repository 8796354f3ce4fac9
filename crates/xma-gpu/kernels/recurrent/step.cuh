// What the steps of decoding share: where an entry has its tokens, and its state in the pool.
//
// A step is a few microseconds of waiting, and three things add to that:
//   each 64 bytes of arguments that it reads   0.05 µs   so those of a step lie together
//   each 100 instructions before its loads     0.1 µs    so offsets have 32 bits
//   each load that waits for another           0.45 µs   so all are started before any is used
//
// In a step, REGULAR also promises that 31 bits hold every offset outside the pool, and that the grid is not capped.
#pragma once
#include "recurrent/sequences.cuh"

namespace xma {

using StepIndex = Choice<REGULAR, u32, i64>::Type;

// Calls body(item) for this block's items, or with EACH of more than 1, for those of its member number `own`.
template <u32 EACH = 1, class Body> DEVICE void for_each_step_item(StepIndex count, u32 own, Body body) {
    for (StepIndex item = (StepIndex)blockIdx.x * EACH + own; item < count; item += (StepIndex)gridDim.x * EACH) {
        body(item);
        if (REGULAR) break;
    }
}

DEVICE StepIndex step_offset(const Tokens& tokens, u32 entry, u32 head, u32 t) {
    return entry * (StepIndex)tokens.batch_stride + t * (StepIndex)tokens.token_stride +
           tokens.by_readers.quotient(head) * (StepIndex)tokens.head_stride;
}

template <class T> DEVICE T* step_token(const Tokens& tokens, u32 entry, u32 head, u32 t) {
    return (T*)tokens.data.address + step_offset(tokens, entry, head, t);
}

// An element of a tensor, as it is stored. One that may be absent needs an address that can be read `instead`.
struct StoredFloat {
    Halves<u16> halves;

    template <class Index> static DEVICE StoredFloat of(const AnyFloats& from, Index index) {
        return {Halves<u16>::at(from.address, index, from.dtype == AnyFloats::F32)};
    }
    template <class Index> static DEVICE StoredFloat of(const AnyFloats& from, Index index, u64 instead) {
        return of(from.address ? from : AnyFloats{instead, AnyFloats::F16}, from.address ? index : 0);
    }

    DEVICE float value(const AnyFloats& from, float otherwise) const {
        const u32 bits = from.dtype == AnyFloats::F32 ? (u32)halves.high << 16 | halves.low : halves.low;
        return from.address ? from.value(bits) : otherwise;
    }
};

struct Slot {
    i64 index;
    // Padding and a bad slot are neither read nor written, and their outputs are zeros. A new sequence is only written.
    bool is_read, is_written, is_bad;
};

struct StoredSlot {
    Halves<u32> index, is_new;
};

// A kernel is INDEXED if either tensor is given, and then that one stands in for the other. Without `given`, the pool
// is the batch.
struct Slots {
    Indices given, is_new;
    u32 has_given, has_is_new;
    i64 count;
    FaultFlag bad_slot;

    template <bool INDEXED> DEVICE StoredSlot fetch(u32 entry) const {
        if (!INDEXED) return {};
        return {given.fetch(entry), is_new.fetch(entry)};
    }

    template <bool INDEXED> DEVICE Slot find(const StoredSlot& stored, u32 entry) const {
        if (!INDEXED) return {entry, true, true, false};
        const i64 named = given.value(stored.index);
        const i64 index = has_given ? named : entry;
        const bool starts_afresh = (has_is_new != 0) & ((stored.is_new.low | stored.is_new.high) != 0);
        const bool is_in_pool = (u64)index < count;
        return {is_in_pool ? index : 0, is_in_pool && !starts_afresh, is_in_pool, index >= count};
    }

    DEVICE void report(const Slot& slot) const {
        if (slot.is_bad) bad_slot.raise();
    }

    // All three at once, for a kernel that is not tuned.
    DEVICE Slot operator[](u32 entry) const {
        const Slot slot = given.address ? find<true>(fetch<true>(entry), entry) : find<false>({}, entry);
        report(slot);
        return slot;
    }
};

}  // namespace xma
