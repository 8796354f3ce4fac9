// lse' = ln(exp(lse) + exp(part_lse)), and y' is the mean of y and part_y under those weights. It replaces both.
#include "tile/memory.cuh"

namespace xma {

struct MergeArguments {
    Extent extent;
    Rows y, part_y;
    float* lse;
    const float* part_lse;
};

template <int LANES, int N, class Y, class Part> KERNEL void merge_attention(const MergeArguments& a) {
    FOR_EACH_WARP(item, ceil_div<i64>(a.extent.rows, WARP / LANES)) {
        const i64 mine = item * (WARP / LANES) + lane() / LANES;
        const i64 row = lesser(mine, a.extent.rows - 1);
        const float old = a.lse[row];
        const float part = a.part_lse[row];
        const float largest = fmaxf(fmaxf(old, part), -LARGEST);
        const float kept = fast_exp2((old - largest) * LOG2_E);
        const float added = fast_exp2((part - largest) * LOG2_E);
        const float sum = kept + added;
        const float inverse = sum == 0 ? 0 : 1 / sum;
        // Every lane has read the old value before one replaces it.
        sync_warp();
        if (mine != row) continue;
        if (lane() % LANES == 0) a.lse[row] = largest + logf(sum);
        for (i64 column = lane() % LANES * N; column < a.extent.width; column += LANES * N) {
            Y* y = a.y.row<Y>(row) + column;
            Floats<N> mixed = load_floats<N>(y, a.extent.width - column);
            const Floats<N> more = load_floats<N>(a.part_y.row<Part>(row) + column, a.extent.width - column);
            UNROLL
            for (int i = 0; i < N; i++) {
                mixed.v[i] = fmaf(mixed.v[i], kept * inverse, more.v[i] * (added * inverse));
            }
            store_floats(y, mixed, a.extent.width - column);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
