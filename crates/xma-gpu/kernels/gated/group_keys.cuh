// What the states add to dq and dk; group.cuh has the formulas. A block takes one span of a group's strips in turn,
// and a warp 16 tokens.
#pragma once
#include "gated/group_feed.cuh"
#include "gated/row_gradients.cuh"

namespace xma {

template <int DEPTH, int STAGES> struct GroupKeys {
    static constexpr int ACROSS = GROUP_STRIP / TILE;

    struct Stage {
        StripValues dy, v;
        Cores<GROUP_STRIP, DEPTH> state, dstate;
    };

    // dq and dk go out through it.
    Panels<GROUP_SPAN, DEPTH> q;
    Stage stages[STAGES];
    SpanGates gates[STAGES];
    GroupJob job;

    // Adds each row of `values`, times factor(token), times the state. The products are left running.
    template <class Products, class Factor>
    static DEVICE void start_adding(RowGradients<DEPTH>& gradients, Fragment<T> (&weighed)[ACROSS],
                                    const StripValues& values, const Cores<GROUP_STRIP, DEPTH>& state, Factor factor) {
        RowNumbers factors;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            factors.v[r] = factor(warp() * TILE + lane_row(r));
        }
        UNROLL
        for (int i = 0; i < ACROSS; i++) {
            weighed[i] = by_rows(load_fragment<LEFT, false>(values.tile(warp() * TILE, i * TILE)), factors);
        }
        Products::begin(gradients.tiles, weighed);
        UNROLL
        for (int i = 0; i < ACROSS; i++) {
            Products::times_columns(gradients.tiles, weighed[i], state, i * TILE);
        }
        Products::commit();
    }

    template <class Products, class Ring> DEVICE void run_job(const GatedArguments& a, Ring& ring) {
        const int top = warp() * TILE;
        const int turns = Products::uniform(job.strips);
        const auto fetch = [&](int stage, int turn) {
            const GroupStrip strip(a, job.first_strip + turn);
            ring.feed.input(stages[stage].dy, FEED_DY, job.s, strip.head, strip.left);
            ring.feed.input(stages[stage].v, FEED_V, job.s, strip.head, strip.left);
            ring.feed.whole(stages[stage].state, strip.checkpoint<DEPTH>(a, job.span, false));
            ring.feed.whole(stages[stage].dstate, strip.checkpoint<DEPTH>(a, job.span, true));
            ring.feed.whole(gates[stage], &strip.gates(a, job.span));
            if (turn == 0) ring.feed.input(q, FEED_Q, job.s, job.key_head);
        };
        ring.start(turns, fetch);
        RowGradients<DEPTH> dq, dk;
        // What a strip reads is how far it moves q · dq.
        RowNumbers earlier = {};
        NO_UNROLL
        for (int turn = 0; turn < turns; turn++) {
            const int place = ring.take(turn, turns, fetch);
            const Stage& stage = stages[place];
            const SpanGates& own = gates[place];
            Fragment<T> dy[ACROSS], v[ACROSS];
            start_adding<Products>(dq, dy, stage.dy, stage.state, [&](int t) { return a.scale * own.from_start(t); });
            start_adding<Products>(dk, v, stage.v, stage.dstate,
                                   [&](int t) { return own.strength[t] * own.to_end(t); });
            const float through = sum_over<WARP>(overlap(stage.state, stage.dstate));
            Products::await(dq.tiles, dk.tiles, dy, v);

            SpanGates& kept = GroupStrip(a, job.first_strip + turn).gates(a, job.span);
            const RowNumbers dots = dq.dots_with(q, top);
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                if (!(lane() & ROW_MATES)) kept.reads[top + lane_row(r)] = dots.v[r] - earlier.v[r];
            }
            earlier = dots;
            if (lane() == 0) kept.through[warp()] = through;
        }
        const auto write = [&](const RowGradients<DEPTH>& gradients, const Tokens& to) {
            sync_warp();
            gradients.store(q, top);
            job.write(q, top, to, job.entry, 0, a.key);
        };
        write(dq, a.dq);
        write(dk, a.dk);
    }

    template <class Products, class Feed> DEVICE void run(const GatedArguments& a, Feed& feed) {
        StageRing<STAGES, Feed> ring = {feed};
        job.each<Products>(a, [&] { run_job<Products>(a, ring); });
    }
};

}  // namespace xma
