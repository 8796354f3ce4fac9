// How the recurrences move a chunk of a per-token tensor between global and shared memory.
//
// A chunk is STEPS steps of SEQUENCES sequences, with COLUMNS elements in each. In shared memory it is a matrix, whose
// row `step · SEQUENCES + sequence` holds one token. The threads cover its first rows with a 16-byte piece each, and
// each thread keeps its sequence and column down the rest:
//
//   step 0   thread 0   thread 1      with 4 threads, one sequence, and two pieces in a row
//   step 1   thread 2   thread 3
//   step 2   thread 0   thread 1
//   step 3   thread 2   thread 3
//
// A thread writes out the very pieces that it fetches, so no barrier need lie between a `write` and the next `fetch`.
#pragma once
#include "tile/staging.cuh"

namespace xma {

// LOADERS threads share the work: the block's, or one warp's.
template <class T, int STEPS, int COLUMNS, int SEQUENCES = 1, int LOADERS = THREADS> struct ChunkLoader {
    static constexpr int N = 16 / sizeof(T);
    static constexpr int PIECES = COLUMNS / N;
    static constexpr int ROWS_AT_ONCE = lesser(LOADERS / PIECES, STEPS* SEQUENCES);
    static constexpr int STEPS_AT_ONCE = ROWS_AT_ONCE / SEQUENCES;
    static_assert(LOADERS % (PIECES * SEQUENCES) == 0, "a thread keeps its sequence and its column");

    // Of this thread's first piece.
    int row, column;

    // A kernel that is short of registers makes a new loader for each chunk, from fresh_thread().
    DEVICE explicit ChunkLoader(u32 thread_index) : row(thread_index / PIECES), column(thread_index % PIECES * N) {}

    DEVICE int step() const { return (u32)row / SEQUENCES; }
    DEVICE int sequence() const { return (u32)row % SEQUENCES; }

    // From the chunk's first element in this thread's sequence to the thread's first piece. Steps are `stride` apart.
    template <class Stride> DEVICE Stride offset(Stride stride) const { return step() * stride + column; }

    // Starts copying this thread's pieces from `piece` on, and returns its first piece of the next chunk. The chunk is
    // ready after commit_copies, await_copies and sync_block. It has zeros past `steps` and `columns`, and with
    // `skips_first` in step 0 too.
    template <class Matrix, class Stride>
    DEVICE const T* fetch(Matrix& to, const T* piece, Stride stride, int steps, int columns,
                          bool skips_first = false) const {
        if (LOADERS / PIECES > ROWS_AT_ONCE && row >= ROWS_AT_ONCE) return piece;
        const int elements = columns - column;
        const int steps_left = elements > 0 ? steps - step() : 0;
        const i64 leap = stride * (i64)(STEPS_AT_ONCE * sizeof(T));
        const char* source = (const char*)piece;
        UNROLL_BY(REGULAR ? STEPS / STEPS_AT_ONCE : 1)
        for (int t = 0; t < STEPS; t += STEPS_AT_ONCE) {
            // The swizzle repeats every eight rows, which makes most places constant offsets from the first.
            const int down = t * SEQUENCES;
            const Place<T> place =
                ROWS_AT_ONCE % 8 == 0 ? to.at(row, column) + down * Matrix::STRIDE : to.at(row + down, column);
            const bool is_zero = t >= steps_left || (skips_first && t == 0 && step() == 0);
            stage_piece(place, (const T*)source, is_zero ? 0 : REGULAR ? N : elements);
            source += leap;
        }
        return (const T*)source;
    }

    // Writes this thread's pieces of the first `steps` and `columns`, from element `piece` on, to a tensor of T or f32.
    template <class Matrix, class Stride>
    DEVICE void write(const Matrix& from, const AnyFloats& to, i64 piece, Stride stride, int steps, int columns) const {
        static_assert(ROWS_AT_ONCE % 8 == 0, "a thread's pieces must be evenly spaced");
        write_pieces<STEPS / STEPS_AT_ONCE>(to, piece, STEPS_AT_ONCE * stride, from.at(row, column).get(),
                                            ROWS_AT_ONCE * Matrix::STRIDE, ceil_div(steps - step(), STEPS_AT_ONCE),
                                            columns - column);
    }
};

}  // namespace xma
