// Attention's two kinds of product, on the matrix cores for 16-bit inputs and by plain multiply-adds for f32.
//
// A block keeps some rows of its own, DOWN tiles of them to a wave, while chunks of the other side's rows pass by:
//   compare   scores = own chunkᵀ
//   gather    sums += scores chunk
#pragma once
#include "reduce.cuh"
#include "sequences.cuh"
#include "staging.cuh"

namespace xma {

#define EACH_TILE(m, c, DOWN, ACROSS) UNROLL for (int m = 0; m < DOWN; m++) UNROLL for (int c = 0; c < ACROSS; c++)
#define EACH_ENTRY(m, c, e, DOWN, ACROSS) EACH_TILE(m, c, DOWN, ACROSS) UNROLL for (int e = 0; e < PER_LANE; e++)

template <class T, int DOWN, int CHUNK, int COLUMNS> struct Own : Block<T, WAVES * DOWN * TILE, COLUMNS> {
    using Passing = Block<T, CHUNK, COLUMNS>;
    using Scores = Sums[DOWN][CHUNK / TILE];

    DEVICE auto tile(int m, int left) const { return Own::Block::tile((wave() * DOWN + m) * TILE, left * TILE); }

    template <int WIDTH> DEVICE void compare(Scores& scores, const HeadRows<T>&, const Passing& chunk) const {
        UNROLL for (int i = 0; i < WIDTH / TILE; i++) {
            Operand<T> left[DOWN];
            UNROLL for (int m = 0; m < DOWN; m++) left[m] = load_operand<LEFT, false>(tile(m, i));
            UNROLL for (int c = 0; c < CHUNK / TILE; c++) {
                const Operand<T> right = load_operand<RIGHT, false>(chunk.tile(c * TILE, i * TILE));
                UNROLL for (int m = 0; m < DOWN; m++) multiply_add(scores[m][c], left[m], right);
            }
        }
    }

    template <int ACROSS> DEVICE void gather(Sums (&sums)[DOWN][ACROSS], const Scores& scores, const Passing& chunk) {
        UNROLL for (int c = 0; c < CHUNK / TILE; c++) {
            Operand<T> left[DOWN];
            UNROLL for (int m = 0; m < DOWN; m++) left[m] = to_operand<T>(scores[m][c]);
            UNROLL for (int i = 0; i < ACROSS; i++) {
                const Operand<T> right = load_operand<RIGHT, true>(chunk.tile(c * TILE, i * TILE));
                UNROLL for (int m = 0; m < DOWN; m++) multiply_add(sums[m][i], left[m], right);
            }
        }
    }

    // Results pass through the wave's own rows, to be written 16 bytes at a time.
    template <int ACROSS> DEVICE void write(const HeadRows<T>& to, const Sums (&sums)[DOWN][ACROSS]) {
        if (wave() * DOWN * TILE >= to.rows) return;
        EACH_TILE(m, i, DOWN, ACROSS) store_operand(tile(m, i), to_operand<T>(sums[m][i]));
        sync_wave();
        UNROLL_BY(REGULAR ? 4 : 1) for (int piece = lane(); piece < DOWN * TILE * 2 * ACROSS; piece += WAVE) {
            const int row = wave() * DOWN * TILE + piece / (2 * ACROSS), column = piece % (2 * ACROSS) * 8;
            if (row < to.rows && column < to.columns) store(to.at(row, column), *(Pack<T, 8>*)this->at(row, column).get(), to.columns - column);
        }
    }
};

// In f32 the block's rows are read through the cache, which leaves room in 64 KiB for chunks of the widest heads.
template <int CHUNK, int COLUMNS> struct Own<float, 1, CHUNK, COLUMNS> {
    using Passing = Block<float, CHUNK, COLUMNS>;
    using Scores = Sums[1][CHUNK / TILE];
    alignas(16) float weights[WAVES * TILE][CHUNK + 4];

    DEVICE void fetch(const HeadRows<float>&) {}

    template <int WIDTH> DEVICE void compare(Scores& scores, const HeadRows<float>& own, const Passing& chunk) const {
        UNROLL_BY(2) for (int step = 0; step < own.columns; step += 4) {
            Floats<4> left[LANE_ROWS];
            UNROLL for (int r = 0; r < LANE_ROWS; r++) {
                left[r] = load_floats<4>(own.at(lesser(wave() * TILE + lane_row(r), own.rows - 1), step), own.columns - step);
            }
            EACH_ENTRY(m, c, e, 1, CHUNK / TILE) {
                const Floats<4> right = load_floats<4, true>(chunk.at(c * TILE + tile_column(e), step).get(), 4);
                UNROLL for (int i = 0; i < 4; i++) scores[m][c].v[e] = fmaf(left[which_row(e)].v[i], right.v[i], scores[m][c].v[e]);
            }
        }
    }

    template <int ACROSS> DEVICE void gather(Sums (&sums)[1][ACROSS], const Scores& scores, const Passing& chunk) {
        const int top = wave() * TILE;
        EACH_ENTRY(m, c, e, 1, CHUNK / TILE) weights[top + tile_row(e)][c * TILE + tile_column(e)] = scores[m][c].v[e];
        sync_wave();
        UNROLL for (int i = 0; i < ACROSS; i++) {
            // Summed apart, so that the long sum has few roundings.
            Sums added = {};
            UNROLL_BY(4) for (int step = 0; step < CHUNK; step++) UNROLL for (int e = 0; e < PER_LANE; e++) {
                added.v[e] = fmaf(weights[top + tile_row(e)][step], *chunk.at(step, i * TILE + tile_column(e)).get(), added.v[e]);
            }
            UNROLL for (int e = 0; e < PER_LANE; e++) sums[0][i].v[e] += added.v[e];
        }
        sync_wave();
    }

    template <int ACROSS> DEVICE void write(const HeadRows<float>& to, const Sums (&sums)[1][ACROSS]) {
        EACH_ENTRY(m, i, e, 1, ACROSS) {
            const int row = wave() * TILE + tile_row(e), column = i * TILE + tile_column(e);
            if (row < to.rows && column < to.columns) *to.at(row, column) = sums[m][i].v[e];
        }
    }
};

// Combines the values of the lanes that share a row of a tile.
template <class Combine> DEVICE float over_row(float value, Combine combine) {
    UNROLL for (int mask = 1; mask < WAVE; mask *= 2) if (mask & ROW_MATES) value = combine(value, shuffle_xor(value, mask));
    return value;
}

}  // namespace xma
