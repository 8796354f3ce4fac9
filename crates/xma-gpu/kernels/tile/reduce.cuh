// Reductions over groups of neighbouring threads, in a fixed order. Every thread of a group gets the same bits.
#pragma once
#include "platform/platform.cuh"

namespace xma {

template <class T> DEVICE T shuffle_xor(T value, int mask) {
    auto words = bit_cast<Words<sizeof(T) / 4>>(value);
    UNROLL
    for (u32 i = 0; i < sizeof(T) / 4; i++) {
        words.v[i] = shuffle_xor(words.v[i], mask);
    }
    return bit_cast<T>(words);
}

// Where warps leave their results in a reduction that spans several: 8 bytes for each of up to 32.
struct alignas(16) ReductionScratch {
    u64 words[32];
};

// LANES is a power of two. Above WARP, the whole block must call this, with scratch in shared memory.
template <int LANES, class T, class Combine, class Scratch = none>
DEVICE T reduce(T value, Combine combine, Scratch* scratch = nullptr) {
    UNROLL
    for (int mask = 1; mask < lesser(LANES, WARP); mask *= 2) {
        value = combine(value, shuffle_xor(value, mask));
    }
    if constexpr (LANES > WARP) {
        constexpr int PARTS = LANES / WARP;
        static_assert(WARPS * sizeof(T) <= sizeof(Scratch), "a reduction across warps needs scratch");
        T* results = (T*)scratch;
        if (lane() == 0) results[warp()] = value;
        sync_block();
        value = results[warp() / PARTS * PARTS + lane() % PARTS];
        sync_block();
        UNROLL
        for (int mask = 1; mask < PARTS; mask *= 2) {
            value = combine(value, shuffle_xor(value, mask));
        }
    }
    return value;
}

template <int LANES, class T, class Scratch = none> DEVICE T sum_over(T value, Scratch* scratch = nullptr) {
    return reduce<LANES>(value, [](T a, T b) { return a + b; }, scratch);
}

template <int LANES, class T, class Scratch = none> DEVICE T max_over(T value, Scratch* scratch = nullptr) {
    return reduce<LANES>(value, [](T a, T b) { return greater(a, b); }, scratch);
}

// Combines the values of the lanes that share a row of a tile.
template <class Combine> DEVICE float over_row(float value, Combine combine) {
    UNROLL
    for (int mask = 1; mask < WARP; mask *= 2) {
        if (mask & ROW_MATES) value = combine(value, shuffle_xor(value, mask));
    }
    return value;
}

}  // namespace xma
