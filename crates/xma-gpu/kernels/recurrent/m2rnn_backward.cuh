// The phases of M2RNN's backward pass on the matrix cores. m2rnn.cuh has the formulas, and m2rnn_tiles.cuh the tiling.
//
// Chunks, and the two groups of each, are taken last first. A group has three phases, which pass through its History:
//
//   record          the group's steps again, from the state before it; each warp has its own rows
//   walk            back over those steps, which makes dq and dk, and replaces z by p
//   sum_over_rows   dv and dW, off the chain; each warp has its own columns, and reads other warps' rows
#pragma once
#include "recurrent/m2rnn_tiles.cuh"

namespace xma {

template <class T> DEVICE Job<T> backward_job(const M2RnnBackwardArguments& a, i64 item) {
    const Band band(a.inputs, item, BAND_ROWS);
    const Segment segment = {a.inputs.segments - 1 - band.visit, a.inputs.segments, a.odd_start};
    const Sequence& s = band.sequence;
    const Sequence in_parts = segment.in_buffer(s, band.sequence_index);
    const auto tokens = [&](int result) { return a.are_parts[result] ? in_parts : s; };
    const i64 dq = a.dq.index(tokens(0), band.head) + band.first_row;
    const i64 dk = a.dk.index(tokens(1), band.head) + band.first_row;
    const i64 dv = a.dv.index(tokens(2), band.head_band);
    const i64 dforget = a.dforget.index(s, band.head_band);
    return {band, StepSource<T>::of(a.inputs, a.dy, band), segment.first(s), segment.end(s), {dq, dk, dv, dforget}};
}

// A group's terms of dq and dk.
struct KeyGradients {
    Columns dq = {};
    Columns dk = {};

    // The group starts at token `first`, and has `count` steps that exist.
    template <class DQ, class DK, class T>
    DEVICE void write(const M2RnnBackwardArguments& a, const Job<T>& job, i64 first, int count) const {
        write<DQ>(a.dq, job.results[0] + first * a.dq.token_stride, dq, job.band.rows, count);
        write<DK>(a.dk, job.results[1] + first * a.dk.token_stride, dk, job.band.rows, count);
    }

    template <class OUT>
    static DEVICE void write(const Tokens& out, i64 index, const Columns& sums, int rows, int count) {
        const int top = row_warp() * TILE;
        each_entry(sums, [&](int row, int t, float sum) {
            if (t < count && (REGULAR ? 0 : row) < rows - top) {
                ((OUT*)out.data.address + index + t * out.step())[top + row] = narrow<OUT>(sum);
            }
        });
    }
};

// A chunk's dforget, as a term from each two lanes.
struct ForgetSums {
    alignas(16) float v[CHUNK][ROW_THREADS / 2];

    DEVICE void put(int t, float term) {
        const float of_pair = sum_over<2>(term);
        if (thread() % 2 == 0) v[t][thread() % ROW_THREADS / 2] = of_pair;
    }

    // Steps t and t + 1 with one shuffle, and no lane idle.
    DEVICE void put_two(int t, float term, float next_term) {
        const bool is_odd = thread() % 2;
        const float others = shuffle_xor(is_odd ? term : next_term, 1);
        v[t + is_odd][thread() % ROW_THREADS / 2] = (is_odd ? next_term : term) + others;
    }

    DEVICE void write(const Tokens& out, i64 index, int count) const {
        constexpr int LANES = ROW_THREADS / CHUNK;
        constexpr int EACH = CHUNK / 2;
        const int mine = (u32)fresh_thread() % ROW_THREADS;
        const int t = mine / LANES;
        const Floats<EACH> shares = load_floats<EACH, true>(&v[t][mine % LANES * EACH], EACH);
        float total = 0;
        UNROLL
        for (int i = 0; i < EACH; i++) {
            total += shares.v[i];
        }
        total = sum_over<LANES>(total);
        if (mine % LANES == 0 && t < count) out.data.set(index + t * out.token_stride, total);
    }
};

// Step t of a group has the slots of `t ^ flip`.
template <int WIDE, class T> struct History {
    using Operand = OperandOf<T>;
    // In f16, z is as good as the hardware's tanh.
    using Z = typename Choice<in_pairs<T>, f16, float>::Type;
    using Buffer = Steps<T, CHUNK, BAND_ROWS, WIDE * TILE, true, ROW_THREADS>;

    // The state before each step; and z as the lanes hold it, which the walk replaces by p.
    Stash<Operand, GROUP * ROW_WARPS * WIDE> h, p;
    ForgetSums dforget;

    static DEVICE int slot(int t, int warp, int j) { return (t * ROW_WARPS + warp) * WIDE + j; }
    DEVICE Pack<Z, PER_LANE>& z(int t, int j) {
        return *(Pack<Z, PER_LANE>*)(p[slot(t, row_warp(), j)].corner + opaque(lane() * PER_LANE)).get();
    }

    // Sets `last` to the state after the group. Calls before_step(t) before it writes to a step's slots.
    template <class BeforeStep>
    DEVICE void record(State<T, WIDE>& state, const Weight<Operand, WIDE, false>& weight, const Group<T, WIDE>& group,
                       int flip, Fragment<Operand> (&last)[WIDE], BeforeStep before_step) {
        state.advance(weight, group, before_step,
                      [&](int t, int j, const Accumulator& candidate, const auto& before, const auto&) {
                          store_fragment(h[slot(t ^ flip, row_warp(), j)], before);
                          z(t ^ flip, j) = narrow<Z>(bit_cast<Floats<PER_LANE>>(candidate));
                      });
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            last[j] = state.rounded[j];
        }
        sync_warp();
    }

    // The group from step `first` of a chunk, of which `count` steps exist. `after` is the state after the step at
    // hand. Calls after_step(t) once a step's p is in its slots.
    template <class AfterStep>
    DEVICE KeyGradients walk(Accumulator (&g)[WIDE], const Weight<Operand, WIDE, true>& weight, const Buffer& steps,
                             int first, int count, float clipping, int flip, Fragment<Operand> (&after)[WIDE],
                             AfterStep after_step) {
        const Group<T, WIDE> group(steps, steps.q[first], steps.dy[first], first);
        KeyGradients keys;
        Vectors<Operand> v[WIDE], dy[WIDE];
        UNROLL
        for (int j = 0; j < WIDE; j++) {
            v[j] = load_vectors(Strided<T>{{steps.v[first], j * TILE}, steps.VALUE_STRIDE});
            dy[j] = load_vectors(Strided<T>{{steps.dy[first], j * TILE}, steps.VALUE_STRIDE});
        }

        // The compiler will not move a load from shared memory above a store, so each tile is loaded an iteration
        // ahead.
        struct Recorded {
            Fragment<Operand> before;
            Pack<Z, PER_LANE> z;
        };
        const auto recorded = [&](int t, int j) {
            return Recorded{load_fragment<LEFT, false>(h[slot(t ^ flip, row_warp(), j)]), z(t ^ flip, j)};
        };
        Recorded next = recorded(GROUP - 1, 0);
        float next_f = group.forget[GROUP - 1];
        FOR_EACH_STEP(back, (WARPS > ROW_WARPS ? 2 : 1)) {
            const int t = GROUP - 1 - back;
            const float f = next_f;
            const float limit = first + t < count ? clipping : infinity();
            if (t > 0) next_f = group.forget[t - 1];
            Fragment<Operand> rounded[WIDE];
            Accumulator whole[WIDE];
            KeyGradients all;
            float terms[2] = {};
            // Where the registers allow it, each tile of p goes straight into the product.
            constexpr bool IS_EAGER = WIDE <= 4;
            const auto clip = [&](int j) {
                add_outer_product(g[j], group.left, group.right[j], t);
                whole[j] = tile_of([&](int e) { return clamp_magnitude(g[j].v[e], limit); });
                g[j] = tile_of([&](int e) { return whole[j].v[e] * f; });
            };
            UNROLL
            for (int j = 0; IS_EAGER && j < WIDE; j++) {
                clip(j);
            }
            UNROLL
            for (int j = 0; j < WIDE; j++) {
                multiply_add(all.dq, after[j], dy[j]);
                after[j] = next.before;
                const Floats<PER_LANE> candidate = widen(next.z);
                const Accumulator change = minus(bit_cast<Accumulator>(candidate), next.before);
                if (j + 1 < WIDE) {
                    next = recorded(t, j + 1);
                } else if (t > 0) {
                    next = recorded(t - 1, 0);
                }
                if (!IS_EAGER) clip(j);
                rounded[j] = to_fragment<Operand>(tile_of([&](int e) {
                    terms[e % 2] = fmaf(-whole[j].v[e], change.v[e], terms[e % 2]);
                    return whole[j].v[e] * fmaf(candidate.v[e] * candidate.v[e], f - 1, 1 - f);
                }));
                if (IS_EAGER) weight.apply(g, rounded[j], j);
                // Every lane has read its z by the time that it joins in a product.
                multiply_add(all.dk, rounded[j], v[j]);
                store_fragment(p[slot(t ^ flip, row_warp(), j)], rounded[j]);
            }
            if (!IS_EAGER) weight.apply(g, rounded);
            keep_column(keys.dq, all.dq, t);
            keep_column(keys.dk, all.dk, t);
            dforget.put(first + t, terms[0] + terms[1]);
            after_step(t);
        }
        return keys;
    }

    // A group's keys, for the rows of SHARERS warps from `leader` on.
    template <int SHARERS> struct Keys {
        int leader;
        Vectors<Operand> k[SHARERS];

        DEVICE Keys(const Buffer& steps, int first) : leader(row_warp() / SHARERS * SHARERS) {
            UNROLL
            for (int member = 0; member < SHARERS; member++) {
                k[member] = load_vectors(Strided<T>{{steps.k[first], (leader + member) * TILE}, steps.KEY_STRIDE});
            }
        }
    };

    // Tile column j of dW and dv, for those rows and COUNT steps from `first` on.
    template <int COUNT, int SHARERS>
    DEVICE void sum_over_rows(WeightGradient<WIDE>& dweight, Columns& dv, const Keys<SHARERS>& keys, int j, int first,
                              int flip) {
        UNROLL_BY(WIDE <= 2 && in_pairs<T> ? COUNT : 2)
        for (int step = 0; step < COUNT; step++) {
            const int t = first + step;
            Columns all = {};
            UNROLL
            for (int member = 0; member < SHARERS; member++) {
                const Fragment<Operand> left = load_fragment<LEFT, true>(p[slot(t ^ flip, keys.leader + member, j)]);
                multiply_add(all, left, keys.k[member]);
                UNROLL
                for (int i = 0; i < WIDE; i++) {
                    multiply_add(dweight.tiles[i], left,
                                 load_fragment<RIGHT, true>(h[slot(t ^ flip, keys.leader + member, i)]));
                }
            }
            keep_column(dv, all, t);
        }
    }
};

}  // namespace xma
