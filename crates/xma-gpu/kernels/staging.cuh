// Moving blocks of rows from global to shared memory.
#pragma once
#include "memory.cuh"

namespace xma {

// Starts copying `rows` x `columns` elements to a ROWS x COLUMNS block whose rows are STRIDE apart, with zeros in the
// rest of it. The block is ready after commit_copies, await_copies and sync_block.
template <int ROWS, int COLUMNS, int STRIDE, class T>
DEVICE void stage(T* block, const T* source, i64 source_stride, int rows, int columns) {
    constexpr int N = 16 / sizeof(T), ACROSS = COLUMNS / N;
    NO_UNROLL for (int turn = 0; turn < ceil_div(ROWS * ACROSS, THREADS); turn++) {
        const int piece = turn * THREADS + thread(), row = piece / ACROSS, column = piece % ACROSS * N;
        if (ROWS * ACROSS % THREADS != 0 && row >= ROWS) break;
        const int count = row < rows ? greater(0, lesser(N, columns - column)) : 0;
        const T* from = count > 0 ? source + row * source_stride + column : source;
        T* to = block + row * STRIDE + column;
        if (count == N && (u64)from % 16 == 0) start_copy(to, from);
        else if ((u64)from % 16 == 0) start_copy(to, from, count * sizeof(T));
        else *(Pack<T, N>*)to = load<N>(from, count);
    }
}

}  // namespace xma
