// M2RNN's backward pass for a state of 64 × 64, whose history leaves room for only one block on a multiprocessor.
// m2rnn_backward.cuh has the phases.
//
// A warp that is alone on its scheduler mostly waits for its own results. So each warp on the chain has a helper, which
// does all that is not on it. The history is two halves, and the helpers read one while the chain uses the other. The
// halves swap their steps after each group, since the walk frees the later one first. A group has three barriers:
//
//   the chain                   the helpers
//   record steps 0 to 3         sum_over_rows, steps 0 to 3 of the group before; write its dv
//   ───────────────────────────────────────────────
//   record steps 4 to 7         fetch the next chunk; or, in the chunk's other group, make the states at which that
//   walk steps 7 to 4           one's groups start
//   ───────────────────────────────────────────────
//   walk steps 3 to 0           sum_over_rows, steps 4 to 7
//   ───────────────────────────────────────────────
#include "recurrent/m2rnn_backward.cuh"

namespace xma {

constexpr int HALF = GROUP / 2;

template <class T, class DQ, class DK> struct HelpedBackward {
    static constexpr int WIDE = ROW_WARPS;
    static_assert(WARPS == 2 * ROW_WARPS && in_pairs<T>,
                  "each helper takes a tile column, and each chunk has a checkpoint");
    using Buffer = typename History<WIDE, T>::Buffer;

    struct Shared {
        Job<T> job;
        SharedWeight<T, WIDE> weight;
        Buffer steps[2];
        History<WIDE, T> history;
        // The state before each group of the chunk.
        Pack<T, PER_LANE> starts[2][WIDE][ROW_THREADS];
    };

    const M2RnnBackwardArguments& a;
    Shared& shared;
    const Job<T>& job = shared.job;

    // The chain takes both groups of every chunk. Steps past the end change nothing.
    static DEVICE int flip_of(int first) { return first / 2; }
    DEVICE Buffer& buffer(i64 step) const { return shared.steps[(step & CHUNK) != 0]; }
    DEVICE i64 last_chunk() const { return job.begin + (ceil_div<i64>(job.end - job.begin, CHUNK) - 1) * CHUNK; }

    DEVICE void take_group(Accumulator (&g)[WIDE], i64 start, int first) const {
        const Buffer& steps = buffer(start);
        const int count = lesser<i64>(CHUNK, job.end - start);
        Fragment<T> after[WIDE];
        Checkpoint<T, WIDE> before;
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            before.tiles[j] = shared.starts[first / GROUP][j][thread()];
        }
        const Weight<T, WIDE, false> forth(shared.weight);
        State<T, WIDE> state(before, forth);
        const auto at_half = [](int t) {
            if (t == HALF) sync_block();
        };
        shared.history.record(state, forth, {steps, steps.k[first], steps.v[first], first}, flip_of(first), after,
                              at_half);
        const KeyGradients keys =
            shared.history.walk(g, shared.weight, steps, first, count, a.limit, flip_of(first), after, at_half);
        sync_block();
        keys.write<DQ, DK>(a, job, start + first, count - first);
    }

    DEVICE void run_chain() const {
        Accumulator g[WIDE];
        load_state(g, job.band.starts_from(a.inputs, a.dfinal_state), a.inputs, job.band);
        // The helpers fetch the first chunk, and then make its states, which takes two barriers.
        sync_block();
        sync_block();
        sync_block();
        for (i64 start = last_chunk(); start >= job.begin; start -= CHUNK) {
            NO_UNROLL
            for (int first = GROUP; first >= 0; first -= GROUP) {
                take_group(g, start, first);
            }
        }
        store_state(g, job.band.ends_in(a.inputs, a.dstate), a.inputs, job.band);
    }

    DEVICE void share_start(int group, const Checkpoint<T, WIDE>& state) const {
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            shared.starts[group][j][thread() - ROW_THREADS] = state.tiles[j];
        }
    }

    // It takes longer than the chain's share of the time, so its barrier comes before its end.
    DEVICE void make_starts(i64 start) const {
        if (start < job.begin) return sync_block();
        Checkpoint<T, WIDE> checkpoint;
        checkpoint.fetch(checkpoint.before(start, a.inputs, job.band), a.inputs, job.band);
        const Weight<T, WIDE, false> weight(shared.weight);
        share_start(0, checkpoint);
        State<T, WIDE> state(checkpoint, weight);
        state.skip(weight, buffer(start), 0, [](int t) {
            if (t == GROUP - 2) sync_block();
        });
        share_start(1, state.checkpoint());
    }

    // Ends with a barrier.
    DEVICE void fetch(i64 start) const {
        if (start < job.begin) return sync_block();
        buffer(start).finish_fetch(a.inputs, buffer(start).start_fetch(a.inputs, a.dy, job.source, start));
    }

    DEVICE void write_dv(const Columns& dv, i64 first, int count) const {
        const AnyFloats out = a.dv.data + (job.results[2] + first * a.dv.token_stride);
        each_entry(dv, [&](int row, int t, float sum) {
            const int column = row_warp() * TILE + row;
            if (t < count && (REGULAR || column < a.inputs.value)) out.set(t * a.dv.step() + column, sum);
        });
    }

    DEVICE void help_group(WeightGradient<WIDE>& dweight, i64 start, int first) const {
        const int count = lesser<i64>(CHUNK, job.end - start);
        sync_block();
        if (first > 0) {
            fetch(start - CHUNK);
        } else {
            make_starts(start - CHUNK);
        }
        const typename History<WIDE, T>::template Keys<ROW_WARPS> keys(buffer(start), first);
        Columns dv = {};
        NO_UNROLL
        for (int half = HALF; half >= 0; half -= HALF) {
            shared.history.template sum_over_rows<HALF>(dweight, dv, keys, row_warp(), half, flip_of(first));
            if (half > 0) sync_block();
        }
        write_dv(dv, start + first, count - first);
        if (first == 0) shared.history.dforget.write(a.dforget, job.results[3] + start * a.dforget.token_stride, count);
    }

    DEVICE void run_helpers() const {
        const int value = REGULAR ? WIDE * TILE : a.inputs.value;
        WeightGradient<WIDE> dweight;
        bool flushed = job.band.visit > 0;
        fetch(last_chunk());
        make_starts(last_chunk());
        sync_block();
        // The last time round only flushes, since a segment may have no steps.
        for (i64 start = last_chunk();; start -= CHUNK) {
            if (start < job.begin || (start + CHUNK) % FLUSH_INTERVAL == 0) {
                dweight.flush(a.dweight_parts + job.band.head_sequence_band * value * value, value, row_warp(),
                              flushed);
                flushed = true;
            }
            if (start < job.begin) break;
            NO_UNROLL
            for (int first = GROUP; first >= 0; first -= GROUP) {
                help_group(dweight, start, first);
            }
        }
    }
};

template <class T, class DQ, class DK>
KERNEL void m2rnn_helped_backward(const M2RnnBackwardArguments& a, typename HelpedBackward<T, DQ, DK>::Shared& shared) {
    const HelpedBackward<T, DQ, DK> backward{a, shared};
    FOR_EACH_BAND(item, a.inputs) {
        if (thread() == 0) shared.job = backward_job<T>(a, item);
        sync_block();
        shared.weight.fetch(a.inputs.weight, a.inputs.weight_readers.quotient(shared.job.band.head), a.inputs.value);
        if (thread() < ROW_THREADS) {
            backward.run_chain();
        } else {
            backward.run_helpers();
        }
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
