// A paged cache of keys or values.
#pragma once
#include "tile/memory.cuh"

namespace xma {

// [token, head, dense row].
struct TokenHeads {
    u64 address;
    i64 token_stride, head_stride;

    template <class T> DEVICE T* row(i64 token, i64 head) const {
        return (T*)address + token * token_stride + head * head_stride;
    }
};

// [block, place in the block, head, dense row].
struct Cache {
    u64 address;
    i64 block_stride, place_stride, head_stride;
    const float* scales;

    template <class T> DEVICE T* row(i64 block, i64 place, i64 head) const {
        return (T*)address + block * block_stride + place * place_stride + head * head_stride;
    }
    DEVICE float scale(i64 head) const { return scales ? scales[head] : 1; }
};

// Where tokens' keys and values go.
struct Slots {
    Cache caches[2];
    Indices slots;
    FaultFlag fault;
    i64 block_size, capacity, heads, dim;

    // Null for a slot that is skipped.
    template <class T> DEVICE T* row(int which, i64 slot, i64 head) const {
        if (slot >= capacity) fault.raise();
        if (slot < 0 || slot >= capacity) return nullptr;
        const i64 block = divide(slot, block_size);
        return caches[which].row<T>(block, slot - block * block_size, head);
    }
};

}  // namespace xma
