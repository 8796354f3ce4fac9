// M2RNN by plain f32 multiply-adds, for f32 inputs and for states too wide for the tiles; m2rnn.cuh has the formulas.
//
// A thread keeps HELD rows of one column of the state in registers. The products with W read the other columns from a
// copy in shared memory, which each step replaces:
//
//   read all columns of the copy  ─ sync_block ─  put this thread's part  ─ sync_block ─  read, for y and the next step
#include "recurrent/m2rnn.cuh"
#include "tile/reduce.cuh"

namespace xma {

constexpr int CHUNK = 8;

template <int COLUMNS, int HELD> struct Plan {
    static constexpr int ROWS = THREADS / COLUMNS * HELD;
    static constexpr int WIDTH = COLUMNS;
    using Held = Floats<HELD>;

    static DEVICE int column() { return thread() % COLUMNS; }
    static DEVICE int first_row() { return thread() / COLUMNS * HELD; }

    // A band by columns, padded so that neighbouring columns start in different banks.
    struct Copy {
        alignas(16) float v[COLUMNS][ROWS + 4];

        DEVICE void put(const Held& x) { *(Pack<float, HELD>*)&v[column()][first_row()] = narrow<float>(x); }

        template <class T> DEVICE float down_column(int column, const T* factors) const {
            float sum = 0;
            UNROLL_BY(8)
            for (int row = 0; row < ROWS; row++) {
                sum += v[column][row] * widen(factors[row]);
            }
            return sum;
        }

        template <class T> DEVICE float along_row(int row, const T* factors) const {
            float sum = 0;
            UNROLL_BY(8)
            for (int column = 0; column < COLUMNS; column++) {
                sum += v[column][row] * widen(factors[column]);
            }
            return sum;
        }

        // Adds this thread's part of the band times a square matrix.
        template <class W> DEVICE void multiply_add(Held& sums, const W* matrix, int size) const {
            if (column() >= size) return;
            UNROLL_BY(4)
            for (int from = 0; from < size; from++) {
                const float w = widen(matrix[from * size + column()]);
                const Held x = load_floats<HELD, true>(&v[from][first_row()], HELD);
                UNROLL
                for (int r = 0; r < HELD; r++) {
                    sums.v[r] = fmaf(x.v[r], w, sums.v[r]);
                }
            }
        }
    };

    static DEVICE Held load_state(const AnyFloats& from, i64 start, const M2RnnInputs& in, const Band& band) {
        Held h = {};
        UNROLL
        for (int r = 0; r < HELD; r++) {
            const int row = first_row() + r;
            if (from.address && row < band.rows && column() < in.value) {
                h.v[r] = from.get(start + row * in.value + column());
            }
        }
        return h;
    }

    static DEVICE void store_state(const Held& h, const AnyFloats& to, i64 start, const M2RnnInputs& in,
                                   const Band& band) {
        UNROLL
        for (int r = 0; r < HELD; r++) {
            const int row = first_row() + r;
            if (to.address && row < band.rows && column() < in.value) {
                to.set(start + row * in.value + column(), h.v[r]);
            }
        }
    }

    // z, given a copy of the state.
    template <class W, class Buffer>
    static DEVICE Held candidate(const Copy& h, const W* weight, int size, const Buffer& steps, int t) {
        Held z;
        UNROLL
        for (int r = 0; r < HELD; r++) {
            z.v[r] = widen(steps.k[t][first_row() + r]) * widen(steps.v[t][column()]);
        }
        h.multiply_add(z, weight, size);
        UNROLL
        for (int r = 0; r < HELD; r++) {
            z.v[r] = tanhf(z.v[r]);
        }
        return z;
    }

    // Takes a step and leaves the new state in `copy`, which held the old one.
    template <class W, class Buffer>
    static DEVICE void advance(Held& h, Copy& copy, const W* weight, int size, const Buffer& steps, int t) {
        const Held z = candidate(copy, weight, size, steps, t);
        const float f = steps.forget[t];
        UNROLL
        for (int r = 0; r < HELD; r++) {
            h.v[r] = fmaf(1 - f, z.v[r], f * h.v[r]);
        }
        sync_block();
        copy.put(h);
        sync_block();
    }
};

// The host lays the weight out in f32 as [head, 2, value, value]: W, and then Wᵀ.
DEVICE const float* weight_of(const M2RnnInputs& in, const Band& band) {
    return (const float*)in.weight.address + in.weight_readers.quotient(band.head) * 2 * in.value * in.value;
}

template <class Buffer, class T>
DEVICE void fetch_now(Buffer& steps, const M2RnnInputs& in, const Tokens& dy, const StepSource<T>& source, i64 start) {
    sync_block();
    steps.finish_fetch(in, steps.start_fetch(in, dy, source, start));
}

template <class P, class T> struct ForwardShared {
    typename P::Copy h;
    Steps<T, CHUNK, P::ROWS, P::WIDTH, false> steps;
};

template <int COLUMNS, int HELD, class T>
KERNEL void m2rnn_plain_forward(const M2RnnForwardArguments& a, ForwardShared<Plan<COLUMNS, HELD>, T>& shared) {
    using P = Plan<COLUMNS, HELD>;
    const M2RnnInputs& in = a.inputs;

    FOR_EACH_BAND(item, in) {
        const Band band(in, item, P::ROWS);
        const float* weight = weight_of(in, band);
        const i64 y_index = a.y.index(band.sequence, band.head_band);
        const auto source = StepSource<T>::of(in, in.v, band);
        typename P::Held h = P::load_state(a.state, band.state, in, band);
        shared.h.put(h);
        for (i64 step = 0; step < band.sequence.length; step++) {
            const int t = step % CHUNK;
            if (t == 0) fetch_now(shared.steps, in, in.v, source, step);
            if (in.checkpoints && step % CHECKPOINT_INTERVAL == 0) {
                P::store_state(h, band.checkpoint_at(in, step), 0, in, band);
            }
            P::advance(h, shared.h, weight, in.value, shared.steps, t);
            if (thread() < in.value) {
                a.y.data.set(y_index + step * a.y.token_stride + thread(),
                             shared.h.down_column(thread(), shared.steps.q[t]));
            }
        }
        P::store_state(h, a.final_state, band.state, in, band);
        sync_block();
    }
}

template <class P, class T> struct StepShared : ForwardShared<P, T> {
    static_assert(STEP_CHUNK == CHUNK, "one fetch brings a band's tokens");
    // The sums over the bands so far. Each column is one thread's.
    float y[CHUNK][P::WIDTH];
};

// The weight is as it was given, in W.
template <int COLUMNS, int HELD, class W, class T>
KERNEL void m2rnn_plain_step(const M2RnnStepArguments& a, StepShared<Plan<COLUMNS, HELD>, T>& shared) {
    using P = Plan<COLUMNS, HELD>;
    const M2RnnInputs& in = a.inputs;

    FOR_EACH_BLOCK(item, in.sequences.count * in.heads) {
        const Slot slot = a.slots[divide(item, in.heads)];
        for (i64 start = 0; start < in.sequences.length; start += CHUNK) {
            for (i64 index = 0; index < in.bands; index++) {
                const Band band(in, item * in.bands + index, P::ROWS);
                const W* weight =
                    (const W*)in.weight.address + in.weight_readers.quotient(band.head) * in.value * in.value;
                const i64 place = ((slot.index * in.heads + band.head) * in.key + band.first_row) * in.value;
                const bool is_read = start == 0 ? slot.is_read : slot.is_written;
                typename P::Held h = P::load_state(is_read ? a.states : AnyFloats{}, place, in, band);
                shared.h.put(h);
                fetch_now(shared.steps, in, in.v, StepSource<T>::of(in, in.v, band), start);
                T* y = a.y.first<T>(band.sequence, band.head) + start * a.y.token_stride + thread();
                for (int t = 0; t < lesser<i64>(CHUNK, in.sequences.length - start); t++) {
                    P::advance(h, shared.h, weight, in.value, shared.steps, t);
                    if (thread() >= in.value) continue;
                    float& sum = shared.y[t][thread()];
                    sum = (index == 0 ? 0 : sum) + shared.h.down_column(thread(), shared.steps.q[t]);
                    if (index + 1 == in.bands) y[t * a.y.token_stride] = narrow<T>(slot.is_written ? sum : 0);
                }
                if (slot.is_written) P::store_state(h, a.states, place, in, band);
                sync_block();
            }
        }
    }
}

template <class P, class T> struct BackwardShared {
    typename P::Copy h, p;
    Steps<T, CHUNK, P::ROWS, P::WIDTH, true> steps;
    float scratch[WARPS];
};

// The states of one interval are recomputed into the block's own part of `history`, and then walked in reverse.
template <int COLUMNS, int HELD, class T>
KERNEL void m2rnn_plain_backward(const M2RnnBackwardArguments& a, BackwardShared<Plan<COLUMNS, HELD>, T>& shared) {
    using P = Plan<COLUMNS, HELD>;
    using Held = typename P::Held;
    const auto& steps = shared.steps;
    const M2RnnInputs& in = a.inputs;
    const int size = in.value;
    float* history = a.history + ((i64)blockIdx.x * CHECKPOINT_INTERVAL * THREADS + thread()) * HELD;

    FOR_EACH_BAND(item, in) {
        const Band band(in, item, P::ROWS);
        const Sequence& sequence = band.sequence;
        const float* weight = weight_of(in, band);
        const i64 dq_index = a.dq.index(sequence, band.head) + band.first_row;
        const i64 dk_index = a.dk.index(sequence, band.head) + band.first_row;
        const i64 dv_index = a.dv.index(sequence, band.head_band);
        const i64 dforget_index = a.dforget.index(sequence, band.head_band);
        const auto source = StepSource<T>::of(in, a.dy, band);
        Held g = P::load_state(a.dfinal_state, band.state, in, band);

        // Each entry of the band's dW belongs to one thread, which adds to it in memory.
        float* dweight = a.dweight_parts + band.head_sequence_band * size * size + P::column();
        const auto each_dweight_entry = [&](auto body) {
            for (int from = thread() / COLUMNS; from < size && P::column() < size; from += THREADS / COLUMNS) {
                body(from, dweight[from * size]);
            }
        };
        each_dweight_entry([](int, float& entry) { entry = 0; });

        for (i64 start = (ceil_div<i64>(sequence.length, CHECKPOINT_INTERVAL) - 1) * CHECKPOINT_INTERVAL; start >= 0;
             start -= CHECKPOINT_INTERVAL) {
            const int count = lesser<i64>(CHECKPOINT_INTERVAL, sequence.length - start);
            Held h = P::load_state(band.checkpoint_at(in, start), 0, in, band);
            sync_block();
            shared.h.put(h);
            for (int i = 0; i < count; i++) {
                if (i % CHUNK == 0) fetch_now(shared.steps, in, a.dy, source, start + i);
                store_floats<true>(history + i * THREADS * HELD, h, HELD);
                P::advance(h, shared.h, weight, size, steps, i % CHUNK);
            }

            for (int i = count - 1; i >= 0; i--) {
                const int t = i % CHUNK;
                const i64 step = start + i;
                if (t == CHUNK - 1 && i != count - 1) fetch_now(shared.steps, in, a.dy, source, step - t);
                h = load_floats<HELD, true>(history + i * THREADS * HELD, HELD);
                // The copy still holds the state after this step.
                if (thread() < band.rows) {
                    a.dq.data.set(dq_index + step * a.dq.token_stride + thread(),
                                  shared.h.along_row(thread(), steps.dy[t]));
                }
                sync_block();
                shared.h.put(h);
                sync_block();

                Held p = P::candidate(shared.h, weight, size, steps, t);
                const float f = steps.forget[t];
                const float dy = widen(steps.dy[t][P::column()]);
                float dforget = 0;
                UNROLL
                for (int r = 0; r < HELD; r++) {
                    const float z = p.v[r];
                    const float whole =
                        clamp_magnitude(fmaf(widen(steps.q[t][P::first_row() + r]), dy, g.v[r]), a.limit);
                    dforget = fmaf(whole, h.v[r] - z, dforget);
                    p.v[r] = whole * (1 - f) * fmaf(-z, z, 1);
                    g.v[r] = whole * f;
                }
                shared.p.put(p);
                // Its barriers publish p too.
                static_assert(THREADS > WARP, "the sum must span warps");
                dforget = sum_over<THREADS>(dforget, &shared.scratch);

                shared.p.multiply_add(g, weight + size * size, size);
                each_dweight_entry(
                    [&](int from, float& entry) { entry += shared.p.down_column(P::column(), shared.h.v[from]); });
                if (thread() < size) {
                    a.dv.data.set(dv_index + step * a.dv.token_stride + thread(),
                                  shared.p.down_column(thread(), steps.k[t]));
                }
                if (const int row = THREADS - 1 - thread(); row < band.rows) {
                    a.dk.data.set(dk_index + step * a.dk.token_stride + row, shared.p.along_row(row, steps.v[t]));
                }
                if (thread() == 0) a.dforget.data.set(dforget_index + step * a.dforget.token_stride, dforget);
            }
        }
        P::store_state(g, a.dstate, band.state, in, band);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
