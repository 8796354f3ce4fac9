// M2RNN's backward pass on the matrix cores. m2rnn.cuh has the formulas, and m2rnn_tiles.cuh the tiling.
//
// Chunks, and the two groups of each, are taken last first. A group has three phases, which pass through `h` and `p` in
// shared memory:
//
//   start_fetch        chunk n − 1 into the other buffer
//   for each group:
//     sync_sharers     the last group's sum_over_rows has read h and p
//     recompute        the group's states from the checkpoint, into h and p; each warp has its own rows
//     walk             back over the group's steps, which makes dq and dk, and replaces p by its gradient
//     sync_sharers     every warp's p is ready
//     sum_over_rows    dv and dW, off the chain; each warp has its own columns, and reads other warps' rows
//   finish_fetch       a barrier: chunk n − 1 has arrived, and `dv` and `dforget` have every warp's share
//   write              dv and dforget
//   sync_block         both may be filled again
#include "recurrent/m2rnn_tiles.cuh"

namespace xma {

template <int WIDE, class T, class DQ, class DK> struct Backward {
    // In sum_over_rows, SHARERS neighbouring warps put their rows together, and each takes WARP_COLUMNS tile columns of
    // them. So dv and dW come out in PARTS parts.
    static constexpr int SHARERS = lesser(WARPS, WIDE);
    static constexpr int PARTS = WARPS / SHARERS;
    static constexpr int WARP_COLUMNS = WIDE / SHARERS;
    // A wide state's g and dW wait in shared memory for their phases, which leaves the others room to overlap their
    // work. A dW that is too large for that waits in `history`.
    static constexpr bool PARKS = WIDE >= 4;
    static constexpr bool DWEIGHT_IS_NEAR = WARP_COLUMNS * WIDE <= 4;
    using Buffer = Steps<T, CHUNK, BAND_ROWS, WIDE * TILE, true>;

    struct Shared {
        Job<T> job;
        SharedWeight<T, WIDE> weight;
        Buffer steps[2];
        RowSums<PARTS, WIDE * TILE> dv;
        alignas(16) float dforget[CHUNK][THREADS / 2];
        // The state before each step; and h W + k vᵀ, which the walk replaces by its gradient p.
        Stash<T, GROUP * WARPS * WIDE> h, p;
        Accumulator g[PARKS ? WIDE : 1][PARKS ? THREADS : 1], dweight[PARKS && DWEIGHT_IS_NEAR ? WIDE * THREADS : 1];
    };

    const M2RnnBackwardArguments& a;
    Shared& shared;
    const Band& band = shared.job.band;
    Accumulator g[WIDE];
    WeightGradient<WIDE> dweight[PARKS ? 1 : WARP_COLUMNS];
    bool flushed;

    DEVICE Job<T> job(i64 item) const {
        const Band band(a.inputs, item, BAND_ROWS);
        const Segment segment = {a.inputs.segments - 1 - band.visit, a.inputs.segments, a.odd_start};
        const Sequence& s = band.sequence;
        const Sequence in_parts = segment.in_buffer(s, band.sequence_index);
        // A result of the inputs' type is the caller's index tensor, and one of f32 holds parts.
        const auto index = [&](const Tokens& result, i64 entry) {
            return result.index(result.data.dtype == AnyFloats::F32 ? in_parts : s, entry);
        };
        const i64 dq = index(a.dq, band.head) + band.first_row;
        const i64 dk = index(a.dk, band.head) + band.first_row;
        const i64 dv = index(a.dv, band.head_band);
        const i64 dforget = a.dforget.index(s, band.head_band);
        return {band, StepSource<T>::of(a.inputs, a.dy, band), segment.first(s), segment.end(s), {dq, dk, dv, dforget}};
    }

    DEVICE void park_g() {
        if (PARKS) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                shared.g[PARKS ? j : 0][thread()] = g[j];
            }
        }
    }

    static DEVICE int slot(int t, int warp, int j) { return (t * WARPS + warp) * WIDE + j; }
    static DEVICE void sync_sharers() { SHARERS > 1 ? sync_block() : sync_warp(); }

    // Sets `last` to the state after the group.
    DEVICE void recompute(const Checkpoint<T, WIDE>& checkpoint, const Buffer& steps, int first,
                          Fragment<T> (&last)[WIDE]) {
        const Weight<T, WIDE, false> weight(shared.weight);
        State<T, WIDE> state;
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            state.h[j] = bit_cast<Accumulator>(widen(checkpoint.tiles[j]));
        }
        state.round();
        if (first > 0) {
            const Group<T, WIDE> earlier(steps, steps.k[0], steps.v[0], 0);
            FOR_EACH_STEP(t) {
                state.advance(weight, earlier, t, [](int, const Accumulator&) {});
            }
        }

        const Group<T, WIDE> group(steps, steps.k[first], steps.v[first], first);
        sync_sharers();
        FOR_EACH_STEP(t) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                store_fragment(shared.h[slot(t, warp(), j)], state.rounded[j]);
            }
            state.advance(weight, group, t, [&](int j, const Accumulator& sums) {
                store_fragment(shared.p[slot(t, warp(), j)], to_fragment<T>(sums));
            });
        }
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            last[j] = state.rounded[j];
        }
        sync_warp();
    }

    // Sets dq and dk. Only the chunk's first `count` steps exist. `after` is the state after the step at hand.
    DEVICE void walk(const Buffer& steps, int first, int count, Fragment<T> (&after)[WIDE], Columns& dq, Columns& dk) {
        const Weight<T, WIDE, true> weight(shared.weight);
        const Group<T, WIDE> group(steps, steps.q[first], steps.dy[first], first);
        Vectors<T> v[WIDE], dy[WIDE];
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            v[j] = load_vectors(Strided<T>{{steps.v[first], j * TILE}, steps.VALUE_STRIDE});
            dy[j] = load_vectors(Strided<T>{{steps.dy[first], j * TILE}, steps.VALUE_STRIDE});
            if (PARKS) g[j] = shared.g[PARKS ? j : 0][thread()];
        }

        // The compiler will not move a load from shared memory above a store, so each tile is loaded an iteration
        // ahead.
        struct Recorded {
            Fragment<T> before, sums;
        };
        const auto recorded = [&](int t, int j) {
            return Recorded{load_fragment<LEFT, false>(shared.h[slot(t, warp(), j)]),
                            load_fragment<LEFT, false>(shared.p[slot(t, warp(), j)])};
        };
        Recorded next = recorded(GROUP - 1, 0);
        float next_f = group.forget[GROUP - 1];
        FOR_EACH_STEP(back) {
            const int t = GROUP - 1 - back;
            const float f = next_f;
            const float limit = first + t < count ? a.limit : infinity();
            if (t > 0) next_f = group.forget[t - 1];
            Fragment<T> p[WIDE];
            Columns all_dq = {};
            Columns all_dk = {};
            float dforget[2] = {};
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                multiply_add(all_dq, after[j], dy[j]);
                after[j] = next.before;
                const Accumulator before = to_accumulator(next.before);
                Accumulator sums = to_accumulator(next.sums);
                if (j + 1 < WIDE) {
                    next = recorded(t, j + 1);
                } else if (t > 0) {
                    next = recorded(t - 1, 0);
                }
                add_outer_product(g[j], group.left, group.right[j], t);
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const float z = rough_tanh(sums.v[e]);
                    const float whole = clamp_magnitude(g[j].v[e], limit);
                    dforget[e % 2] = fmaf(whole, before.v[e] - z, dforget[e % 2]);
                    sums.v[e] = whole * fmaf(z * z, f - 1, 1 - f);
                    g[j].v[e] = whole * f;
                }
                p[j] = to_fragment<T>(sums);
                store_fragment(shared.p[slot(t, warp(), j)], p[j]);
                multiply_add(all_dk, p[j], v[j]);
            }
            weight.apply(g, p);
            keep_column(dq, all_dq, t);
            keep_column(dk, all_dk, t);
            const float of_pair = sum_over<2>(dforget[0] + dforget[1]);
            if (thread() % 2 == 0) shared.dforget[first + t][thread() / 2] = of_pair;
        }
        park_g();
        sync_sharers();
    }

    // Calls body(j, sums) for each of this warp's tile columns of dW.
    template <bool READS = true, class Body> DEVICE void each_dweight_column(Body body) {
        UNROLL_BY(PARKS ? 1 : WARP_COLUMNS)
        for (int index = 0; index < WARP_COLUMNS; index++) {
            WeightGradient<WIDE>& column = dweight[PARKS ? 0 : index];
            Accumulator* parked = (DWEIGHT_IS_NEAR ? shared.dweight
                                                   : (Accumulator*)a.history +
                                                         ((i64)blockIdx.x * WARP_COLUMNS + index) * WIDE * THREADS) +
                                  thread();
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
        const int leader = warp() / SHARERS * SHARERS;
        Vectors<T> k[SHARERS];
        UNROLL
        for (int member = 0; member < SHARERS; member++) {
            k[member] = load_vectors(Strided<T>{{steps.k[first], (leader + member) * TILE}, steps.KEY_STRIDE});
        }
        each_dweight_column([&](int j, WeightGradient<WIDE>& column) {
            Columns dv = {};
            UNROLL_BY(WIDE <= 2 ? GROUP : 2)
            for (int t = 0; t < GROUP; t++) {
                Columns all = {};
                UNROLL
                for (int member = 0; member < SHARERS; member++) {
                    const Fragment<T> p = load_fragment<LEFT, true>(shared.p[slot(t, leader + member, j)]);
                    multiply_add(all, p, k[member]);
                    UNROLL
                    for (int i = 0; i < WIDE; i++) {
                        multiply_add(column.tiles[i], p,
                                     load_fragment<RIGHT, true>(shared.h[slot(t, leader + member, i)]));
                    }
                }
                keep_column(dv, all, t);
            }
            shared.dv.put(warp() / SHARERS, first, j, dv);
        });
    }

    template <class OUT> DEVICE void write_keys(const Tokens& out, i64 index, const Columns& sums, int count) const {
        const int rows = band.rows - warp() * TILE;
        each_entry(sums, [&](int row, int t, float sum) {
            if (t < count && (REGULAR ? 0 : row) < rows) {
                ((OUT*)out.data.address + index + t * out.step())[warp() * TILE + row] = narrow<OUT>(sum);
            }
        });
    }

    DEVICE void write_dforget(i64 index, int count) const {
        constexpr int LANES = THREADS / CHUNK;
        constexpr int EACH = CHUNK / 2;
        const int mine = fresh_thread();
        const int t = mine / LANES;
        const Floats<EACH> shares = load_floats<EACH, true>(&shared.dforget[t][mine % LANES * EACH], EACH);
        float total = 0;
        UNROLL
        for (int i = 0; i < EACH; i++) {
            total += shares.v[i];
        }
        total = sum_over<LANES>(total);
        if (mine % LANES == 0 && t < count) a.dforget.data.set(index + t * a.dforget.token_stride, total);
    }

    DEVICE void run(i64 item) {
        const M2RnnInputs& in = a.inputs;
        if (thread() == 0) shared.job = job(item);
        sync_block();
        const i64& begin = shared.job.begin;
        const i64& end = shared.job.end;
        const i64 last = begin + (ceil_div<i64>(end - begin, CHUNK) - 1) * CHUNK;
        const auto& [dq_index, dk_index, dv_index, dforget_index] = shared.job.results;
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
        shared.weight.fetch(in.weight, divide(band.head, in.weight_readers), REGULAR ? WIDE * TILE : in.value);
        buffer(last).finish_fetch(in, pending);
        for (i64 start = last; start >= begin; start -= CHUNK) {
            const int count = lesser<i64>(CHUNK, end - start);
            const Buffer& steps = buffer(start);
            if (start > begin) pending = buffer(start - CHUNK).start_fetch(in, a.dy, shared.job.source, start - CHUNK);
            NO_UNROLL
            for (int first = count > GROUP ? GROUP : 0; first >= 0; first -= GROUP) {
                Fragment<T> after[WIDE];
                recompute(checkpoint, steps, first, after);
                // A wide state has no registers to spare during the walk, so it fetches each checkpoint twice.
                if (WIDE <= 2 && first == 0) fetch_checkpoint(start - CHUNK);
                Columns dq = {};
                Columns dk = {};
                walk(steps, first, count, after, dq, dk);
                if (WIDE > 2) {
                    checkpoint = {};
                    fetch_checkpoint(first == 0 ? start - CHUNK : start);
                }
                write_keys<DQ>(a.dq, dq_index + (start + first) * a.dq.token_stride, dq, count - first);
                write_keys<DK>(a.dk, dk_index + (start + first) * a.dk.token_stride, dk, count - first);
                sum_over_rows(steps, first);
            }
            if (start % FLUSH_INTERVAL == 0 && start > begin) flush();
            buffer(start - CHUNK).finish_fetch(in, pending);
            shared.dv.template write<T>(a.dv, dv_index + start * a.dv.token_stride, count, in.value);
            write_dforget(dforget_index + start * a.dforget.token_stride, count);
            sync_block();
        }
        flush();
        if (PARKS) {
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                g[j] = shared.g[PARKS ? j : 0][thread()];
            }
        }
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
