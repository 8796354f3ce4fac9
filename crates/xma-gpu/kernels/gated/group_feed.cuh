// How the kernels of group.cuh fill their stages.
#pragma once
#include "gated/group.cuh"

namespace xma {

enum { FEED_Q, FEED_K, FEED_V, FEED_DY };

// All the block's threads make the copies. Hopper has another feed, which hands most of them to the TMA.
struct ThreadFeed {
    const GatedArguments& a;

    // A span of one of a tensor's heads, from column `left` on.
    template <class Rows>
    DEVICE void rows(Rows& to, const Tokens& from, const Sequence& s, int head, int left, int width) {
        const Input* first = from.first<Input>(s, 0) + head * from.head_stride + left;
        to.template fetch<GROUP_SPAN, THREADS>(0, own_thread(), first, from.step(), s.length, width - left);
    }

    template <class Rows> DEVICE void input(Rows& to, int which, const Sequence& s, int head, int left = 0) {
        const Tokens& from = which == FEED_Q ? a.q : which == FEED_K ? a.k : which == FEED_V ? a.v : a.y;
        rows(to, from, s, head, left, which <= FEED_K ? a.key : a.value);
    }

    template <class Whole> DEVICE void whole(Whole& to, const void* from) {
        fetch_bytes<THREADS>(&to, from, sizeof(to), own_thread());
    }

    // Whether this warp has a part in copying the inputs of such a span.
    DEVICE bool takes_part(const Sequence&) const { return true; }

    // The copies of one stage come between these.
    DEVICE void open(int) {}
    DEVICE void close() {}
    // These come before and after the barrier at which a stage is taken.
    DEVICE void publish() {}
    DEVICE void await(int, u32) {}
};

// Hands out a stage for each turn of a job, which fetch(stage, turn) has filled. Later turns' copies are under way
// meanwhile. One ring serves all of a block's jobs, with a barrier between them.
template <int STAGES, class Feed> struct StageRing {
    Feed& feed;
    // The stages that have been filled and taken, in this job and all before it.
    u32 filled = 0;
    u32 taken = 0;

    template <class Fetch> DEVICE void fill(int turn, int turns, Fetch fetch) {
        if (turn < turns) {
            const int stage = filled++ % STAGES;
            feed.open(stage);
            fetch(stage, turn);
            feed.close();
        }
        commit_copies();
    }

    template <class Fetch> DEVICE void start(int turns, Fetch fetch) {
        NO_UNROLL
        for (int turn = 0; turn < STAGES - 1; turn++) {
            fill(turn, turns, fetch);
        }
    }

    // Frees the stage that was taken last, by a barrier.
    DEVICE void release() {
        await_copies<STAGES - 2>();
        feed.publish();
        sync_block();
    }

    // Comes once in each turn, before or after `await`.
    template <class Fetch> DEVICE void refill(int turn, int turns, Fetch fetch) {
        fill(turn + STAGES - 1, turns, fetch);
    }

    DEVICE int await() {
        feed.await(taken % STAGES, taken / STAGES % 2);
        return taken++ % STAGES;
    }

    template <class Fetch> DEVICE int take(int turn, int turns, Fetch fetch) {
        release();
        refill(turn, turns, fetch);
        return await();
    }
};

}  // namespace xma
