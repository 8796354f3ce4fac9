// y = softmax(q kᵀ) v over a paged cache, on the matrix cores, for 16-bit queries.
//
// A block brings TILE keys for each of its warps into shared memory at a step, STAGES - 1 steps ahead. In decoding
// (ROW_WARPS = 1) the warps share one tile of rows and each takes its own keys; for a prompt each has its own rows.
//
//   await_copies, sync_block   step n has arrived, and all warps have finished with step n − 1
//   fetch                      step n + STAGES − 1, into the stage of step n − 1, from the addresses in `sources`
//   sources                    the addresses of step n + STAGES, for the fetch after the next barrier
//   scores, softmax, sums      of step n
#include "attention/attention_blocks.cuh"
#include "attention/paged_attention.cuh"

namespace xma {

constexpr int KEYS = WARPS * TILE;

template <int DIM, class T> struct KeysAndValues {
    using Operand = T;
    static constexpr bool IS_RAW = false;
    Swizzled<T, KEYS, DIM> k, v;

    // The column of a head that column `column` of tile `d` stands for.
    static DEVICE int column_of(int d, int column) { return d * TILE + column; }

    // Calls body(d, fragment) for the tiles of 16 keys, or transposed of their values.
    template <bool VALUES, class Body> DEVICE void each_tile(int top, Body body) const {
        UNROLL
        for (int d = 0; d < DIM / TILE; d++) {
            body(d, load_fragment<RIGHT, VALUES>((VALUES ? v : k).tile(top, d * TILE)));
        }
    }
};

// FP8 as it is stored. It is loaded as if each two neighbours were one element of 16 bits, which then makes a tile of
// even columns and one of odd columns. Those are f16, since the hardware converts to nothing else.
template <int DIM> struct RawKeysAndValues {
    using Operand = f16;
    static constexpr bool IS_RAW = true;
    Swizzled<f16, KEYS, DIM / 2> k, v;

    static DEVICE int column_of(int d, int column) { return d / 2 * 2 * TILE + 2 * column + d % 2; }

    template <bool VALUES, class Body> DEVICE void each_tile(int top, Body body) const {
        UNROLL
        for (int d = 0; d < DIM / TILE; d += 2) {
            const Fragment<f16> pairs = load_fragment<RIGHT, VALUES>((VALUES ? v : k).tile(top, d / 2 * TILE));
            Fragment<f16> even, odd;
            UNROLL
            for (u32 i = 0; i < sizeof(pairs) / 4; i++) {
                deal_f8_to_f16(pairs.r[i], even.r[i], odd.r[i]);
            }
            body(d, even);
            body(d + 1, odd);
        }
    }
};

// Each warp's results, in the place of the stages. The gap spreads the rows over the banks.
template <int DIM> struct WarpResults {
    float sums[WARPS * TILE][DIM + 8];
    Running softmaxes[WARPS * TILE];
};

// Copies are asynchronous unless the cache is unaligned.
template <int DIM, class Stage, class C> DEVICE void fetch_keys(Stage& stage, const KeySource<C>* sources, int dim) {
    using T = typename Stage::Operand;
    // The cache's elements in a piece.
    constexpr int N = Stage::IS_RAW ? 16 : 8;
    constexpr int PIECES = DIM / N;
    const auto set = [](Place<T> place, const Pack<T, 8>& pack) { *(Pack<T, 8>*)place.get() = pack; };
    // The compiler keeps each load of a source behind the copy before it. FP8 has the registers to load them all first.
    KeySource<C> held[Stage::IS_RAW ? ceil_div(KEYS * PIECES, THREADS) : 1];
    UNROLL
    for (int first = 0; Stage::IS_RAW && first < KEYS * PIECES; first += THREADS) {
        held[first / THREADS] = sources[(first + thread()) / PIECES % KEYS];
    }
    UNROLL_BY(REGULAR ? PIECES : 1)
    for (int first = 0; first < KEYS * PIECES; first += THREADS) {
        const int key = (first + thread()) / PIECES;
        const int piece = (first + thread()) % PIECES;
        if (KEYS * PIECES % THREADS && key >= KEYS) break;
        const KeySource<C> source = Stage::IS_RAW ? held[first / THREADS] : sources[key];
        const int column = piece * N;
        const Place<T> k = stage.k.at(key, piece * 8);
        const Place<T> v = stage.v.at(key, piece * 8);
        if (!source.k || column >= dim) {
            // All ones is NaN in every dtype.
            set(k, {{source.is_bad() ? ~0u : 0}});
            set(v, {});
        } else if constexpr (REGULAR) {
            start_copy(k, source.k + column);
            start_copy(v, source.v + column);
        } else {
            set(k, narrow<T>(load_floats<8>(source.k + column, dim - column)));
            set(v, narrow<T>(load_floats<8>(source.v + column, dim - column)));
        }
    }
}

// The keys and values that are in flight, and where those of later steps lie.
template <int DIM, int STAGES, class T, class C> struct Pipeline {
    using Stage = typename Choice<REGULAR && !same<T, C>, RawKeysAndValues<DIM>, KeysAndValues<DIM, T>>::Type;

    Stage stages[STAGES];
    KeySource<C> sources[STAGES * KEYS];
};

template <int DIM, int STAGES, class T, class C> union PagedShared {
    Pipeline<DIM, STAGES, T, C> pipeline;
    WarpResults<DIM> results;
};

// Rounds a warp's queries, which are null past the last row. Where bf16 becomes f16, each row is first divided by a
// power of two near its largest element, which is left in `units`.
template <class Stage, int DEEP, class T>
DEVICE void load_queries(Fragment<typename Stage::Operand> (&q)[DEEP], float (&units)[LANE_ROWS],
                         const T* const (&queries)[LANE_ROWS], int dim) {
    constexpr bool RESCALES = !same<T, typename Stage::Operand>;
    Accumulator wide[DEEP];
    float largest[LANE_ROWS] = {};
    UNROLL
    for (int d = 0; d < DEEP; d++) {
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const int column = Stage::column_of(d, tile_column(e));
            wide[d].v[e] = widen(queries[which_row(e)] && column < dim ? queries[which_row(e)][column] : T{});
            largest[which_row(e)] = fmaxf(largest[which_row(e)], fabsf(wide[d].v[e]));
        }
    }
    float inverses[LANE_ROWS];
    UNROLL
    for (int r = 0; r < LANE_ROWS; r++) {
        const float top = RESCALES ? over_row(largest[r], [](float x, float y) { return fmaxf(x, y); }) : 1;
        const Unit unit = Unit::near(top);
        units[r] = unit.size;
        inverses[r] = unit.inverse;
    }
    UNROLL
    for (int d = 0; d < DEEP; d++) {
        q[d] =
            to_fragment<typename Stage::Operand>(tile_of([&](int e) { return wide[d].v[e] * inverses[which_row(e)]; }));
    }
}

template <int DIM, int ROW_WARPS, int STAGES, class T, class C>
KERNEL void paged_attention_tiles(const PagedArguments& a, PagedShared<DIM, STAGES, T, C>& shared) {
    constexpr int DEEP = DIM / TILE;
    constexpr int ACROSS = ROW_WARPS;
    constexpr int KEY_WARPS = WARPS / ROW_WARPS;
    using Work = Share<ROW_WARPS * TILE, KEYS>;
    using Stage = typename Pipeline<DIM, STAGES, T, C>::Stage;
    using Operand = Fragment<typename Stage::Operand>;
    Stage* stages = shared.pipeline.stages;
    KeySource<C>* sources = shared.pipeline.sources;
    // This is `shared.results`. Named that way, it costs the kernel for prompts 3% more instructions under NVRTC 13.
    WarpResults<DIM>& results = shared_memory<WarpResults<DIM>>();
    const int top = warp() % ROW_WARPS * TILE;
    const int left = warp() / ROW_WARPS * ACROSS * TILE;
    const int dim = a.dim;

    let_later_kernels_start();
    FOR_EACH_BLOCK(item, Work::count(a)) {
        const Work share(a, item);
        if (!share.rows) continue;
        const int steps = ceil_div<u32>(share.end - share.begin, KEYS);
        const auto key_at = [&](int step, int place) -> u32 { return share.begin + (u32)step * KEYS + place; };
        const auto fetch = [&](int step) {
            if (step < steps) fetch_keys<DIM>(stages[step % STAGES], sources + step % STAGES * KEYS, dim);
            commit_copies();
        };
        // The table is read a step before its entries become addresses, and those are used a step later.
        i64 block = thread() < KEYS ? share.block_of(key_at(STAGES, thread())) : 0;
        for (int i = thread(); i < STAGES * KEYS; i += THREADS) {
            sources[i] = share.template source<C>(key_at(0, i), share.block_of(key_at(0, i)));
        }
        sync_block();
        NO_UNROLL
        for (int step = 0; step < STAGES - 1; step++) {
            fetch(step);
        }

        typename Work::RowMask masks[LANE_ROWS];
        const T* queries[LANE_ROWS];
        Running softmaxes[LANE_ROWS];
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const int row = top + lane_row(r);
            masks[r] = share.mask_of(row);
            softmaxes[r] = {-LARGEST, 0};
            queries[r] = row < share.rows ? a.q.row<T>(share.token_of(row), share.head_of(row)) : nullptr;
        }
        Operand q[DEEP];
        float units[LANE_ROWS];
        load_queries<Stage>(q, units, queries, dim);
        Accumulator sums[DEEP] = {};

        NO_UNROLL
        for (int step = 0; step < steps; step++) {
            await_copies<STAGES - 2>();
            sync_block();
            fetch(step + STAGES - 1);
            if (thread() < KEYS) {
                sources[step % STAGES * KEYS + thread()] =
                    share.template source<C>(key_at(step + STAGES, thread()), block);
                block = share.block_of(key_at(step + STAGES + 1, thread()));
            }
            if (top >= share.rows) continue;
            const Stage& stage = stages[step % STAGES];
            Accumulator scores[ACROSS] = {};
            float largest[LANE_ROWS];
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                largest[r] = softmaxes[r].largest;
            }
            UNROLL
            for (int c = 0; c < ACROSS; c++) {
                stage.template each_tile<false>(
                    left + c * TILE, [&](int d, const Operand& keys) { multiply_add(scores[c], q[d], keys); });
            }
            // Most of a prompt's steps need no mask.
            bool is_plain = ROW_WARPS > 1 && !a.softcap && !a.slopes.address;
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                is_plain &= masks[r].begin <= key_at(step, 0) && key_at(step, KEYS) <= masks[r].end;
            }
            if (is_plain) {
                EACH_TILE(c, e, ACROSS, PER_LANE) {
                    scores[c].v[e] = scores[c].v[e] * units[which_row(e)] * share.scale;
                }
            } else {
                EACH_TILE(c, e, ACROSS, PER_LANE) {
                    const u32 key = key_at(step, left + c * TILE + tile_column(e));
                    const float product = scores[c].v[e] * units[which_row(e)];
                    scores[c].v[e] = share.template score<T>(masks[which_row(e)], key, product);
                }
            }
            EACH_TILE(c, e, ACROSS, PER_LANE) {
                largest[which_row(e)] = fmaxf(largest[which_row(e)], scores[c].v[e]);
            }
            bool must_move = false;
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                must_move |= largest[r] - softmaxes[r].largest > HEADROOM;
            }
            if (ballot(must_move)) {
                float kept[LANE_ROWS];
                UNROLL
                for (int r = 0; r < LANE_ROWS; r++) {
                    largest[r] = over_row(largest[r], [](float x, float y) { return fmaxf(x, y); });
                    kept[r] = fast_exp2(softmaxes[r].largest - largest[r]);
                    softmaxes[r] = {largest[r], softmaxes[r].total * kept[r]};
                }
                UNROLL
                for (int d = 0; d < DEEP; d++) {
                    sums[d] = sums[d] * tile_of([&](int e) { return kept[which_row(e)]; });
                }
            }
            UNROLL
            for (int c = 0; c < ACROSS; c++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    scores[c].v[e] = fast_exp2(scores[c].v[e] - softmaxes[which_row(e)].largest);
                    softmaxes[which_row(e)].total += scores[c].v[e];
                }
                const Operand weights = to_fragment<typename Stage::Operand>(scores[c]);
                stage.template each_tile<true>(
                    left + c * TILE, [&](int d, const Operand& values) { multiply_add(sums[d], weights, values); });
            }
        }

        sync_block();
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            softmaxes[r].total = over_row(softmaxes[r].total, [](float x, float y) { return x + y; });
            if (!(lane() & ROW_MATES)) results.softmaxes[warp() * TILE + lane_row(r)] = softmaxes[r];
        }
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                if (top + tile_row(e) < share.rows) {
                    results.sums[warp() * TILE + tile_row(e)][Stage::column_of(d, tile_column(e))] = sums[d].v[e];
                }
            }
        }
        sync_block();
        for (int i = thread(); i < share.rows * DIM; i += THREADS) {
            const int row = i / DIM;
            const int column = i % DIM;
            Running softmax = results.softmaxes[row];
            float sum = results.sums[row][column];
            UNROLL
            for (int w = 1; w < KEY_WARPS; w++) {
                join(softmax, sum, results.softmaxes[w * TILE + row], results.sums[w * TILE + row][column]);
            }
            if (column < dim) share.template publish<T>(row, column, softmax, sum);
        }
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
