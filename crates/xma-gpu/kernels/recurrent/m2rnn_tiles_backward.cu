// M2RNN's backward pass on the matrix cores, in which each warp takes all the phases of m2rnn_backward.cuh in turn:
//
//   start_fetch        chunk n − 1 into the other buffer
//   for each group:
//     sync_sharers     the last group's sum_over_rows has read the history
//     record, walk
//     sync_sharers     every warp's p is ready
//     sum_over_rows
//   finish_fetch       a barrier: chunk n − 1 has arrived, and `dv` and `dforget` have every warp's share
//   write              dv and dforget
//   sync_block         both may be filled again
#include "recurrent/m2rnn_backward.cuh"

namespace xma {

template <int WIDE, class T, class DQ, class DK> struct Backward {
    // In sum_over_rows, SHARERS neighbouring warps put their rows together, and each takes WARP_COLUMNS tile columns of
    // them. So dv and dW come out in PARTS parts.
    static constexpr int SHARERS = lesser(WARPS, WIDE);
    static constexpr int PARTS = WARPS / SHARERS;
    static constexpr int WARP_COLUMNS = WIDE / SHARERS;
    // A wide state's g waits for its phase in shared memory, and its dW in the block's scratch. That leaves the other
    // phases room to overlap their work.
    static constexpr bool PARKS = WIDE >= 4;
    // A wide state has no registers to spare during the walk, so it fetches each checkpoint twice if it can.
    static constexpr bool KEEPS_CHECKPOINT = WIDE <= 2 || !in_pairs<T>;
    using Operand = OperandOf<T>;
    using Buffer = typename History<WIDE, T>::Buffer;

    struct Shared {
        Job<T> job;
        SharedWeight<Operand, WIDE> weight;
        Buffer steps[2];
        RowSums<PARTS, WIDE * TILE> dv;
        History<WIDE, T> history;
        Accumulator g[PARKS ? WIDE : 1][PARKS ? THREADS : 1];
    };

    const M2RnnBackwardArguments& a;
    Shared& shared;
    const Band& band = shared.job.band;
    Accumulator g[WIDE];
    WeightGradient<WIDE> dweight[PARKS ? 1 : WARP_COLUMNS];
    bool flushed;

    DEVICE void park_g() {
        if (PARKS) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                shared.g[PARKS ? j : 0][thread()] = g[j];
            }
        }
    }

    DEVICE void unpark_g() {
        UNROLL
        for (int j = 0; PARKS && j < WIDE; j++) {
            g[j] = shared.g[PARKS ? j : 0][thread()];
        }
    }

    static DEVICE void sync_sharers() { SHARERS > 1 ? sync_block() : sync_warp(); }

    // Takes a checkpoint through a chunk, for the next one if that has none.
    DEVICE void move_on(Checkpoint<T, WIDE>& checkpoint, const Buffer& steps) const {
        const Weight<Operand, WIDE, false> weight(shared.weight);
        State<T, WIDE> state(checkpoint, weight);
        NO_UNROLL
        for (int first = 0; first < CHUNK; first += GROUP) {
            state.skip(weight, steps, first);
        }
        checkpoint = state.checkpoint();
    }

    DEVICE void record(const Checkpoint<T, WIDE>& checkpoint, const Buffer& steps, int first,
                       Fragment<Operand> (&last)[WIDE]) {
        const Weight<Operand, WIDE, false> weight(shared.weight);
        State<T, WIDE> state(checkpoint, weight);
        if (first > 0) state.skip(weight, steps, 0);
        const Group<T, WIDE> group(steps, steps.k[first], steps.v[first], first);
        sync_sharers();
        shared.history.record(state, weight, group, 0, last, Nothing{});
    }

    DEVICE KeyGradients walk(const Buffer& steps, int first, int count, Fragment<Operand> (&after)[WIDE]) {
        unpark_g();
        const KeyGradients keys =
            shared.history.walk(g, shared.weight, steps, first, count, a.limit, 0, after, Nothing{});
        park_g();
        sync_sharers();
        return keys;
    }

    // Calls body(j, sums) for each of this warp's tile columns of dW.
    template <bool READS = true, class Body> DEVICE void each_dweight_column(Body body) {
        UNROLL_BY(PARKS ? 1 : WARP_COLUMNS)
        for (int index = 0; index < WARP_COLUMNS; index++) {
            WeightGradient<WIDE>& column = dweight[PARKS ? 0 : index];
            Accumulator* parked =
                (Accumulator*)a.history + ((i64)blockIdx.x * WARP_COLUMNS + index) * WIDE * THREADS + thread();
            if (PARKS && READS) {
                UNROLL
                for (int i = 0; i < WIDE; i++) {
                    column.tiles[i] = parked[i * THREADS];
                }
            }
            body(warp() % SHARERS * WARP_COLUMNS + index, column);
            if (PARKS) {
                UNROLL
                for (int i = 0; i < WIDE; i++) {
                    parked[i * THREADS] = column.tiles[i];
                }
            }
        }
    }

    DEVICE void flush() {
        float* part =
            a.dweight_parts + (band.head_sequence_band * PARTS + warp() / SHARERS) * a.inputs.value * a.inputs.value;
        each_dweight_column([&](int j, WeightGradient<WIDE>& column) {
            column.flush(part, REGULAR ? WIDE * TILE : a.inputs.value, j, flushed);
        });
        flushed = true;
    }

    DEVICE void sum_over_rows(const Buffer& steps, int first) {
        const typename History<WIDE, T>::template Keys<SHARERS> keys(steps, first);
        each_dweight_column([&](int j, WeightGradient<WIDE>& column) {
            Columns dv = {};
            shared.history.template sum_over_rows<GROUP>(column, dv, keys, j, 0, 0);
            shared.dv.put(warp() / SHARERS, first, j, dv);
        });
    }

    DEVICE void run(i64 item) {
        const M2RnnInputs& in = a.inputs;
        if (thread() == 0) shared.job = backward_job<T>(a, item);
        sync_block();
        const i64& begin = shared.job.begin;
        const i64& end = shared.job.end;
        const i64 last = begin + (ceil_div<i64>(end - begin, CHUNK) - 1) * CHUNK;
        const i64& dv_index = shared.job.results[2];
        const i64& dforget_index = shared.job.results[3];
        PendingForget pending;
        flushed = band.visit > 0;
        Checkpoint<T, WIDE> checkpoint;
        const auto fetch_checkpoint = [&](i64 step) {
            if (step >= begin) checkpoint.fetch(checkpoint.before(step, in, band), in, band);
        };
        const auto buffer = [&](i64 step) -> Buffer& { return shared.steps[(step & CHUNK) != 0]; };

        if (last >= begin) pending = buffer(last).start_fetch(in, a.dy, shared.job.source, last);
        fetch_checkpoint(last);
        load_state(g, band.starts_from(in, a.dfinal_state), in, band);
        park_g();
        each_dweight_column<false>([](int, WeightGradient<WIDE>& column) { column = {}; });
        shared.weight.fetch(in.weight, in.weight_readers.quotient(band.head), REGULAR ? WIDE * TILE : in.value);
        buffer(last).finish_fetch(in, pending);
        for (i64 start = last; start >= begin; start -= CHUNK) {
            const int count = lesser<i64>(CHUNK, end - start);
            const Buffer& steps = buffer(start);
            const bool has_checkpoint = checkpoint.exists_before(start);
            if (start > begin || !has_checkpoint) {
                pending = buffer(start - CHUNK).start_fetch(in, a.dy, shared.job.source, start - CHUNK);
            }
            if (!has_checkpoint) {
                buffer(start - CHUNK).finish_fetch(in, pending);
                move_on(checkpoint, buffer(start - CHUNK));
            }
            NO_UNROLL
            for (int first = count > GROUP ? GROUP : 0; first >= 0; first -= GROUP) {
                Fragment<Operand> after[WIDE];
                record(checkpoint, steps, first, after);
                if (KEEPS_CHECKPOINT && first == 0) fetch_checkpoint(start - CHUNK);
                const KeyGradients keys = walk(steps, first, count, after);
                if (!KEEPS_CHECKPOINT) {
                    checkpoint = {};
                    fetch_checkpoint(first == 0 ? start - CHUNK : start);
                }
                keys.write<DQ, DK>(a, shared.job, start + first, count - first);
                sum_over_rows(steps, first);
            }
            if (start % FLUSH_INTERVAL == 0 && start > begin) flush();
            if (has_checkpoint) {
                buffer(start - CHUNK).finish_fetch(in, pending);
            } else {
                sync_block();
            }
            shared.dv.template write<T>(a.dv, dv_index + start * a.dv.token_stride, count, in.value);
            shared.history.dforget.write(a.dforget, dforget_index + start * a.dforget.token_stride, count);
            sync_block();
        }
        flush();
        unpark_g();
        store_state(g, band.ends_in(in, a.dstate), in, band);
        sync_block();
    }
};

template <int WIDE, class T, class DQ, class DK>
KERNEL void m2rnn_tiles_backward(const M2RnnBackwardArguments& a, typename Backward<WIDE, T, DQ, DK>::Shared& shared) {
    FOR_EACH_BAND(item, a.inputs) {
        Backward<WIDE, T, DQ, DK>{a, shared}.run(item);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
