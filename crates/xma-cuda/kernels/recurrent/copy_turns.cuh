// Starting a copy by the TMA holds a warp up. Where no warp is set aside for that, the block's last four take turns.
#pragma once
#include "pipeline/pipeline.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

// For the copies that one mbarrier counts. Every warp that takes part makes the same calls.
struct CopyTurns {
    static constexpr int MOVERS = 4;

    const int from_last = WARPS - 1 - uniform(warp());
    int turn = 0;
    u32 bytes = 0;

    DEVICE bool takes_part() const { return from_last < MOVERS; }

    // Has one thread call body(), which starts copying `count` bytes.
    template <class Body> DEVICE void copy(u32 count, Body body) {
        bytes += count;
        if (from_last != turn++ % MOVERS) return;
        if (is_elected()) body();
        sync_warp();
    }

    // Copies a box for each panel, from column `left` on.
    template <class Rows>
    DEVICE void boxes(Rows& to, const TensorMap& map, const Mbarrier& full, int left, int token, int head, int batch) {
        copy(sizeof(to), [&] {
            UNROLL
            for (int panel = 0; panel < Rows::COUNT; panel++) {
                tma_load(ptx::shared_address(&to.panels[panel]), map, full, left + 64 * panel, token, head, batch);
            }
        });
    }

    DEVICE void bulk(void* to, const void* from, u32 count, const Mbarrier& full) {
        copy(count, [&] { bulk_load(ptx::shared_address(to), from, count, full); });
    }

    // Comes last, and leaves the turns ready for another mbarrier.
    DEVICE void announce(Mbarrier& full) {
        copy(0, [&] { full.arrive_expecting(bytes); });
        turn = 0;
        bytes = 0;
    }
};

}  // namespace xma
