// y = softmax(q kᵀ) v over a paged cache, on the matrix cores, for 16-bit queries.
//
// A block brings TILE keys for each of its warps into shared memory at a step, STAGES - 1 steps ahead. In decoding
// (ROW_WARPS = 1) the warps share one tile of rows and each takes its own keys; for a prompt each has its own rows.
//
//   await_copies, sync_block   step n has arrived, and all warps have finished with step n − 1
//   fetch                      step n + STAGES − 1, into the stage of step n − 1, from the addresses in `sources`
//   sources                    the addresses of step n + STAGES, for the fetch after the next barrier
//   prepare                    for FP8 only: convert step n to 16 bits, and sync_block
//   scores, softmax, sums      of step n
#include "attention/attention_blocks.cuh"
#include "attention/paged_attention.cuh"

namespace xma {

constexpr int KEYS = WARPS * TILE;

template <int DIM, class T> struct KeysAndValues {
    Swizzled<T, KEYS, DIM> k, v;
};

// Each warp's results, in the place of the stages. The gap spreads the rows over the banks.
template <int DIM> struct WarpResults {
    float sums[WARPS * TILE][DIM + 8];
    Running softmaxes[WARPS * TILE];
};

// FP8 as it is stored, 16 elements to a piece.
template <int DIM> struct RawKeysAndValues {
    Words<4> k[KEYS * DIM / 16], v[KEYS * DIM / 16];
};

template <int DIM, class Body> DEVICE void each_raw_piece(Body body) {
    UNROLL
    for (int first = 0; first < KEYS * DIM / 16; first += THREADS) {
        const int index = first + thread();
        if (KEYS * DIM / 16 % THREADS == 0 || index < KEYS * DIM / 16) {
            body(index, index / (DIM / 16), index % (DIM / 16) * 16);
        }
    }
}

template <int DIM, class Source> DEVICE void fetch_keys(RawKeysAndValues<DIM>& stage, const Source* sources, int dim) {
    each_raw_piece<DIM>([&](int index, int key, int column) {
        const Source source = sources[key];
        if (source.k && column < dim) {
            start_copy(Place<Words<4>>(stage.k, index), source.k + column);
            start_copy(Place<Words<4>>(stage.v, index), source.v + column);
        } else {
            stage.k[index] = {{source.is_bad() ? ~0u : 0}};
            stage.v[index] = {};
        }
    });
}

// Each thread converts the pieces that it fetched.
template <int DIM, class T> DEVICE void convert(KeysAndValues<DIM, T>& tiles, const RawKeysAndValues<DIM>& stage) {
    each_raw_piece<DIM>([&](int index, int key, int column) {
        UNROLL
        for (int which = 0; which < 2; which++) {
            const Words<4> raw = (which ? stage.v : stage.k)[index];
            UNROLL
            for (int half = 0; half < 2; half++) {
                Pack<f16, 8> wide;
                UNROLL
                for (int i = 0; i < 4; i++) {
                    wide.v[i] = f8_pair_to_f16(raw.v[2 * half + i / 2] >> i % 2 * 16);
                }
                Pack<T, 8>& target = *(Pack<T, 8>*)(which ? tiles.v : tiles.k).at(key, column + 8 * half).get();
                if constexpr (same<T, f16>) {
                    target = wide;
                } else {
                    target = narrow<T>(widen(wide));
                }
            }
        }
    });
}

// Copies are asynchronous unless the cache is unaligned.
template <int DIM, class T, class Source>
DEVICE void fetch_keys(KeysAndValues<DIM, T>& stage, const Source* sources, int dim) {
    constexpr int PIECES = DIM / 8;
    const auto set = [](Place<T> place, const Pack<T, 8>& pack) { *(Pack<T, 8>*)place.get() = pack; };
    const auto blank = [](const Source& source) {
        Floats<8> x;
        UNROLL
        for (int i = 0; i < 8; i++) {
            x.v[i] = source.is_bad() ? not_a_number() : 0;
        }
        return narrow<T>(x);
    };
    UNROLL_BY(REGULAR ? PIECES : 1)
    for (int first = 0; first < KEYS * PIECES; first += THREADS) {
        const int key = (first + thread()) / PIECES;
        const int column = (first + thread()) % PIECES * 8;
        if (KEYS * PIECES % THREADS && key >= KEYS) break;
        const Source source = sources[key];
        const Place<T> k = stage.k.at(key, column);
        const Place<T> v = stage.v.at(key, column);
        if (!source.k || column >= dim) {
            set(k, blank(source));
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
template <int DIM, int STAGES, class T, class C, bool IS_RAW = REGULAR && !same<T, C>> struct Pipeline {
    KeysAndValues<DIM, T> stages[STAGES];
    KeySource<C> sources[STAGES * KEYS];

    DEVICE void prepare(int) {}
    DEVICE const auto& tiles_of(int step) const { return stages[step % STAGES]; }
};

// FP8 waits in the stages as it is, and is converted into one pair of tiles.
template <int DIM, int STAGES, class T, class C> struct Pipeline<DIM, STAGES, T, C, true> {
    KeysAndValues<DIM, T> tiles;
    RawKeysAndValues<DIM> stages[STAGES];
    KeySource<C> sources[STAGES * KEYS];

    // The whole block must call this.
    DEVICE void prepare(int step) {
        convert(tiles, stages[step % STAGES]);
        sync_block();
    }
    DEVICE const auto& tiles_of(int) const { return tiles; }
};

template <int DIM, int STAGES, class T, class C> union PagedShared {
    Pipeline<DIM, STAGES, T, C> pipeline;
    WarpResults<DIM> results;
};

template <int DIM, int ROW_WARPS, int STAGES, class T, class C>
KERNEL void paged_attention_tiles(const PagedArguments& a, PagedShared<DIM, STAGES, T, C>& shared) {
    constexpr int DEEP = DIM / TILE;
    constexpr int ACROSS = ROW_WARPS;
    constexpr int KEY_WARPS = WARPS / ROW_WARPS;
    using Work = Share<ROW_WARPS * TILE, KEYS>;
    auto* stages = shared.pipeline.stages;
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
            if (step < steps) fetch_keys(stages[step % STAGES], sources + step % STAGES * KEYS, dim);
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
        Fragment<T> q[DEEP];
        Accumulator sums[DEEP] = {};
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            Accumulator wide;
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                const int column = d * TILE + tile_column(e);
                wide.v[e] = widen(queries[which_row(e)] && column < dim ? queries[which_row(e)][column] : T{});
            }
            q[d] = to_fragment<T>(wide);
        }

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
            shared.pipeline.prepare(step);
            if (top >= share.rows) continue;
            const auto& stage = shared.pipeline.tiles_of(step);
            Accumulator scores[ACROSS] = {};
            float largest[LANE_ROWS], kept[LANE_ROWS];
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                largest[r] = softmaxes[r].largest;
            }
            UNROLL
            for (int c = 0; c < ACROSS; c++) {
                UNROLL
                for (int d = 0; d < DEEP; d++) {
                    multiply_add(scores[c], q[d], load_fragment<RIGHT, false>(stage.k.tile(left + c * TILE, d * TILE)));
                }
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    scores[c].v[e] = share.template score<T>(
                        masks[which_row(e)], key_at(step, left + c * TILE + tile_column(e)), scores[c].v[e]);
                    largest[which_row(e)] = fmaxf(largest[which_row(e)], scores[c].v[e]);
                }
            }
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                largest[r] = over_row(largest[r], [](float x, float y) { return fmaxf(x, y); });
                kept[r] = fast_exp2(softmaxes[r].largest - largest[r]);
                softmaxes[r] = {largest[r], softmaxes[r].total * kept[r]};
            }
            UNROLL
            for (int d = 0; d < DEEP; d++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    sums[d].v[e] *= kept[which_row(e)];
                }
            }
            UNROLL
            for (int c = 0; c < ACROSS; c++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    softmaxes[which_row(e)].total += scores[c].v[e] = fast_exp2(scores[c].v[e] - largest[which_row(e)]);
                }
                const Fragment<T> weights = to_fragment<T>(scores[c]);
                UNROLL
                for (int d = 0; d < DEEP; d++) {
                    multiply_add(sums[d], weights, load_fragment<RIGHT, true>(stage.v.tile(left + c * TILE, d * TILE)));
                }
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
                    results.sums[warp() * TILE + tile_row(e)][d * TILE + tile_column(e)] = sums[d].v[e];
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
