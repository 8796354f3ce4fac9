// The kernels of xma-gpu's kernels/gated/group.cuh, fed by the TMA and with their products on wgmma.
#include "gated/group_block.cuh"
#include "recurrent/copy_turns.cuh"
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
    // The turns until wgmma has been shown the last of the threads' copies.
    int unpublished = 0;
    CopyTurns copies = {};

    template <class Rows> DEVICE void input(Rows& to, int which, const Sequence& s, int head, int left = 0) {
        if (__builtin_expect(s.length < GROUP_SPAN, false)) {
            unpublished = STAGES;
            return ThreadFeed::input(to, which, s, head, left);
        }
        copies.boxes(to, maps[which], full[stage], left, s.start, head, s.batch);
    }

    template <class Whole> DEVICE void whole(Whole& to, const void* from) {
        copies.bulk(&to, from, sizeof(to), full[stage]);
    }

    DEVICE bool takes_part(const Sequence& s) const { return copies.takes_part() || s.length < GROUP_SPAN; }
    DEVICE void open(int next) { stage = next; }
    DEVICE void close() { copies.announce(full[stage]); }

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
