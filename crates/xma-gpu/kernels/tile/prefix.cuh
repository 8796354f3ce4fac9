// Prefix sums over a block.
#pragma once
#include "tile/reduce.cuh"

namespace xma {

struct Prefix {
    // The sum of the values of the threads before this one, and of all.
    u32 before, total;
};

// The whole block must call this.
DEVICE Prefix prefix_sum(u32 value, ReductionScratch& scratch) {
    Prefix in_warp = {0, value};
    UNROLL
    for (int mask = 1; mask < WARP; mask *= 2) {
        const u32 other = shuffle_xor(in_warp.total, mask);
        in_warp.before += lane() & mask ? other : 0;
        in_warp.total += other;
    }
    if (lane() == 0) scratch.words[warp()] = in_warp.total;
    sync_block();
    Prefix in_block = {in_warp.before, 0};
    UNROLL
    for (int other = 0; other < WARPS; other++) {
        in_block.before += other < warp() ? (u32)scratch.words[other] : 0;
        in_block.total += (u32)scratch.words[other];
    }
    sync_block();
    return in_block;
}

}  // namespace xma
