// A stable counting sort. The choices are cut into runs; each run's experts are counted, the counts become starting
// places in the order of expert and then run, and a warp walks each run in order. Bad choices count as one more expert.
#include "tile/memory.cuh"
#include "tile/reduce.cuh"

namespace xma {

struct SortArguments {
    Indices choices;
    i32 *order, *places, *offsets;
    // [expert, run], zero at first.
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
template <class = void> KERNEL void sort_scan(const SortArguments& a, u32 (&totals)[THREADS]) {
    const i64 all = (a.experts + 1) * a.runs;
    const i64 each = ceil_div<i64>(all, THREADS);
    const i64 first = thread() * each;
    const i64 end = lesser(all, first + each);
    u32 sum = 0;
    UNROLL_BY(8)
    for (i64 entry = first; entry < end; entry++) {
        sum += a.cursors[entry];
    }
    totals[thread()] = sum;
    sync_block();
    sum = 0;
    for (int before = 0; before < thread(); before++) {
        sum += totals[before];
    }
    for (i64 entry = first; entry < end; entry++) {
        const u32 count = a.cursors[entry];
        a.cursors[entry] = sum;
        sum += count;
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
