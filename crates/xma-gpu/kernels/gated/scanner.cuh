// A warp of a gated scan on the matrix cores; scan.cuh has the formulas. It keeps 16 columns of a state, transposed, so
// that the state is a product's fragment without leaving the registers. So its tiles have a row for each of its values.
#pragma once
#include "gated/strip_state.cuh"

namespace xma {

template <class Plan, class Products> struct Scanner : StripState<Plan> {
    using Keys = typename Plan::Keys;
    using Values = typename Plan::Values;
    using Notes = typename Plan::Notes;
    using Base = StripState<Plan>;
    using Base::a, Base::job, Base::left, Base::state, Base::skip, Base::dskip, Base::has_skip;
    static constexpr int SCAN = Plan::SCAN;
    static constexpr int TILES = Plan::TILES;
    static constexpr int DEEP = Plan::DEPTH / TILE;
    static constexpr bool DELTA = Plan::DELTA;

    // What a lane needs of a chunk's notes. Loads are slow while products run, so they are all made before.
    struct Factors {
        Accumulator of[TILES];

        DEVICE explicit Factors(const float* factors) {
            UNROLL
            for (int i = 0; i < TILES; i++) {
                of[i] = tile_of([&](int e) { return factors[i * TILE + tile_column(e)]; });
            }
        }
    };

    struct Decays {
        Accumulator of[Plan::PER_CHANNEL ? DEEP : 1];
    };

    template <bool TRANSPOSED> struct Triangle {
        Fragment<T> tiles[triangle(TILES)];

        DEVICE explicit Triangle(const Stash<T, triangle(TILES)>& stored) {
            UNROLL
            for (int i = 0; i < triangle(TILES); i++) {
                tiles[i] = load_fragment<RIGHT, TRANSPOSED>(stored[i]);
            }
        }

        // Forward each token takes from the earlier ones, and in reverse from the later ones.
        DEVICE void add_times(Accumulator (&sums)[TILES], const Fragment<T> (&x)[TILES]) const {
            UNROLL
            for (int i = 0; i < TILES; i++) {
                UNROLL
                for (int j = 0; j <= i; j++) {
                    multiply_add(sums[SCAN == REVERSE ? j : i], x[SCAN == REVERSE ? i : j], tiles[triangle(i) + j]);
                }
            }
        }
    };

    DEVICE void load_values(Fragment<T> (&to)[TILES], const Values& values, int top) const {
        UNROLL
        for (int i = 0; i < TILES; i++) {
            to[i] = load_fragment<LEFT, true>(values.tile(top + i * TILE, left));
        }
    }

    DEVICE Decays load_decays(const Notes& notes) {
        const auto decay = [&](int channel) {
            return Plan::PER_CHANNEL ? notes.decays[channel] : notes.prepared.decay;
        };
        if (!DELTA && SCAN == RESIDUALS) this->note_decays(decay);
        Decays decays;
        UNROLL
        for (int d = 0; d < (Plan::PER_CHANNEL ? DEEP : 1); d++) {
            decays.of[d] = tile_of([&](int e) { return decay(d * TILE + tile_column(e)); });
        }
        return decays;
    }

    DEVICE void let_decay(const Decays& decays) {
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            state[d] = state[d] * decays.of[Plan::PER_CHANNEL ? d : 0];
        }
    }

    template <int N>
    DEVICE void start_reading(Accumulator (&reads)[N], Fragment<T> (&rounded)[DEEP], const Keys& keys) {
        round_all(rounded, state);
        Products::begin(reads, rounded);
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            Products::times_rows(reads, rounded[d], keys, d * TILE);
        }
        Products::commit();
    }

    DEVICE void add_to_state(const Fragment<T> (&x)[TILES], const Keys& keys, int top) {
        UNROLL
        for (int i = 0; i < TILES; i++) {
            Products::times_columns(state, x[i], keys, top + i * TILE);
        }
    }

    DEVICE void add_skip(Accumulator& sum, const Accumulator& x) const {
        sum = tile_of([&](int e) { return fmaf(skip[which_row(e)], x.v[e], sum.v[e]); });
    }

    DEVICE void forward(const Keys& keys, Values& values, const Notes& notes, bool has_results) {
        const auto& p = notes.prepared;
        // By the keys, if this is the delta rule, and then by any queries.
        constexpr int READS = (DELTA + (SCAN == OUTPUTS)) * TILES;
        const Decays decays = load_decays(notes);
        Fragment<T> rounded[TILES];
        load_values(rounded, values, 0);
        const Factors read(p.read);
        const Factors write(p.write);
        Accumulator reads[greater(READS, 1)] = {};
        Fragment<T> rounded_state[DEEP];
        if constexpr (READS > 0)
            start_reading(reads, rounded_state, keys.from_row(DELTA ? Plan::READERS : Plan::QUERIES));
        let_decay(decays);
        Accumulator z[TILES];
        UNROLL
        for (int i = 0; i < TILES; i++) {
            z[i] = to_accumulator(rounded[i]);
        }
        if constexpr (DELTA) {
            const Triangle<true> solver(p.solver());
            Products::await(reads, rounded_state);
            UNROLL
            for (int i = 0; i < TILES; i++) {
                const auto residual = [&](int e) { return fmaf(-read.of[i].v[e], reads[i].v[e], z[i].v[e]); };
                rounded[i] = to_fragment<T>(tile_of(residual));
                z[i] = {};
            }
            solver.add_times(z, rounded);
            round_all(rounded, z);
        }
        Fragment<T> written[TILES];
        UNROLL
        for (int i = 0; i < TILES; i++) {
            written[i] = to_fragment<T>(z[i] * write.of[i]);
        }
        Accumulator y[TILES] = {};
        if constexpr (SCAN == OUTPUTS) {
            Triangle<false>(p.scores()).add_times(y, rounded);
            if (!DELTA) Products::await(reads, rounded_state);
        }
        Products::begin(state, written);
        add_to_state(written, keys, Plan::WRITERS);
        Products::commit();
        UNROLL
        for (int i = 0; i < TILES; i++) {
            if constexpr (SCAN == OUTPUTS) {
                y[i] = y[i] + by_tokens(reads[READS - TILES + i], p.query, i);
                if (has_skip()) add_skip(y[i], z[i]);
                rounded[i] = to_fragment<T>(y[i]);
            }
            if (has_results && READS > 0) Products::store_transposed(values.tile(i * TILE, left), rounded[i]);
        }
        Products::await(state, written);
    }

    // A summary needs only the gradient of the state, and without the delta rule that needs no reads.
    template <bool HAS_READS> DEVICE void reverse(const Keys& keys, Values& values, Notes& notes, bool has_results) {
        const auto& p = notes.prepared;
        const Decays decays = load_decays(notes);
        Fragment<T> dy[TILES];
        load_values(dy, values, 0);
        const Factors query(p.query);
        const Factors write(p.write);
        Accumulator dw[TILES] = {};
        if constexpr (HAS_READS) Triangle<true>(p.scores()).add_times(dw, dy);
        Accumulator reads[TILES] = {};
        Fragment<T> rounded_state[DEEP];
        if constexpr (HAS_READS) start_reading(reads, rounded_state, keys.from_row(Plan::WRITERS));
        let_decay(decays);
        // What the queries add to the gradient of the state, and what the keys take from it.
        Fragment<T> added[TILES];
        Fragment<T> taken[TILES] = {};
        UNROLL
        for (int i = 0; i < TILES; i++) {
            added[i] = to_fragment<T>(to_accumulator(dy[i]) * query.of[i]);
        }
        if constexpr (HAS_READS) Products::await(reads, rounded_state);
        UNROLL
        for (int i = 0; HAS_READS && i < TILES; i++) {
            dw[i] = dw[i] + reads[i] * write.of[i];
        }
        if constexpr (DELTA) {
            round_all(taken, dw);
            UNROLL
            for (int i = 0; i < TILES; i++) {
                dw[i] = {};
            }
            Triangle<false>(p.solver()).add_times(dw, taken);
        }
        Accumulator dv[TILES];
        UNROLL
        for (int i = 0; i < TILES; i++) {
            dv[i] = by_tokens(dw[i], p.strength, i);
            const Accumulator read = by_tokens(dv[i], p.read, i);
            if (DELTA) taken[i] = to_fragment<T>(tile_of([&](int e) { return -read.v[e]; }));
        }
        Products::begin(state, added);
        if constexpr (DELTA) Products::begin(taken);
        add_to_state(added, keys, Plan::QUERIES);
        if constexpr (DELTA) add_to_state(taken, keys, Plan::READERS);
        Products::commit();
        UNROLL
        for (int i = 0; i < TILES; i++) {
            if (has_results) leave_gradients(values, notes, i * TILE, to_accumulator(dy[i]), dw[i], dv[i]);
        }
        Products::await(state, added, taken);
    }

    // For the tokens from `top` on. dv takes the place of dy.
    DEVICE void leave_gradients(Values& values, Notes& notes, int top, const Accumulator& dy, const Accumulator& dw,
                                Accumulator dv) {
        const auto residuals = values.tile(Plan::CHUNK + top, left);
        if (has_skip()) {
            add_skip(dv, dy);
            const Accumulator v = to_accumulator(load_fragment<LEFT, true>(residuals));
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                dskip[which_row(e)] = fmaf(dy.v[e], v.v[e], dskip[which_row(e)]);
            }
        }
        Products::store_transposed(values.tile(top, left), to_fragment<T>(dv));
        if (!a.dstrength.data.address) return;
        Accumulator products = {};
        multiply_add(products, transposed(to_fragment<T>(dw)), load_fragment<RIGHT, false>(residuals));
        each_on_diagonal(products, [&](int token, float sum) { notes.dstrength[left / TILE][top + token] = sum; });
    }

    // save(checkpoint, tiles) stores the warp's 16 rows of one.
    template <class Save> DEVICE void scan_chunk(const Keys& keys, Values& values, Notes& notes, int turn, Save save) {
        const u32 first = job.first_token(turn);
        const bool has_results = !job.summarizes(a);
        const bool is_checkpoint =
            SCAN == REVERSE ? first % Plan::SPAN == Plan::SPAN - Plan::CHUNK || turn == 0 : first % Plan::SPAN == 0;
        if (SCAN != OUTPUTS && has_results && a.checkpoints && is_checkpoint && job.left() + left < (int)a.value) {
            Fragment<T> rounded[DEEP];
            round_all(rounded, state);
            save(this->checkpoint(first), rounded);
        }
        if constexpr (SCAN != REVERSE) {
            forward(keys, values, notes, has_results);
        } else if (DELTA || has_results) {
            reverse<true>(keys, values, notes, has_results);
        } else {
            reverse<false>(keys, values, notes, false);
        }
    }
};

}  // namespace xma
