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

// LANES is a power of two. Above WARP, the whole block must call this, and it uses a T of `scratch` for each warp.
template <int LANES, class T, class Combine> DEVICE T reduce(T value, Combine combine, T* scratch) {
    UNROLL
    for (int mask = 1; mask < lesser(LANES, WARP); mask *= 2) {
        value = combine(value, shuffle_xor(value, mask));
    }
    if constexpr (LANES > WARP) {
        constexpr int PARTS = LANES / WARP;
        if (lane() == 0) scratch[warp()] = value;
        sync_block();
        value = scratch[warp() / PARTS * PARTS + lane() % PARTS];
        sync_block();
        UNROLL
        for (int mask = 1; mask < PARTS; mask *= 2) {
            value = combine(value, shuffle_xor(value, mask));
        }
    }
    return value;
}

template <int LANES, class T> DEVICE T sum_over(T value, T* scratch = shared_memory<T>()) {
    return reduce<LANES>(value, [](T a, T b) { return a + b; }, scratch);
}

template <int LANES, class T> DEVICE T max_over(T value) {
    return reduce<LANES>(value, [](T a, T b) { return greater(a, b); }, shared_memory<T>());
}

}  // namespace xma
