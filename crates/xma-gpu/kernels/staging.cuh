// Moving blocks of rows between global and shared memory.
#pragma once
#include "memory.cuh"
#include "shared_tiles.cuh"

namespace xma {

// Calls body(row, column) for this thread's pieces, of N elements, of a ROWS x COLUMNS block.
template <int ROWS, int COLUMNS, int N, class Body> DEVICE void each_piece(Body body) {
    constexpr int ACROSS = COLUMNS / N, TURNS = ceil_div(ROWS * ACROSS, THREADS);
    static_assert(THREADS % ACROSS == 0, "a thread keeps its column");
    const u32 mine = fresh_thread();
    UNROLL_BY(REGULAR ? TURNS : 1) for (int turn = 0; turn < TURNS; turn++) {
        const int row = turn * (THREADS / ACROSS) + mine / ACROSS;
        if (ROWS * ACROSS % THREADS == 0 || row < ROWS) body(row, (int)(mine % ACROSS * N));
    }
}

// Starts copying the first `count` elements of a piece of 16 bytes, if that is positive, with zeros in the rest of it.
template <class T> DEVICE void stage_piece(Place<T> to, const T* from, int count) {
    constexpr int N = 16 / sizeof(T);
    if (REGULAR) start_copy(to, from, count > 0 ? 16 : 0);
    else if ((u64)from % 16 == 0) start_copy(to, from, greater(0, lesser(count, N)) * sizeof(T));
    else *(Pack<T, N>*)to.get() = load<N>(from, count);
}

// Writes the first `count` elements of `pieces` evenly spaced pieces of 16 bytes, to a tensor of their type or of f32.
template <int MOST, class T, class Stride>
DEVICE void write_pieces(const AnyFloats& to, i64 index, Stride to_stride, const T* from, int from_stride, int pieces, int count) {
    constexpr int N = 16 / sizeof(T), AT_ONCE = REGULAR ? lesser(MOST, 8) : 1;
    if (count <= 0) return;
    NO_UNROLL for (int first = 0; first < lesser(pieces, MOST); first += AT_ONCE, index += AT_ONCE * to_stride) {
        Pack<T, N> held[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) held[i] = *(const Pack<T, N>*)(from + (first + i) * from_stride);
        if (to.dtype != AnyFloats::F32 && first + AT_ONCE <= pieces) {
            UNROLL for (int i = 0; i < AT_ONCE; i++) store((T*)to.address + index + i * to_stride, held[i], count);
            continue;
        }
        NO_UNROLL for (int i = 0; i < lesser(AT_ONCE, pieces - first); i++) {
            const Floats<N> piece = load_floats<N, true>(from + (first + i) * from_stride, N);
            to.with_either<T>([&](auto* data) { store_floats(data + index + i * to_stride, piece, count); });
        }
    }
}

// Starts copying `rows` x `columns` elements to a ROWS x COLUMNS block whose rows are STRIDE apart, with zeros in the
// rest of it. The block is ready after commit_copies, await_copies and sync_block.
template <int ROWS, int COLUMNS, int STRIDE, class T, class Stride>
DEVICE void stage(T* block, const T* source, Stride source_stride, int rows, int columns) {
    each_piece<ROWS, COLUMNS, 16 / sizeof(T)>([&](int row, int column) {
        stage_piece(Place<T>(block, row * STRIDE + column), source + (row * source_stride + column), row < rows ? columns - column : 0);
    });
}

// The reverse of `stage`. A thread writes the very pieces that it stages, so no barrier need lie between the two.
template <int ROWS, int COLUMNS, int STRIDE, class T, class Stride>
DEVICE void write_block(const AnyFloats& to, i64 index, Stride to_stride, const T* block, int rows, int columns) {
    constexpr int N = 16 / sizeof(T), DOWN = THREADS * N / COLUMNS;
    const int mine = fresh_thread(), row = mine / (COLUMNS / N), column = mine % (COLUMNS / N) * N;
    write_pieces<ceil_div(ROWS, DOWN)>(to, index + (row * to_stride + column), DOWN * to_stride, block + row * STRIDE + column, DOWN * STRIDE,
                                       ceil_div(rows - row, DOWN), columns - column);
}

}  // namespace xma
