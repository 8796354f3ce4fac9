// Attention's two kinds of product, on the matrix cores.
//
// Some rows are resident in a block, DOWN tiles of them to a warp, while chunks of the other side's stream past:
//   compare   scores = resident chunkᵀ
//   gather    sums += scores chunk
#pragma once
#include "tile/reduce.cuh"
#include "recurrent/sequences.cuh"
#include "tile/split.cuh"
#include "tile/staging.cuh"

namespace xma {

#define EACH_TILE(m, c, DOWN, ACROSS) \
    UNROLL                            \
    for (int m = 0; m < DOWN; m++)    \
        UNROLL                        \
    for (int c = 0; c < ACROSS; c++)
#define EACH_ENTRY(m, c, e, DOWN, ACROSS) \
    EACH_TILE(m, c, DOWN, ACROSS)         \
        UNROLL                            \
    for (int e = 0; e < PER_LANE; e++)

// A softmax's offset follows its largest score only once that is this far above it, so the sums are seldom rescaled.
constexpr float HEADROOM = 8;

// Some forms below are faster on NVIDIA's GPUs, but make AMD's compiler spill more registers.
constexpr bool ON_NVIDIA = !XMA_AMD;

// A tile of a Swizzled matrix. All those of a row share one register for a lane's place, which attention is short of.
template <class T, int COLUMNS> struct LeanTile {
    using Element = T;
    typename Swizzled<T, TILE, COLUMNS>::Tile whole;

    DEVICE Place<T> piece(int row, int half) const {
        if constexpr (!ON_NVIDIA) return whole.piece(row, half);
        return whole.corner + (opaque(Swizzled<T, TILE, COLUMNS>::index(row, half)) ^ whole.first_piece * 8);
    }
};

template <class T, int ROWS, int COLUMNS>
DEVICE LeanTile<T, COLUMNS> lean_tile(const Swizzled<T, ROWS, COLUMNS>& matrix, int top, int left) {
    const auto tile = matrix.tile(top, left);
    return {{tile.corner, tile.first_piece}};
}

template <class T, int DOWN, int CHUNK, int COLUMNS> struct Resident : Block<T, WARPS * DOWN * TILE, COLUMNS> {
    using Streamed = Block<T, CHUNK, COLUMNS>;
    using Scores = Accumulator[DOWN][CHUNK / TILE];

    DEVICE auto tile(int m, int left) const { return lean_tile(*this, (warp() * DOWN + m) * TILE, left * TILE); }

    template <int WIDTH> DEVICE void compare(Scores& scores, const HeadRows<T>&, const Streamed& chunk) const {
        UNROLL
        for (int i = 0; i < WIDTH / TILE; i++) {
            Fragment<T> left[DOWN];
            UNROLL
            for (int m = 0; m < DOWN; m++) {
                left[m] = load_fragment<LEFT, false>(tile(m, i));
            }
            UNROLL
            for (int c = 0; c < CHUNK / TILE; c++) {
                const Fragment<T> right = load_fragment<RIGHT, false>(lean_tile(chunk, c * TILE, i * TILE));
                UNROLL
                for (int m = 0; m < DOWN; m++) {
                    multiply_add(scores[m][c], left[m], right);
                }
            }
        }
    }

    // weights(m, c) is a tile of the scores, as a fragment.
    template <int ACROSS, class Weights>
    static DEVICE void gather_tiles(Accumulator (&sums)[DOWN][ACROSS], Weights weights, const Streamed& chunk) {
        UNROLL
        for (int c = 0; c < CHUNK / TILE; c++) {
            Fragment<T> left[DOWN];
            UNROLL
            for (int m = 0; m < DOWN; m++) {
                left[m] = weights(m, c);
            }
            UNROLL
            for (int i = 0; i < ACROSS; i++) {
                const Fragment<T> right = load_fragment<RIGHT, true>(lean_tile(chunk, c * TILE, i * TILE));
                UNROLL
                for (int m = 0; m < DOWN; m++) {
                    multiply_add(sums[m][i], left[m], right);
                }
            }
        }
    }

    template <int ACROSS>
    DEVICE void gather(Accumulator (&sums)[DOWN][ACROSS], const Scores& scores, const Streamed& chunk) {
        gather_tiles(sums, [&](int m, int c) { return to_fragment<T>(scores[m][c]); }, chunk);
    }

    // Results pass through the warp's resident rows, to be written 16 bytes at a time.
    template <int ACROSS> DEVICE void write(const HeadRows<T>& to, const Accumulator (&sums)[DOWN][ACROSS]) {
        if (warp() * DOWN * TILE >= to.rows) return;
        EACH_TILE(m, i, DOWN, ACROSS) {
            store_fragment(tile(m, i), to_fragment<T>(sums[m][i]));
        }
        sync_warp();
        constexpr int EACH = ceil_div(DOWN * TILE * 2 * ACROSS, WARP);
        UNROLL_BY(!REGULAR ? 1 : ON_NVIDIA ? EACH : 4)
        for (int i = 0; i < EACH; i++) {
            const u32 piece = i * WARP + (u32)lane();
            const int row = warp() * DOWN * TILE + piece / (2 * ACROSS) % (DOWN * TILE);
            const int column = piece % (2 * ACROSS) * 8;
            const Pack<T, 8> pack = *(Pack<T, 8>*)this->at(row, column).get();
            const bool exists = piece < DOWN * TILE * 2 * ACROSS && row < to.rows && column < to.columns;
            if (exists) store(to.at(row, column), pack, to.columns - column);
        }
    }
};

// A tile of f32 rows with its columns in the order of dense_column, which suits vector loads, and zeros past their
// ends.
DEVICE Accumulator load_dense_tile(const HeadRows<float>& from, int top, int left) {
    constexpr int LOADS = PER_LANE / LANE_ROWS / 4;
    Floats<4> held[LANE_ROWS][LOADS];
    EACH_TILE(r, i, LANE_ROWS, LOADS) {
        const int row = top + lane_row(r);
        const int column = left + dense_column(tile_column(0)) + 4 * i;
        const bool exists = row < from.rows && column < from.columns;
        held[r][i] = exists ? load_floats<4>(from.at(row, column), from.columns - column) : Floats<4>{};
    }
    return tile_of([&](int e) { return held[which_row(e)][place_in_row(e) / 4].v[place_in_row(e) % 4]; });
}

// Rows of f32 in shared memory, split once for all the warps. Each tile has its columns in the order of dense_column.
template <int ROWS, int COLUMNS> struct ThirdsBlock {
    static constexpr int ACROSS = COLUMNS / TILE;
    static constexpr int TILES = ROWS / TILE * ACROSS;
    Swizzled<bf16, ROWS, COLUMNS> parts[3];

    // The rows are ready after sync_block.
    DEVICE void fetch(const HeadRows<float>& from) {
        constexpr int AT_ONCE = REGULAR ? lesser(ceil_div(TILES, WARPS), 2) : 1;
        NO_UNROLL
        for (int first = warp() * AT_ONCE; first < TILES; first += WARPS * AT_ONCE) {
            Accumulator tiles[AT_ONCE];
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                tiles[i] = load_dense_tile(from, (first + i) / ACROSS * TILE, (first + i) % ACROSS * TILE);
            }
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                const Thirds thirds = Thirds::of(tiles[i]);
                UNROLL
                for (int part = 0; part < 3; part++) {
                    store_fragment(parts[part].tile((first + i) / ACROSS * TILE, (first + i) % ACROSS * TILE),
                                   thirds.parts[part]);
                }
            }
        }
    }

    template <bool TRANSPOSED> DEVICE Thirds tile(int top, int left) const {
        const auto part = [&](int i) { return load_fragment<RIGHT, TRANSPOSED>(parts[i].tile(top, left)); };
        return {{part(0), part(1), part(2)}};
    }
};

// f32 operands are split in three, since an exponential magnifies a score's error and the gradients' terms cancel.
// The block's rows are read through the cache, which leaves room in 64 KiB for chunks of the widest heads.
template <int DOWN, int CHUNK, int COLUMNS> struct Resident<float, DOWN, CHUNK, COLUMNS> {
    using Streamed = ThirdsBlock<CHUNK, COLUMNS>;
    using Scores = Accumulator[DOWN][CHUNK / TILE];

    DEVICE void fetch(const HeadRows<float>&) {}

    template <int WIDTH>
    DEVICE void compare(Scores& scores, const HeadRows<float>& resident, const Streamed& chunk) const {
        // Each tile is loaded an iteration ahead, since the compiler will not move it above a load of a fragment.
        Accumulator next[DOWN];
        UNROLL
        for (int m = 0; m < DOWN; m++) {
            next[m] = load_dense_tile(resident, (warp() * DOWN + m) * TILE, 0);
        }
        NO_UNROLL
        for (int first = 0; first < WIDTH; first += TILE) {
            Thirds left[DOWN];
            UNROLL
            for (int m = 0; m < DOWN; m++) {
                left[m] = Thirds::of(next[m]);
                if (first + TILE < WIDTH) next[m] = load_dense_tile(resident, (warp() * DOWN + m) * TILE, first + TILE);
            }
            UNROLL
            for (int c = 0; c < CHUNK / TILE; c++) {
                const Thirds right = chunk.template tile<false>(c * TILE, first);
                UNROLL
                for (int m = 0; m < DOWN; m++) {
                    multiply_add(scores[m][c], left[m], right);
                }
            }
        }
    }

    template <int ACROSS>
    DEVICE void gather(Accumulator (&sums)[DOWN][ACROSS], const Scores& scores, const Streamed& chunk) {
        UNROLL
        for (int c = 0; c < CHUNK / TILE; c++) {
            Thirds left[DOWN];
            UNROLL
            for (int m = 0; m < DOWN; m++) {
                left[m] = Thirds::of(scores[m][c]);
            }
            UNROLL
            for (int i = 0; i < ACROSS; i++) {
                const Thirds right = chunk.template tile<true>(c * TILE, i * TILE);
                UNROLL
                for (int m = 0; m < DOWN; m++) {
                    multiply_add(sums[m][i], left[m], right);
                }
            }
        }
    }

    template <int ACROSS> DEVICE void write(const HeadRows<float>& to, const Accumulator (&sums)[DOWN][ACROSS]) {
        EACH_ENTRY(m, i, e, DOWN, ACROSS) {
            const int row = (warp() * DOWN + m) * TILE + tile_row(e);
            const int column = i * TILE + dense_column(tile_column(e));
            if (row < to.rows && column < to.columns) *to.at(row, column) = sums[m][i].v[e];
        }
    }
};

}  // namespace xma
