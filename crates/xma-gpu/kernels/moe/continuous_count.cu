// Adds to counts[bin] the number of elements that equal it. Integer sums do not depend on their order.
#include "tile/memory.cuh"

namespace xma {

// The counters that a block keeps.
constexpr int TALLIES = 8192;

struct CountArguments {
    u64 x;
    Indices counts;
    i64 length, bins;
    // A block counts in shared memory, in this many copies so that neighbouring lanes use different banks. With 0 there
    // are too many bins for that.
    i64 copies;
};

template <int AT_ONCE, class X> KERNEL void continuous_count(const CountArguments& a, u32 (&tallies)[TALLIES]) {
    constexpr int N = 16 / sizeof(X);
    const auto add = [&](i64 bin, u32 count) {
        if (a.counts.wide) {
            atomicAdd((u64*)a.counts.address + bin, (u64)count);
        } else {
            atomicAdd((u32*)a.counts.address + bin, count);
        }
    };
    const int copies = a.copies;
    for (int place = thread(); place < a.bins * copies; place += THREADS) {
        tallies[place] = 0;
    }
    sync_block();

    u32* mine = tallies + (copies ? lane() % copies : 0);
    FOR_EACH_BLOCK(item, ceil_div<i64>(a.length, AT_ONCE * THREADS * N)) {
        const i64 first = (item * AT_ONCE * THREADS + thread()) * N;
        Pack<X, N> held[AT_ONCE];
        UNROLL
        for (int slot = 0; slot < AT_ONCE; slot++) {
            const i64 index = first + slot * THREADS * N;
            held[slot] = load<N>((const X*)a.x + index, a.length - index);
        }
        UNROLL
        for (int slot = 0; slot < AT_ONCE; slot++) {
            const int left = lesser<i64>(greater<i64>(a.length - first - slot * THREADS * N, 0), N);
            UNROLL
            for (int i = 0; i < N; i++) {
                // X is unsigned, so a negative value is a large one. The host keeps `bins` below the first of those.
                const X bin = held[slot].v[i];
                if (i >= left || bin >= (X)a.bins) continue;
                if (copies) {
                    atomicAdd(mine + (int)bin * copies, 1u);
                } else {
                    add(bin, 1);
                }
            }
        }
    }

    sync_block();
    for (int bin = thread(); copies && bin < a.bins; bin += THREADS) {
        u32 count = 0;
        for (int copy = 0; copy < copies; copy++) {
            count += tallies[bin * copies + ((copy + bin) & (copies - 1))];
        }
        if (count) add(bin, count);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
