// The forward pass of RNN and GRU on the matrix cores. rnn.cuh has the formulas, and rnn_tiles.cuh the tiling.
//
// Chunks alternate between two buffers. y replaces the candidate's x in its buffer, and goes out a chunk later:
//
//   await_copies, sync_block     chunk n has arrived, and all warps have finished chunk n − 1
//   other buffer                 write y of chunk n − 1, then start fetching chunk n + 1
//   current buffer               take the steps of chunk n, with one exchange each, or two for GRU
#include "recurrent/rnn_tiles.cuh"

namespace xma {

DEVICE float logistic(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

template <int GATES, int STEPS, class T> struct ForwardShared {
    StepTiles<T, STEPS> x[2][GATES];
    SharedWeight<T, WIDE> weight;
};

template <int GATES, int STEPS, class T>
KERNEL void rnn_tiles_forward(const RnnArguments& a, ForwardShared<GATES, STEPS, T>& shared) {

    FOR_EACH_BLOCK(item, ceil_div<i64>(a.sequences.count, SEQUENCES) * a.heads) {
        const BlockWork<T, STEPS> work(a, item);
        const i64 y_piece = work.piece_of(a.y);
        i64 x_pieces[GATES];
        WeightColumn<T> weights[GATES];
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            x_pieces[gate] = work.piece_of(a.gates[gate].x);
            weights[gate].take(work.fetch_weight(shared.weight, gate));
        }
        Accumulator h = work.load_state(a.state);
        // The state at the end of this lane's sequence. h runs on to the end of the longest.
        Accumulator last = h;
        // All the columns of what the next product multiplies.
        Fragment<T> row[WIDE];
        shared.x[1][0].template exchange<false>(0, h, row);

        // The first iteration only fetches, and the last only writes.
        int buffer = 1;
        for (Step start = -STEPS; start < work.longest + STEPS; start += STEPS, buffer ^= 1) {
            await_copies<0>();
            sync_block();
            if (start > 0) work.write(shared.x[buffer ^ 1][CANDIDATE], a.y, y_piece, start - STEPS);
            if (start + STEPS < work.longest) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    work.fetch(shared.x[buffer ^ 1][gate], a.gates[gate].x, x_pieces[gate], start + STEPS);
                }
            }
            commit_copies();
            if (start < 0 || start >= work.longest) continue;

            auto& x = shared.x[buffer];
            const int count = work.steps_within(work.longest, start);
            const int lane_steps = work.steps_within(work.length, start);
            // The compiler will not move a load from shared memory above a store, so each step is loaded a step ahead.
            Fragment<T> next[GATES];
            const auto load_step = [&](int t) {
                UNROLL
                for (int gate = 0; gate < GATES; gate++) {
                    next[gate] = load_half(x[gate].tile(t));
                }
            };
            load_step(0);
            sync_warp();
            constexpr int AT_ONCE = GATES == 1 ? 4 : 2;
            NO_UNROLL
            for (int first = 0; first < count; first += AT_ONCE) {
                UNROLL
                for (int i = 0; i < AT_ONCE; i++) {
                    const int t = first + i;
                    Accumulator sums[GATES];
                    UNROLL
                    for (int gate = 0; gate < GATES; gate++) {
                        sums[gate] = to_accumulator(next[gate]);
                    }
                    load_step(i + 1 < AT_ONCE ? t + 1 : lesser(t + 1, STEPS - 1));
                    if constexpr (GATES == 3) {
                        const Accumulator reset = weights[RESET].multiply_add(row, sums[RESET]);
                        const Accumulator forget = weights[FORGET].multiply_add(row, sums[FORGET]);
                        x[RESET].template exchange<false>(
                            t, elementwise([&](int e) { return logistic(reset.v[e]) * h.v[e]; }), row);
                        const Accumulator z = weights[CANDIDATE].multiply_add(row, sums[CANDIDATE]);
                        h = twinned(elementwise([&](int e) {
                            const float f = logistic(forget.v[e]);
                            return fmaf(1 - f, rough_tanh(z.v[e]), f * h.v[e]);
                        }));
                    } else {
                        const Accumulator z = weights[CANDIDATE].multiply_add(row, sums[CANDIDATE]);
                        h = twinned(elementwise([&](int e) { return rough_tanh(z.v[e]); }));
                    }
                    if (WIDE == 1) sync_warp();
                    x[CANDIDATE].exchange(t, h, row);
                    last = twinned(elementwise([&](int e) { return t < lane_steps ? h.v[e] : last.v[e]; }));
                }
            }
        }
        work.store_state(last);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
