// The backward kernels of xma-gpu's kernels/gated, with their large products on wgmma.
#include "gated/channel_reads.cuh"
#include "gated/span_block.cuh"
#include "recurrent/copy_turns.cuh"
#include "recurrent/gated_products.cuh"

namespace xma {

struct SpanArguments {
    // A box is a span of one head.
    TensorMap q, k, dv, dy, z[2];
    GatedArguments scan;
};

// Fills the stages by the TMA. A short span's boxes take in the next sequence's tokens, which are then cleared.
template <class Plan> struct BoxLoader : SpanLoader<Plan> {
    using Base = SpanLoader<Plan>;
    using Stage = typename Plan::Stage;
    using Base::a, Base::shared, Base::buffer;
    static constexpr int STAGES = Plan::STAGES;

    // The rows that a checkpoint has of a stage.
    static DEVICE int state_rows(const GatedArguments& a, int left) {
        return lesser(Plan::STEP, ceil_div<int>(a.value, TILE) * TILE - left);
    }

    struct Copies {
        const SpanArguments& maps;
        const SpanWork& work;
        Mbarrier& full;
        CopyTurns turns = {};

        template <class Rows> DEVICE void boxes(Rows& to, const TensorMap& map, int left, int head) {
            turns.boxes(to, map, full, left, work.start, head, work.batch);
        }

        DEVICE void values(typename Plan::Values& to, int which, int head, int left) {
            const u32 own = work.head + head;
            if (which == SPAN_Z) return boxes(to, maps.z[own % 2], left, maps.scan.z[0].readers > 1 ? own / 2 : own);
            boxes(to, which == SPAN_DV ? maps.dv : maps.dy, left, own);
        }

        DEVICE void state(typename Plan::State& to, const T* from, int left) {
            constexpr int AT_ONCE = Plan::CHANNELS == Plan::DEPTH ? Plan::STEP : 8;
            const int rows = state_rows(maps.scan, left);
            NO_UNROLL
            for (int top = 0; top < rows; top += AT_ONCE) {
                const u32 count = lesser(AT_ONCE, rows) * Plan::CHANNELS * sizeof(T);
                turns.bulk(to.v + top * Plan::CHANNELS, from + top * Plan::DEPTH, count, full);
            }
        }

        DEVICE void factors(TokenFactors* to, const TokenFactors* from) {
            turns.bulk(to, from, work.tokens * sizeof(*to), full);
        }
    };

    const SpanArguments& maps;
    u32 phase = 0;

    // One for each stage, and the last for the queries and keys.
    DEVICE Mbarrier& full(int which) const { return (Mbarrier&)shared.barriers[which]; }

    DEVICE void fill(int into) {
        if (Copies copies = {maps, shared.work, full(into)}; copies.turns.takes_part()) {
            this->copy_step(shared.stages[into], copies);
            copies.turns.announce(copies.full);
        }
        this->advance();
    }

    DEVICE void start() {
        if (own_thread() <= STAGES) {
            full(own_thread()).reset(1);
            publish_barriers();
        }
        WarpgroupProducts::publish();
        sync_block();
        NO_UNROLL
        for (int stage = 0; stage < STAGES - 1; stage++) {
            fill(stage);
        }
    }

    // Zeros the bytes of `whole` from `first` on.
    template <class Whole> static DEVICE void clear_from(Whole& whole, u32 first) {
        NO_UNROLL
        for (u32 piece = first / 16 + own_thread(); piece < sizeof(whole) / 16; piece += THREADS) {
            ((Words<4>*)&whole)[piece] = {};
        }
    }

    DEVICE void clear_ends(int left, bool has_keys) const {
        const int tokens = shared.work.tokens;
        const auto clear_rows = [&](auto& rows) {
            for (auto& panel : rows.panels) {
                clear_from(panel, tokens * LINE_BYTES);
            }
        };
        Stage& stage = shared.stages[buffer];
        clear_rows(stage.x);
        clear_rows(stage.z);
        clear_from(stage.factors, tokens * sizeof(TokenFactors));
        clear_from(stage.state, state_rows(a, left) * Plan::CHANNELS * sizeof(T));
        clear_from(stage.dstate, state_rows(a, left) * Plan::CHANNELS * sizeof(T));
        if (has_keys) {
            await_keys();
            clear_rows(shared.q);
            clear_rows(shared.k);
        }
        WarpgroupProducts::publish();
        sync_block();
    }

    // The queries and keys come after the first stages, which are needed sooner.
    DEVICE const Stage& next_stage(int left, bool is_first) {
        sync_block();
        fill(buffer == 0 ? STAGES - 1 : buffer - 1);
        if (is_first) {
            Copies copies = {maps, shared.work, full(STAGES)};
            copies.boxes(shared.q, maps.q, shared.work.first_channel, shared.work.key_head);
            copies.boxes(shared.k, maps.k, shared.work.first_channel, shared.work.key_head);
            copies.turns.announce(copies.full);
        }
        full(buffer).await(phase);
        phase ^= buffer == STAGES - 1;
        if (uniform(shared.work.tokens) < Plan::SPAN || state_rows(a, left) < Plan::STEP) clear_ends(left, is_first);
        return this->take_stage();
    }

    DEVICE void await_keys() const { full(STAGES).await(0); }

    DEVICE void end() const {
        if (own_thread() <= STAGES) invalidate(full(own_thread()));
    }
};

template <int... PLAN>
KERNEL void gated_span_wgmma(const SpanArguments& a, typename SpanPlan<PLAN...>::Shared& shared) {
    using Plan = SpanPlan<PLAN...>;
    await_earlier_kernels();
    span_block<Plan, WarpgroupProducts>(a.scan, shared, BoxLoader<Plan>{{a.scan, shared}, a});
}

template <int... PLAN>
KERNEL void gated_reads_wgmma(const GatedArguments& a, typename ReadsPlan<PLAN...>::Shared& shared) {
    reads_block<ReadsPlan<PLAN...>, WarpgroupProducts>(a, shared);
}

}  // namespace xma

#include "platform/entry.cuh"
