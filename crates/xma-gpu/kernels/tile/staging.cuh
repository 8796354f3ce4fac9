// Moving blocks of rows between global and shared memory.
#pragma once
#include "tile/memory.cuh"
#include "tile/shared_tiles.cuh"

namespace xma {

// Calls body(row, column) for this thread's pieces, of N elements, of a ROWS x COLUMNS block.
template <int ROWS, int COLUMNS, int N, class Body> DEVICE void each_piece(Body body) {
    constexpr int ACROSS = COLUMNS / N;
    constexpr int EACH = ceil_div(ROWS * ACROSS, THREADS);
    static_assert(THREADS % ACROSS == 0, "a thread keeps its column");
    const u32 mine = fresh_thread();
    UNROLL_BY(REGULAR ? EACH : 1)
    for (int i = 0; i < EACH; i++) {
        const int row = i * (THREADS / ACROSS) + mine / ACROSS;
        if (ROWS * ACROSS % THREADS == 0 || row < ROWS) body(row, (int)(mine % ACROSS * N));
    }
}

// Starts copying the first `count` elements of a piece of 16 bytes, if that is positive, with zeros in the rest of it.
template <class T> DEVICE void stage_piece(Place<T> to, const T* from, int count) {
    constexpr int N = 16 / sizeof(T);
    if (REGULAR) {
        start_copy(to, from, count > 0 ? 16 : 0);
    } else if ((u64)from % 16 == 0) {
        start_copy(to, from, greater(0, lesser(count, N)) * sizeof(T));
    } else {
        *(Pack<T, N>*)to.get() = load<N>(from, count);
    }
}

// Writes the first `count` elements of `pieces` evenly spaced pieces of 16 bytes, to a tensor of their type or of f32.
template <int MOST, class T, class Stride>
DEVICE void write_pieces(const AnyFloats& to, i64 index, Stride to_stride, const T* from, int from_stride, int pieces,
                         int count) {
    constexpr int N = 16 / sizeof(T);
    constexpr int AT_ONCE = REGULAR ? lesser(MOST, 8) : 1;
    if (count <= 0) return;
    NO_UNROLL
    for (int first = 0; first < lesser(pieces, MOST); first += AT_ONCE, index += AT_ONCE * to_stride) {
        Pack<T, N> held[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            held[i] = *(const Pack<T, N>*)(from + (first + i) * from_stride);
        }
        if (to.dtype != AnyFloats::F32 && first + AT_ONCE <= pieces) {
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                store((T*)to.address + index + i * to_stride, held[i], count);
            }
            continue;
        }
        NO_UNROLL
        for (int i = 0; i < lesser(AT_ONCE, pieces - first); i++) {
            const Floats<N> piece = load_floats<N, true>(from + (first + i) * from_stride, N);
            to.with_either<T>([&](auto* data) { store_floats(data + index + i * to_stride, piece, count); });
        }
    }
}

// One head's rows for a run of tokens, in global memory.
template <class T> struct HeadRows {
    T* first;
    Choice<REGULAR, int, i64>::Type step;
    int rows, columns;

    DEVICE T* at(int row, int column) const { return first + (row * step + column); }
};

// Rows in shared memory, with zeros past the ends of their source.
template <class T, int ROWS, int COLUMNS> struct Block : SharedMatrix<T, ROWS, COLUMNS> {
    static constexpr int N = 16 / sizeof(T);
    static constexpr int PIECES = COLUMNS / N;
    static constexpr int DOWN = THREADS / PIECES;

    // The rows are ready after commit_copies, await_copies and sync_block.
    DEVICE void fetch(const HeadRows<T>& from) {
        // A thread keeps its column, so its address only needs an addition for each piece.
        const u32 mine = fresh_thread();
        const int count = from.columns - (int)(mine % PIECES * N);
        const int rows = count > 0 ? from.rows : 0;
        const char* source = (const char*)from.at(mine / PIECES, mine % PIECES * N);
        const i64 leap = (i64)from.step * (DOWN * sizeof(T));
        each_piece<ROWS, COLUMNS, N>([&](int row, int column) {
            stage_piece(this->at(row, column), (const T*)source, row >= rows ? 0 : REGULAR ? N : count);
            source += leap;
        });
    }
};

}  // namespace xma
