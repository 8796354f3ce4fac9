// Prefix sums over a warp, and over a block.
#pragma once
#include "tile/reduce.cuh"

namespace xma {

// The sum over the lanes up to this one, and over all, in groups of LANES. No later lane touches an earlier one's bits.
template <class T> struct LaneSums {
    T inclusive, total;
};
using PrefixSum = LaneSums<float>;

template <int LANES, class T> DEVICE LaneSums<T> prefix_sum(T x) {
    LaneSums<T> sum = {x, x};
    UNROLL
    for (int mask = 1; mask < LANES; mask *= 2) {
        const T other = shuffle_xor(sum.total, mask);
        if (lane() & mask) sum.inclusive += other;
        sum.total += other;
    }
    return sum;
}

struct Prefix {
    // The sum of the values of the threads before this one, and of all.
    u32 before, total;
};

// The whole block must call this.
DEVICE Prefix block_prefix_sum(u32 value, ReductionScratch& scratch) {
    const LaneSums<u32> in_warp = prefix_sum<WARP>(value);
    if (lane() == 0) scratch.words[warp()] = in_warp.total;
    sync_block();
    Prefix in_block = {in_warp.inclusive - value, 0};
    UNROLL
    for (int other = 0; other < WARPS; other++) {
        in_block.before += other < warp() ? (u32)scratch.words[other] : 0;
        in_block.total += (u32)scratch.words[other];
    }
    sync_block();
    return in_block;
}

}  // namespace xma
