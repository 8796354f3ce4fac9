// A recurrence's square weight and its gradient, as the matrix cores take them.
#pragma once
#include "tile/memory.cuh"
#include "tile/shared_tiles.cuh"
#include "tile/split.cuh"

namespace xma {

template <class T, int WIDE> struct SharedWeight {
    static constexpr int COLUMNS = WIDE * TILE;
    static constexpr int STRIDE = COLUMNS + 8;
    alignas(16) T v[COLUMNS * STRIDE];

    // Square number `entry` of the weight, padded with zeros. Begins and ends with a barrier.
    DEVICE void fetch(const AnyFloats& weight, i64 entry, int size) {
        sync_block();
        const AnyFloats square = weight + entry * size * size;
        UNROLL_BY(4)
        for (u32 place = thread(); place < COLUMNS * COLUMNS; place += THREADS) {
            const int row = place / COLUMNS;
            const int column = place % COLUMNS;
            const float x = row < size && column < size ? square.get(row * size + column) : 0;
            store_element(v + row * STRIDE, row, column, x);
        }
        sync_block();
    }

    // The right side of x W, or with `back` of x Wᵀ, that takes tile `from` of x to tile `to` of the product.
    DEVICE Fragment<T> tile(int from, int to, bool back) const {
        if (back) return load_fragment<RIGHT, false>(Strided<T>{{v, (to * STRIDE + from) * TILE}, STRIDE});
        return load_fragment<RIGHT, true>(Strided<T>{{v, (from * STRIDE + to) * TILE}, STRIDE});
    }
};

// The matrix cores round their sums toward zero, so a long one is moved out to memory after this many steps.
constexpr int FLUSH_INTERVAL = 1024;

// One column of the gradient's tiles, each transposed.
template <int WIDE> struct WeightGradient {
    Accumulator tiles[WIDE] = {};

    // Sets or adds to tile column `j` of a `size` x `size` part, and starts again from zero.
    DEVICE void flush(float* part, int size, int j, bool add) {
        const auto each = [&](auto body) {
            UNROLL
            for (int i = 0; i < WIDE; i++) {
                // Rows count from the tile's corner. Otherwise the compiler keeps each one's number in a register
                // across the caller's loop.
                float* corner = part + i * TILE * size;
                const int rows = size - i * TILE;
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const int row = tile_column(e);
                    const int column = j * TILE + tile_row(e);
                    if (row < rows && column < size) body(tiles[i].v[e], corner[row * size + column]);
                }
            }
        };
        if (add) each([](float& sum, float& stored) { sum += stored; });
        each([](float& sum, float& stored) { stored = sum; });
        *this = {};
    }
};

}  // namespace xma
