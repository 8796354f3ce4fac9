// What the gated kernels on the matrix cores share. They take bf16, with a decay for each head or none.
#pragma once
#include "gated/scan.cuh"
#include "recurrent/chunk_loader.cuh"

namespace xma {

using T = bf16;

// The compiler knows its range, but keeps nothing that follows from it in registers.
DEVICE u32 own_thread() { return (u32)fresh_thread() % THREADS; }

// A matrix in shared memory, as panels of up to 64 columns. That is also how Hopper's wgmma reads it.
template <int ROWS, int COLUMNS> struct Panels {
    static constexpr int WIDTH = COLUMNS <= 16 ? 16 : COLUMNS <= 32 ? 32 : 64;
    static constexpr int COUNT = ceil_div(COLUMNS, WIDTH);
    using Panel = Swizzled<T, ROWS, WIDTH>;

    Panel panels[COUNT];

    DEVICE typename Panel::Tile tile(int top, int left) const { return panels[left / WIDTH].tile(top, left % WIDTH); }

    DEVICE Place<T> at(int row, int column) const {
        return {panels[0].v, column / WIDTH * ROWS * WIDTH + Panel::index(row, column % WIDTH / 8)};
    }

    // The matrix from a row on, which is a multiple of 8.
    DEVICE const Panels& from_row(int top) const { return *(const Panels*)(panels[0].v + top * WIDTH); }

    // HEIGHT rows of one panel.
    template <int HEIGHT> DEVICE Swizzled<T, HEIGHT, WIDTH>& band(int panel, int top) {
        return *(Swizzled<T, HEIGHT, WIDTH>*)(panels[panel].v + top * WIDTH);
    }

    // LOADERS threads start copying HEIGHT rows to those from `top` on, with zeros past `rows` and `columns`.
    template <int HEIGHT, int LOADERS, class Stride>
    DEVICE void fetch(int top, u32 loader_index, const T* from, Stride stride, int rows, int columns) {
        const ChunkLoader<T, HEIGHT, WIDTH, 1, LOADERS> loader(loader_index);
        const T* piece = from + loader.offset(stride);
        UNROLL
        for (int panel = 0; panel < COUNT; panel++) {
            loader.fetch(band<HEIGHT>(panel, top), piece + panel * WIDTH, stride, rows, columns - panel * WIDTH);
        }
    }

    // The reverse, for the first HEIGHT rows.
    template <int HEIGHT, int WRITERS, class Stride>
    DEVICE void write(u32 writer_index, T* to, Stride stride, int rows, int columns) const {
        constexpr int DOWN = lesser(WRITERS / (WIDTH / 8), HEIGHT);
        const int top = writer_index / (WIDTH / 8);
        const int column = writer_index % (WIDTH / 8) * 8;
        Pack<T, 8> held[HEIGHT / DOWN][COUNT];
        UNROLL
        for (int i = 0; i < HEIGHT / DOWN; i++) {
            UNROLL
            for (int panel = 0; panel < COUNT; panel++) {
                held[i][panel] = *(const Pack<T, 8>*)panels[panel].at(top % DOWN + i * DOWN, column).get();
            }
        }
        UNROLL
        for (int i = 0; i < HEIGHT / DOWN; i++) {
            T* row = to + ((top + i * DOWN) * stride + column);
            UNROLL
            for (int panel = 0; panel < COUNT; panel++) {
                const int count = columns - panel * WIDTH - column;
                if (count > 0 && top + i * DOWN < rows) store(row + panel * WIDTH, held[i][panel], count);
            }
        }
    }
};

// The large products, each of a warp's fragment with a whole band of a matrix. Here a warp makes them alone. Hopper has
// another set, in which a GROUP of four makes them together while their threads go on. So products come between `begin`
// and `commit`, and neither their sums nor their fragments may be touched until `await` has named them.
struct WarpProducts {
    static constexpr int GROUP = 1;

    // For a number that is the same in all lanes, and that decides which products are made.
    static DEVICE int uniform(int x) { return x; }
    // Comes between the arrival of a thread's copies and the barrier that hands them to other warps.
    static DEVICE void publish() {}
    template <class... Operands> static DEVICE void begin(Operands&...) {}
    static DEVICE void commit() {}
    template <class... Operands> static DEVICE void await(Operands&...) {}

    // sums[n] += a · (16 rows from 16n on, and 16 columns from `left` on)ᵀ. Sums from `count` on are left undefined.
    template <int N, class Matrix>
    static DEVICE void times_rows(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int left,
                                  int count = N) {
        UNROLL
        for (int n = 0; n < N; n++) {
            if (n < count) multiply_add(sums[n], a, load_fragment<RIGHT, false>(b.tile(n * TILE, left)));
        }
    }

    // sums[n] += a · (16 rows from `top` on, and 16 columns from 16n on)
    template <int N, class Matrix>
    static DEVICE void times_columns(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int top) {
        UNROLL
        for (int n = 0; n < N; n++) {
            multiply_add(sums[n], a, load_fragment<RIGHT, true>(b.tile(top, n * TILE)));
        }
    }
};

// A decay between two tokens is exp2 of a difference of running sums. This floor is 0 as a factor, but keeps a gate of
// −1e8 or −∞ from swamping those sums. NaN stays.
DEVICE float log2_decay_of(float g) {
    constexpr float FLOOR = -160;
    return g * LOG2_E < FLOOR ? FLOOR : g * LOG2_E;
}

// A checkpoint is [value, DEPTH] as whole tiles, each its left half and then its right. A warp then stores whole lines.
struct CheckpointTile {
    using Element = T;
    const T* corner;

    DEVICE Place<T> piece(int row, int half) const { return {corner + half * 8 * TILE, row * 8}; }
};

template <int DEPTH> DEVICE T* checkpoint_at(const GatedArguments& a, void* all, i64 span, i64 head) {
    return (T*)all + (span * a.heads + head) * (ceil_div<int>(a.value, TILE) * (TILE * DEPTH));
}

// Calls body(row, value) in the lanes that hold the tile's diagonal.
template <class Body> DEVICE void each_on_diagonal(const Accumulator& tile, Body body) {
    UNROLL
    for (int r = 0; r < LANE_ROWS; r++) {
        float value = 0;
        bool is_held = false;
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const bool is_diagonal = which_row(e) == r && tile_row(e) == tile_column(e);
            value = is_diagonal ? tile.v[e] : value;
            is_held |= is_diagonal;
        }
        if (is_held) body(lane_row(r), value);
    }
}

DEVICE float sum_along_row(float x) {
    return over_row(x, [](float a, float b) { return a + b; });
}

}  // namespace xma
