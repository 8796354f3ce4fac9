// y[part][j] = Σ x[row][j] over the rows of each part. Sets y, or adds to it.
#include "tile/memory.cuh"

namespace xma {

struct SumRowsArguments {
    Extent extent;
    Rows x;
    AnyFloats y;
    // Where the parts start, or null if they are equally long.
    const i64* offsets;
    i64 parts, rows_per_part, add;
};

// A block takes ACROSS packs of each of THREADS / ACROSS rows at a time.
template <int N, int ACROSS, class X> KERNEL void sum_rows(const SumRowsArguments& a, float (&partial)[THREADS * N]) {
    constexpr int DOWN = THREADS / ACROSS;
    constexpr int STRIP = ACROSS * N;
    constexpr int RUN = 32 * DOWN;
    await_earlier_kernels();
    const i64 width = a.extent.width;
    const i64 strips = ceil_div<i64>(width, STRIP);
    FOR_EACH_BLOCK(item, a.parts * strips) {
        const i64 part = divide(item, strips);
        const i64 strip = (item - part * strips) * STRIP;
        const i64 column = strip + thread() % ACROSS * N;
        const i64 first = a.offsets ? a.offsets[part] : part * a.rows_per_part;
        const i64 end = a.offsets ? a.offsets[part + 1] : lesser(a.extent.rows, first + a.rows_per_part);
        Floats<N> sum = {};
        // In runs, so that a long sum keeps its accuracy.
        for (i64 start = first; start < end; start += RUN) {
            Floats<N> run = {};
            UNROLL_BY(4)
            for (i64 row = start + thread() / ACROSS; row < lesser(end, start + RUN); row += DOWN) {
                const Floats<N> x = load_floats<N>(a.x.row<X>(row) + column, width - column);
                UNROLL
                for (int i = 0; i < N; i++) {
                    run.v[i] += x.v[i];
                }
            }
            UNROLL
            for (int i = 0; i < N; i++) {
                sum.v[i] += run.v[i];
            }
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            partial[thread() * N + i] = sum.v[i];
        }
        sync_block();
        if (thread() < STRIP && strip + thread() < width) {
            const i64 index = part * width + strip + thread();
            float total = 0;
            for (int down = 0; down < DOWN; down++) {
                total += partial[down * STRIP + thread()];
            }
            a.y.write(index, total, a.add);
        }
        sync_block();
    }
}

}  // namespace xma

#include "platform/entry.cuh"
