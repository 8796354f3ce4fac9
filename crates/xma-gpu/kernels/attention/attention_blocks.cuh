// Attention's two kinds of product, on the matrix cores for 16-bit inputs and by plain multiply-adds for f32.
//
// Some rows are resident in a block, DOWN tiles of them to a warp, while chunks of the other side's stream past:
//   compare   scores = resident chunkᵀ
//   gather    sums += scores chunk
#pragma once
#include "tile/reduce.cuh"
#include "recurrent/sequences.cuh"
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

template <class T, int DOWN, int CHUNK, int COLUMNS> struct Resident : Block<T, WARPS * DOWN * TILE, COLUMNS> {
    using Streamed = Block<T, CHUNK, COLUMNS>;
    using Scores = Accumulator[DOWN][CHUNK / TILE];

    DEVICE auto tile(int m, int left) const { return Resident::Block::tile((warp() * DOWN + m) * TILE, left * TILE); }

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
                const Fragment<T> right = load_fragment<RIGHT, false>(chunk.tile(c * TILE, i * TILE));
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
            Fragment<T> left[DOWN];
            UNROLL
            for (int m = 0; m < DOWN; m++) {
                left[m] = to_fragment<T>(scores[m][c]);
            }
            UNROLL
            for (int i = 0; i < ACROSS; i++) {
                const Fragment<T> right = load_fragment<RIGHT, true>(chunk.tile(c * TILE, i * TILE));
                UNROLL
                for (int m = 0; m < DOWN; m++) {
                    multiply_add(sums[m][i], left[m], right);
                }
            }
        }
    }

    // Results pass through the warp's resident rows, to be written 16 bytes at a time.
    template <int ACROSS> DEVICE void write(const HeadRows<T>& to, const Accumulator (&sums)[DOWN][ACROSS]) {
        if (warp() * DOWN * TILE >= to.rows) return;
        EACH_TILE(m, i, DOWN, ACROSS) {
            store_fragment(tile(m, i), to_fragment<T>(sums[m][i]));
        }
        sync_warp();
        UNROLL_BY(REGULAR ? 4 : 1)
        for (int piece = lane(); piece < DOWN * TILE * 2 * ACROSS; piece += WARP) {
            const int row = warp() * DOWN * TILE + piece / (2 * ACROSS);
            const int column = piece % (2 * ACROSS) * 8;
            if (row < to.rows && column < to.columns) {
                store(to.at(row, column), *(Pack<T, 8>*)this->at(row, column).get(), to.columns - column);
            }
        }
    }
};

// In f32 the block's rows are read through the cache, which leaves room in 64 KiB for chunks of the widest heads.
template <int CHUNK, int COLUMNS> struct Resident<float, 1, CHUNK, COLUMNS> {
    using Streamed = Block<float, CHUNK, COLUMNS>;
    using Scores = Accumulator[1][CHUNK / TILE];
    alignas(16) float weights[WARPS * TILE][CHUNK + 4];

    DEVICE void fetch(const HeadRows<float>&) {}

    template <int WIDTH>
    DEVICE void compare(Scores& scores, const HeadRows<float>& resident, const Streamed& chunk) const {
        UNROLL_BY(2)
        for (int step = 0; step < resident.columns; step += 4) {
            Floats<4> left[LANE_ROWS];
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                left[r] = load_floats<4>(resident.at(lesser(warp() * TILE + lane_row(r), resident.rows - 1), step),
                                         resident.columns - step);
            }
            EACH_ENTRY(m, c, e, 1, CHUNK / TILE) {
                const Floats<4> right = load_floats<4, true>(chunk.at(c * TILE + tile_column(e), step).get(), 4);
                UNROLL
                for (int i = 0; i < 4; i++) {
                    scores[m][c].v[e] = fmaf(left[which_row(e)].v[i], right.v[i], scores[m][c].v[e]);
                }
            }
        }
    }

    template <int ACROSS>
    DEVICE void gather(Accumulator (&sums)[1][ACROSS], const Scores& scores, const Streamed& chunk) {
        const int top = warp() * TILE;
        EACH_ENTRY(m, c, e, 1, CHUNK / TILE) {
            weights[top + tile_row(e)][c * TILE + tile_column(e)] = scores[m][c].v[e];
        }
        sync_warp();
        UNROLL
        for (int i = 0; i < ACROSS; i++) {
            // Summed apart, so that the long sum has few roundings.
            Accumulator added = {};
            UNROLL_BY(4)
            for (int step = 0; step < CHUNK; step++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    added.v[e] = fmaf(weights[top + tile_row(e)][step],
                                      *chunk.at(step, i * TILE + tile_column(e)).get(), added.v[e]);
                }
            }
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                sums[0][i].v[e] += added.v[e];
            }
        }
        sync_warp();
    }

    template <int ACROSS> DEVICE void write(const HeadRows<float>& to, const Accumulator (&sums)[1][ACROSS]) {
        EACH_ENTRY(m, i, e, 1, ACROSS) {
            const int row = warp() * TILE + tile_row(e);
            const int column = i * TILE + tile_column(e);
            if (row < to.rows && column < to.columns) *to.at(row, column) = sums[m][i].v[e];
        }
    }
};

}  // namespace xma
