// y[part][j] = Σ x[row][j] over the rows of each part. Sets y, or adds to it.
#include "memory.cuh"

namespace xma {

struct SumRowsArguments {
    Extent extent;
    Rows x;
    AnyFloats y;
    i64 rows_per_part, add;
};

// A block takes ACROSS packs of each of THREADS / ACROSS rows at a time.
template <int N, int ACROSS, class X> DEVICE void sum_rows(const SumRowsArguments& a) {
    constexpr int DOWN = THREADS / ACROSS, STRIP = ACROSS * N;
    const i64 width = a.extent.width, strips = ceil_div<i64>(width, STRIP);
    float* partial = shared_memory<float>();
    FOR_EACH_BLOCK(item, ceil_div(a.extent.rows, a.rows_per_part) * strips) {
        const i64 part = divide(item, strips), strip = (item - part * strips) * STRIP, column = strip + thread() % ACROSS * N;
        const i64 end = lesser(a.extent.rows, (part + 1) * a.rows_per_part);
        Floats<N> sum = {};
        _Pragma("unroll 4") for (i64 row = part * a.rows_per_part + thread() / ACROSS; row < end; row += DOWN) {
            const Floats<N> x = load_floats<N>(a.x.row<X>(row) + column, width - column);
            UNROLL for (int i = 0; i < N; i++) sum.v[i] += x.v[i];
        }
        UNROLL for (int i = 0; i < N; i++) partial[thread() * N + i] = sum.v[i];
        sync_block();
        if (thread() < STRIP && strip + thread() < width) {
            const i64 index = part * width + strip + thread();
            float total = 0;
            for (int down = 0; down < DOWN; down++) total += partial[down * STRIP + thread()];
            a.y.set(index, a.add ? a.y.get(index) + total : total);
        }
        sync_block();
    }
}

}  // namespace xma

#include "entry.cuh"
