// The f32 product by plain multiply-adds. 16 x 16 threads each take every 16th row and column of the square.
#include "basic/matmul.cuh"

namespace xma {

template <int SIDE, int DEPTH, int STAGES, bool A_K_MAJOR, bool B_K_MAJOR, bool ALIGNED, class T, class Y>
KERNEL void matmul_plain(const MatmulArguments& a,
                         MatmulShared<T, SIDE, DEPTH, STAGES, A_K_MAJOR, B_K_MAJOR, ALIGNED>& shared) {
    constexpr int EACH = SIDE / 16;
    using A = Panel<T, SIDE, DEPTH, A_K_MAJOR, ALIGNED>;
    using B = Panel<T, SIDE, DEPTH, B_K_MAJOR, ALIGNED>;
    const int top = thread() / 16;
    const int left = thread() % 16;
    for_each_square<SIDE>(a, [&](const Square& square) {
        // Each panel's sum starts from what rounding has lost so far, so that a long sum keeps f32's accuracy.
        float sums[EACH][EACH] = {};
        float recent[EACH][EACH] = {};
        for_each_panel<A, B, DEPTH, STAGES>(a, square, shared.stages, [&](const A& rows, const B& columns, auto fetch) {
            fetch();
            UNROLL_BY(8)
            for (int step = 0; step < DEPTH; step++) {
                UNROLL
                for (int i = 0; i < EACH; i++) {
                    UNROLL
                    for (int j = 0; j < EACH; j++) {
                        recent[i][j] =
                            fmaf(rows.element(top + 16 * i, step), columns.element(left + 16 * j, step), recent[i][j]);
                    }
                }
            }
            UNROLL
            for (int i = 0; i < EACH; i++) {
                UNROLL
                for (int j = 0; j < EACH; j++) {
                    const float next = sums[i][j] + recent[i][j];
                    recent[i][j] = fabsf(next) <= LARGEST ? recent[i][j] - (next - sums[i][j]) : 0;
                    sums[i][j] = next;
                }
            }
        });
        write_square<SIDE, Y>(a, square, shared.sums, [&](int half, auto put) {
            UNROLL
            for (int i = 0; i < EACH; i++) {
                UNROLL
                for (int j = 0; j < EACH; j++) {
                    if (i / (EACH / 2) == half) put(top + 16 * (i % (EACH / 2)), left + 16 * j, sums[i][j]);
                }
            }
        });
    });
}

}  // namespace xma

#include "platform/entry.cuh"
