// A stable counting sort. The choices are cut into runs; each run's experts are counted, the counts become starting
// places in the order of expert and then run, and a warp walks each run in order. Bad choices count as one more expert.
#include "tile/memory.cuh"
#include "tile/prefix.cuh"

namespace xma {

struct SortArguments {
    Indices choices;
    i32 *order, *places, *offsets;
    // [expert, run], padded to a multiple of 4, and zero at first.
    u32* cursors;
    FaultFlag fault;
    i64 count, experts, runs, run_length;

    DEVICE u32 expert(i64 choice) const { return lesser<u64>(choices[choice], experts); }
};

template <class = void> KERNEL void sort_count(const SortArguments& a) {
    FOR_EACH_THREAD(choice, a.count) {
        const u32 expert = a.expert(choice);
        if (expert == a.experts) a.fault.raise();
        atomicAdd(a.cursors + expert * a.runs + divide(choice, a.run_length), 1u);
    }
}

// One block. Replaces each count by the sum of those before it, and sets the offsets.
template <class = void> KERNEL void sort_scan(const SortArguments& a, ReductionScratch& scratch) {
    const i64 all = (a.experts + 1) * a.runs;
    u32 earlier = 0;
    for (i64 start = 0; start < all; start += 4 * THREADS) {
        const i64 first = start + 4 * thread();
        Pack<u32, 4> counts = first < all ? load<4, true>(a.cursors + first, 4) : Pack<u32, 4>{};
        const Prefix prefix = block_prefix_sum(counts.v[0] + counts.v[1] + counts.v[2] + counts.v[3], scratch);
        u32 sum = earlier + prefix.before;
        earlier += prefix.total;
        UNROLL
        for (int i = 0; i < 4; i++) {
            const u32 count = counts.v[i];
            counts.v[i] = sum;
            sum += count;
        }
        if (first < all) store<true>(a.cursors + first, counts, 4);
    }
    sync_block();
    for (i64 expert = thread(); expert <= a.experts; expert += THREADS) {
        a.offsets[expert] = a.cursors[expert * a.runs];
    }
}

template <class = void> KERNEL void sort_place(const SortArguments& a) {
    FOR_EACH_WARP(run, a.runs) {
        for (i64 start = run * a.run_length; start < lesser(a.count, (run + 1) * a.run_length); start += WARP) {
            const i64 choice = start + lane();
            const bool exists = choice < a.count;
            const u32 expert = exists ? a.expert(choice) : ~0u;
            int before = 0;
            int after = 0;
            UNROLL
            for (int mask = 1; mask < WARP; mask++) {
                const bool equal = shuffle_xor(expert, mask) == expert;
                before += equal && (lane() ^ mask) < lane();
                after += equal && (lane() ^ mask) > lane();
            }
            volatile u32* cursor = a.cursors + expert * a.runs + run;
            const u32 place = exists ? *cursor + before : 0;
            sync_warp();
            if (exists) {
                a.order[place] = choice;
                a.places[choice] = place;
            }
            if (exists && after == 0) *cursor = place + 1;
            sync_warp();
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
