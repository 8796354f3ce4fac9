// The kernels of xma-gpu's kernels/gated/group.cuh, fed by the TMA and with their products on wgmma.
#include "gated/group_block.cuh"
#include "pipeline/pipeline.cuh"
#include "recurrent/gated_products.cuh"

namespace xma {

struct GroupArguments {
    // In the order of FEED_Q and the rest. A box is a span of one head.
    TensorMap maps[4];
    GatedArguments scan;
};

// A box would take in the next sequence's tokens, so the threads still copy a short span.
template <int STAGES> struct BoxFeed : ThreadFeed {
    const TensorMap* maps;
    Mbarrier* full;
    // Of the stage that is being filled.
    int stage = 0;
    int copies = 0;
    u32 bytes = 0;
    // The turns until wgmma has been shown the last of the threads' copies.
    int unpublished = 0;
    const int from_last = WARPS - 1 - uniform(warp());

    // Starting a copy holds a warp up, so the last four, which have the least else to do, take turns.
    template <class Body> DEVICE void in_one_thread(Body body) {
        if (from_last != copies++ % 4) return;
        if (is_elected()) body();
        sync_warp();
    }

    template <class Rows> DEVICE void input(Rows& to, int which, const Sequence& s, int head, int left = 0) {
        if (__builtin_expect(s.length < GROUP_SPAN, false)) {
            unpublished = STAGES;
            return ThreadFeed::input(to, which, s, head, left);
        }
        bytes += sizeof(to);
        in_one_thread([&] {
            UNROLL
            for (int panel = 0; panel < Rows::COUNT; panel++) {
                const u32 box = ptx::shared_address(&to.panels[panel]);
                tma_load(box, maps[which], full[stage], left + 64 * panel, s.start, head, s.batch);
            }
        });
    }

    template <class Whole> DEVICE void whole(Whole& to, const void* from) {
        bytes += sizeof(to);
        in_one_thread([&] { bulk_load(ptx::shared_address(&to), from, sizeof(to), full[stage]); });
    }

    DEVICE bool takes_part(const Sequence& s) const { return from_last < 4 || s.length < GROUP_SPAN; }

    DEVICE void open(int next) {
        stage = next;
        copies = 0;
        bytes = 0;
    }

    DEVICE void close() {
        in_one_thread([&] { full[stage].arrive_expecting(bytes); });
    }

    DEVICE void publish() {
        if (unpublished == 0) return;
        unpublished--;
        WarpgroupProducts::publish();
    }

    DEVICE void await(int taken, u32 phase) { full[taken].await(phase); }
};

template <int KIND, int DEPTH, int STAGES> struct GroupShared {
    GroupBlock<KIND, DEPTH, STAGES> block;
    Mbarrier full[STAGES];
};

template <int KIND, int DEPTH, int STAGES>
KERNEL void gated_group_wgmma(const GroupArguments& a, GroupShared<KIND, DEPTH, STAGES>& shared) {
    if (thread() < STAGES) {
        shared.full[thread()].reset(1);
        publish_barriers();
        WarpgroupProducts::publish();
    }
    sync_block();
    await_earlier_kernels();
    BoxFeed<STAGES> feed = {{a.scan}, a.maps, shared.full};
    shared.block.template run<WarpgroupProducts>(a.scan, feed);
}

}  // namespace xma

#include "platform/entry.cuh"
