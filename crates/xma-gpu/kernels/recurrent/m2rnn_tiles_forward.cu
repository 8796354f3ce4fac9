// M2RNN's forward pass on the matrix cores. m2rnn.cuh has the formulas, and m2rnn_tiles.cuh the tiling.
//
// There is one barrier for each chunk. Both the inputs and the warps' shares of y have two buffers, so that a warp can
// start on chunk n + 1 while others still write out chunk n:
//
//   start_fetch      chunk n + 1 into steps[other]
//   take the steps   of steps[current], and leave this warp's share of y in y[current]
//   finish_fetch     the barrier: chunk n + 1 has arrived, and y[current] has every warp's share
//   write            the sum of the shares in y[current]
#include "recurrent/m2rnn_tiles.cuh"

namespace xma {

template <int WIDE, class T> struct ForwardShared {
    Job<T> job;
    SharedWeight<OperandOf<T>, WIDE> weight;
    Steps<T, CHUNK, BAND_ROWS, WIDE * TILE, false> steps[2];
    RowSums<WARPS, WIDE * TILE> y[2];
};

template <int WIDE, class T>
KERNEL void m2rnn_tiles_forward(const M2RnnForwardArguments& a, ForwardShared<WIDE, T>& shared) {
    const M2RnnInputs& in = a.inputs;

    FOR_EACH_BAND(item, in) {
        if (thread() == 0) {
            const Band band(in, item, BAND_ROWS);
            const Segment segment = {band.visit, in.segments};
            const Sequence& s = band.sequence;
            shared.job = {band,
                          StepSource<T>::of(in, in.v, band),
                          segment.first(s),
                          segment.end(s),
                          {a.y.index(s, band.head_band)}};
        }
        sync_block();
        const Band& band = shared.job.band;
        const i64 begin = shared.job.begin;
        const i64& end = shared.job.end;
        const i64& y_index = shared.job.results[0];
        PendingForget pending;
        if (begin < end) pending = shared.steps[(begin & CHUNK) != 0].start_fetch(in, in.v, shared.job.source, begin);
        State<T, WIDE> state;
        load_state(state.h, band.starts_from(in, a.state), in, band);
        shared.weight.fetch(in.weight, in.weight_readers.quotient(band.head), REGULAR ? WIDE * TILE : in.value);
        const Weight<OperandOf<T>, WIDE, false> weight(shared.weight);
        state.start(weight);
        shared.steps[(begin & CHUNK) != 0].finish_fetch(in, pending);

        for (i64 start = begin; start < end; start += CHUNK) {
            const int buffer = (start & CHUNK) != 0;
            const int count = lesser<i64>(CHUNK, end - start);
            const auto& steps = shared.steps[buffer];
            if (start + CHUNK < end)
                pending = shared.steps[1 - buffer].start_fetch(in, in.v, shared.job.source, start + CHUNK);
            if (in.checkpoints && Checkpoint<T, WIDE>::exists_before(start)) {
                Checkpoint<T, WIDE>::save(state.h, Checkpoint<T, WIDE>::before(start, in, band), in, band);
            }
            NO_UNROLL
            for (int first = 0; first < count; first += GROUP) {
                const Group<T, WIDE> group(steps, steps.k[first], steps.v[first], first);
                const auto q = load_vectors(Strided<T>{{steps.q[first], warp() * TILE}, steps.KEY_STRIDE});
                Columns y[WIDE] = {};
                const auto add_y = [&](int t, int j, const Accumulator&, const auto&, const auto& after) {
                    Columns all = {};
                    multiply_add(all, transposed(after), q);
                    keep_column(y[j], all, t);
                };
                state.template advance<WIDE == 4 ? 2 : 1>(weight, group, Nothing{}, add_y);
                UNROLL
                for (int j = 0; j < WIDE; j++) {
                    shared.y[buffer].put(warp(), first, j, y[j]);
                }
            }
            shared.steps[1 - buffer].finish_fetch(in, pending);
            shared.y[buffer].template write<T>(a.y, y_index + start * a.y.token_stride, count, in.value);
        }
        store_state(state.h, band.ends_in(in, a.final_state), in, band);
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
