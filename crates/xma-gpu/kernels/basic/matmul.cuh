// y = scale · a b + bias, or y += that, with f32 sums. A block makes one SIDE x SIDE square of y.
#pragma once
#include "tile/staging.cuh"

namespace xma {

struct Matrix {
    u64 address;
    i64 stride, batch_stride;
};

// With offsets, each entry of the batch is a group: a run of the rows of a and y, with its own b and bias, or a run of
// the summed axis.
enum : i64 { UNGROUPED, GROUPED_ROWS, GROUPED_SUM };

struct MatmulArguments {
    Matrix a, b, y;
    AnyFloats bias;
    const i64* offsets;
    i64 grouping, batch, m, n, k;
    float scale;
    i32 add;
};

// Its rows end at `m`, and its sum has `k` steps from `first_step` on.
struct Square {
    i64 batch, row, column, m, first_step, k;
};

// Blocks that run together take a patch of squares, so that they share rows and columns in the cache.
template <int SIDE, class Body> DEVICE void for_each_square(const MatmulArguments& a, Body body) {
    constexpr i64 BAND = 8;
    // Group g has the rows of squares from offsets[g] / SIDE + g on, which is enough for any length.
    const bool by_rows = a.grouping == GROUPED_ROWS;
    const i64 down = by_rows ? a.m / SIDE + a.batch : ceil_div<i64>(a.m, SIDE);
    const i64 across = ceil_div<i64>(a.n, SIDE);
    FOR_EACH_BLOCK(item, (by_rows ? 1 : a.batch) * down * across) {
        const i64 batch = divide(item, down * across);
        const i64 place = item - batch * down * across;
        const i64 top = divide(place, BAND * across) * BAND;
        const i64 height = lesser(BAND, down - top);
        const i64 within = place - top * across;
        const i64 column = divide(within, height);
        const i64 line = top + within - column * height;
        Square square = {batch, line * SIDE, column * SIDE, a.m, 0, a.k};
        if (by_rows) {
            const auto first_line = [&](i64 group) { return a.offsets[group] / SIDE + group; };
            square.batch = entry_at(line, a.batch, first_line);
            square.row = a.offsets[square.batch] + (line - first_line(square.batch)) * SIDE;
            square.m = a.offsets[square.batch + 1];
        } else if (a.grouping == GROUPED_SUM) {
            square.first_step = a.offsets[batch];
            square.k = a.offsets[batch + 1] - square.first_step;
        }
        if (square.row < square.m) body(square);
    }
}

// SIDE rows of a, or columns of b, by DEPTH steps of the sum, in shared memory as they lie in global memory. With
// K_MAJOR, the summed axis is the dense one.
template <class T, int SIDE, int DEPTH, bool K_MAJOR, bool ALIGNED> struct Panel {
    static constexpr int ROWS = K_MAJOR ? SIDE : DEPTH;
    static constexpr int COLUMNS = K_MAJOR ? DEPTH : SIDE;
    SharedMatrix<T, ROWS, COLUMNS> block;

    DEVICE float element(int line, int step) const {
        return *block.at(K_MAJOR ? line : step, K_MAJOR ? step : line).get();
    }
    template <Side WHICH> DEVICE Fragment<T> fragment(int line, int step) const {
        return load_fragment<WHICH, !K_MAJOR>(block.tile(K_MAJOR ? line : step, K_MAJOR ? step : line));
    }

    // Walks along the summed axis, one panel at a time.
    struct Source {
        static constexpr int N = 16 / sizeof(T);
        static constexpr int ACROSS = COLUMNS / N;
        static constexpr int DOWN = THREADS / ACROSS;
        static_assert(THREADS % ACROSS == 0 && ROWS % DOWN == 0 && DOWN % 8 == 0, "the threads must tile a panel");
        const T* corner;
        const i64& stride;
        int lines;

        DEVICE Source(const Matrix& matrix, const Square& square, i64 line, i64 all_lines) : stride(matrix.stride) {
            corner = (const T*)matrix.address + square.batch * matrix.batch_stride;
            corner += K_MAJOR ? line * stride + square.first_step : square.first_step * stride + line;
            lines = lesser<i64>(all_lines - line, SIDE);
        }

        DEVICE void fetch_next(Panel& panel, i64 steps_left) {
            if (ALIGNED && lines == SIDE && steps_left >= DEPTH) {
                const u32 row = (u32)thread() / ACROSS;
                const u32 column = (u32)thread() % ACROSS * N;
                const char* from = (const char*)(corner + row * stride + column);
                UNROLL
                for (int i = 0; i < ROWS / DOWN; i++) {
                    // ALIGNED also promises a stride that fits in 32 bits.
                    start_copy(panel.block.at(row, column) + i * DOWN * decltype(block)::STRIDE,
                               from + (u64)(i * DOWN * sizeof(T)) * (u32)stride);
                }
            } else {
                const int depth = lesser<i64>(steps_left, DEPTH);
                each_piece<ROWS, COLUMNS, N>([&](int row, int column) {
                    const int count = row < (K_MAJOR ? lines : depth) ? (K_MAJOR ? depth : lines) - column : 0;
                    stage_piece(panel.block.at(row, column), corner + row * stride + column, count);
                });
            }
            corner += K_MAJOR ? DEPTH : DEPTH * stride;
        }
    };
};

template <class T, int SIDE, int DEPTH, int STAGES, bool A_K_MAJOR, bool B_K_MAJOR, bool ALIGNED> union MatmulShared {
    struct {
        Panel<T, SIDE, DEPTH, A_K_MAJOR, ALIGNED> a;
        Panel<T, SIDE, DEPTH, B_K_MAJOR, ALIGNED> b;
    } stages[STAGES];
    // At the end, half the square.
    float sums[SIDE / 2 * (SIDE + 8)];
};

// Calls body(panel of a, panel of b, fetch) along the summed axis, with the next STAGES − 1 pairs on their way:
//
//   await_copies, sync_block   pair n has arrived, and all warps have finished with pair n − 1
//   body                       on pair n. It calls fetch once, for pair n + STAGES − 1, into the stage of pair n − 1
template <class A, class B, int DEPTH, int STAGES, class Stage, class Body>
DEVICE void for_each_panel(const MatmulArguments& a, const Square& square, Stage* stages, Body body) {
    typename A::Source rows(a.a, square, square.row, square.m);
    typename B::Source columns(a.b, square, square.column, a.n);
    int filling = 0;
    // The first iterations only fill the stages.
    for (i64 unfetched = square.k; unfetched > (1 - STAGES) * DEPTH; unfetched -= DEPTH) {
        await_copies<STAGES - 2>();
        sync_block();
        const int emptied = filling;
        const auto fetch = [&] {
            if (unfetched > 0) {
                rows.fetch_next(stages[emptied].a, unfetched);
                columns.fetch_next(stages[emptied].b, unfetched);
            }
            commit_copies();
        };
        filling = filling == STAGES - 1 ? 0 : filling + 1;
        if (square.k - unfetched >= (STAGES - 1) * DEPTH) {
            body(stages[filling].a, stages[filling].b, fetch);
        } else {
            fetch();
        }
    }
    sync_block();
}

// The square passes through shared memory in f32, half its rows at a time, so that whole rows are stored together.
// fill(half, put) calls put(row in the half, column, sum) for this thread's sums in that half.
template <int SIDE, class Y, class Fill>
DEVICE void write_square(const MatmulArguments& a, const Square& square, float* sums, Fill fill) {
    constexpr int N = 16 / sizeof(Y);
    constexpr int ACROSS = SIDE / N;
    constexpr int STRIDE = SIDE + 8;
    NO_UNROLL
    for (int half = 0; half < 2; half++) {
        fill(half, [&](int row, int column, float sum) { sums[row * STRIDE + column] = sum; });
        sync_block();
        for (int piece = thread(); piece < SIDE / 2 * ACROSS; piece += THREADS) {
            const i64 row = square.row + half * (SIDE / 2) + piece / ACROSS;
            const i64 column = square.column + piece % ACROSS * N;
            const i64 left = a.n - column;
            if (row >= square.m || left <= 0) continue;
            Floats<N> y = load_floats<N, true>(sums + piece / ACROSS * STRIDE + piece % ACROSS * N, N);
            const Floats<N> bias =
                a.bias.address ? a.bias.load<N>((a.offsets ? square.batch * a.n : 0) + column, left) : Floats<N>{};
            UNROLL
            for (int i = 0; i < N; i++) {
                y.v[i] = y.v[i] * a.scale + bias.v[i];
            }
            store_floats((Y*)a.y.address + square.batch * a.y.batch_stride + row * a.y.stride + column, y, left, a.add);
        }
        sync_block();
    }
}

}  // namespace xma
