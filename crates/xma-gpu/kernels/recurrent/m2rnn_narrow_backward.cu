// M2RNN's backward pass for 16-bit states that are one tile wide. m2rnn.cuh has the formulas, and m2rnn_tiles.cuh the
// tiling.
//
// Its history has no z, which the walk makes again from h, off the chain. That leaves room for a whole chunk, so no
// step is recorded twice. Keeping z too would spare a tanh, but leave room for fewer warps, and is no faster. A warp
// reads only its own rows of the history, and sums its shares of dv and dW as it walks.
//
//   start_fetch        chunk n − 1 into the other buffer
//   record             the state before each step of chunk n
//   sync_block         the sums of chunk n + 1 have been written out
//   walk               back over those steps
//   sync_block         chunk n − 1 has arrived, and `dv` and `dforget` have every warp's share
//   write              dv and dforget
#include "recurrent/m2rnn_backward.cuh"

namespace xma {

template <class T, class DQ, class DK> struct NarrowBackward {
    using Buffer = typename History<1, T>::Buffer;

    // A step of the history. Those past the end have no limit.
    struct Recorded {
        Fragment<T> before;
        float f, limit;
    };

    struct Shared {
        Job<T> job;
        SharedWeight<T, 1> weight;
        Buffer steps[2];
        RowSums<WARPS, TILE> dv;
        ForgetSums dforget;
        // The state before each step, which the walk replaces by p.
        Stash<T, CHUNK * WARPS> history;
    };

    const M2RnnBackwardArguments& a;
    Shared& shared;
    const Job<T>& job = shared.job;
    Accumulator g[1];
    WeightGradient<1> dweight;
    // The state after the step at hand.
    Fragment<T> after;

    DEVICE Buffer& buffer(i64 step) const { return shared.steps[(step & CHUNK) != 0]; }
    DEVICE Strided<T> slot(int step) const { return shared.history[step * WARPS + warp()]; }

    // The groups that have any of `count` steps.
    DEVICE void record(const Checkpoint<T, 1>& checkpoint, const Buffer& steps, int count) {
        const Weight<T, 1, false> weight(shared.weight);
        State<T, 1> state(checkpoint, weight);
        NO_UNROLL
        for (int first = 0; first < count; first += GROUP) {
            const auto keep = [&](int t, int, const Accumulator&, const Fragment<T>& before, const Fragment<T>&) {
                store_fragment(slot(first + t), before);
            };
            state.advance(weight, Group<T, 1>(steps, steps.k[first], steps.v[first], first), Nothing{}, keep);
        }
        after = state.rounded[0];
    }

    // Takes g, which has the step's q dyᵀ, through the gate. Returns p, and sets this lane's term of dforget.
    DEVICE Fragment<T> step_back(const Recorded& step, const Accumulator& z, float& term) {
        const Accumulator change = minus(z, step.before);
        term = 0;
        return to_fragment<T>(tile_of([&](int e) {
            const float whole = clamp_magnitude(g[0].v[e], step.limit);
            g[0].v[e] = whole * step.f;
            term = fmaf(-whole, change.v[e], term);
            return whole * fmaf(-z.v[e] * z.v[e], 1 - step.f, 1 - step.f);
        }));
    }

    // Adds a step to dW, and returns its products with a group's k. The step's slot transposes both h and p.
    DEVICE Columns sum_over_rows(int step, const Fragment<T>& p, const Vectors<T>& k) {
        const Fragment<T> before = load_fragment<RIGHT, true>(slot(step));
        sync_warp();
        store_fragment(slot(step), p);
        sync_warp();
        const Fragment<T> left = load_fragment<LEFT, true>(slot(step));
        multiply_add(dweight.tiles[0], left, before);
        Columns dv = {};
        multiply_add(dv, left, k);
        return dv;
    }

    // The group from step `first` of a chunk, of which `count` steps exist.
    DEVICE KeyGradients walk(const Buffer& steps, int first, int count) {
        const Weight<T, 1, false> forth(shared.weight);
        const Weight<T, 1, true> back(shared.weight);
        const Group<T, 1> inputs(steps, steps.k[first], steps.v[first], first);
        const Group<T, 1> outputs(steps, steps.q[first], steps.dy[first], first);
        const Vectors<T> k = load_vectors(Strided<T>{{steps.k[first], warp() * TILE}, steps.KEY_STRIDE});
        const Vectors<T> v = load_vectors(Strided<T>{{steps.v[first], 0}, steps.VALUE_STRIDE});
        const Vectors<T> dy = load_vectors(Strided<T>{{steps.dy[first], 0}, steps.VALUE_STRIDE});
        // The compiler will not move a load from shared memory above a store, so each step is loaded one ahead.
        const auto recorded = [&](int step) {
            return Recorded{load_fragment<LEFT, false>(slot(step)), steps.forget[step],
                            step < count ? a.limit : infinity()};
        };
        Recorded next = recorded(first + GROUP - 1);
        KeyGradients keys;
        Columns dv = {};
        float terms[GROUP];
        UNROLL
        for (int t = GROUP - 1; t >= 0; t--) {
            const Recorded step = next;
            if (t > 0) next = recorded(first + t - 1);
            Accumulator sums[1] = {};
            State<T, 1>::add_inputs(sums, inputs, t);
            forth.apply(sums, step.before, 0);
            const Accumulator z = tile_of([&](int e) { return tanh_for<T>(sums[0].v[e]); });

            State<T, 1>::add_inputs(g, outputs, t);
            const Fragment<T> p = step_back(step, z, terms[t]);
            back.apply(g, p, 0);

            KeyGradients all;
            multiply_add(all.dq, after, dy);
            multiply_add(all.dk, p, v);
            after = step.before;
            if (t % 2 == 0) shared.dforget.put_two(first + t, terms[t], terms[t + 1]);
            keep_column(keys.dq, all.dq, t);
            keep_column(keys.dk, all.dk, t);
            keep_column(dv, sum_over_rows(first + t, p, k), t);
        }
        shared.dv.put(warp(), first, 0, dv);
        return keys;
    }

    DEVICE void flush(bool adds) {
        const int value = REGULAR ? TILE : a.inputs.value;
        const i64 part = job.band.head_sequence_band * WARPS + fresh_thread() / WARP;
        dweight.flush(a.dweight_parts + part * value * value, value, 0, adds);
    }

    DEVICE void run() {
        const M2RnnInputs& in = a.inputs;
        const i64 last = job.begin + (ceil_div<i64>(job.end - job.begin, CHUNK) - 1) * CHUNK;
        const auto start_fetch = [&](i64 step) {
            return step >= job.begin ? buffer(step).start_fetch(in, a.dy, job.source, step) : PendingForget{};
        };
        const auto fetch_checkpoint = [&](i64 step) {
            Checkpoint<T, 1> checkpoint = {};
            if (step >= job.begin) checkpoint.fetch(checkpoint.before(step, in, job.band), in, job.band);
            return checkpoint;
        };
        const PendingForget first_gates = start_fetch(last);
        Checkpoint<T, 1> checkpoint = fetch_checkpoint(last);
        load_state(g, job.band.starts_from(in, a.dfinal_state), in, job.band);
        shared.weight.fetch(in.weight, in.weight_readers.quotient(job.band.head), REGULAR ? TILE : in.value);
        buffer(last).finish_fetch(in, first_gates);
        bool flushed = job.band.visit > 0;
        for (i64 start = last; start >= job.begin; start -= CHUNK) {
            const int count = lesser<i64>(CHUNK, job.end - start);
            const PendingForget next_gates = start_fetch(start - CHUNK);
            record(checkpoint, buffer(start), count);
            // The walk has no registers to spare, for these or for the next checkpoint.
            buffer(start - CHUNK).put_forget(in, next_gates);
            sync_block();
            NO_UNROLL
            for (int first = count > GROUP ? GROUP : 0; first >= 0; first -= GROUP) {
                const KeyGradients keys = walk(buffer(start), first, count);
                keys.write<DQ, DK>(a, job, start + first, count - first);
            }
            checkpoint = fetch_checkpoint(start - CHUNK);
            if (start % FLUSH_INTERVAL == 0 && start > job.begin) {
                flush(flushed);
                flushed = true;
            }
            await_copies<0>();
            sync_block();
            shared.dv.template write<T>(a.dv, job.results[2] + start * a.dv.token_stride, count, in.value);
            shared.dforget.write(a.dforget, job.results[3] + start * a.dforget.token_stride, count);
        }
        flush(flushed);
        store_state(g, job.band.ends_in(in, a.dstate), in, job.band);
    }
};

template <class T, class DQ, class DK>
KERNEL void m2rnn_narrow_backward(const M2RnnBackwardArguments& a, typename NarrowBackward<T, DQ, DK>::Shared& shared) {
    FOR_EACH_BAND(item, a.inputs) {
        if (thread() == 0) shared.job = backward_job<T>(a, item);
        sync_block();
        NarrowBackward<T, DQ, DK>{a, shared}.run();
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
