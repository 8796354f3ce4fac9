// The product of 16-bit operands on the matrix cores. Four warps each take a quarter of the square.
#include "basic/matmul.cuh"

namespace xma {

template <int SIDE, int DEPTH, int STAGES, bool A_K_MAJOR, bool B_K_MAJOR, bool ALIGNED, class T, class Y>
KERNEL void matmul_tiles(const MatmulArguments& a,
                         MatmulShared<T, SIDE, DEPTH, STAGES, A_K_MAJOR, B_K_MAJOR, ALIGNED>& shared) {
    constexpr int TILES = SIDE / 2 / TILE;
    using A = Panel<T, SIDE, DEPTH, A_K_MAJOR, ALIGNED>;
    using B = Panel<T, SIDE, DEPTH, B_K_MAJOR, ALIGNED>;
    const int top = warp() / 2 * (SIDE / 2);
    const int left = warp() % 2 * (SIDE / 2);
    for_each_square<SIDE>(a, [&](const Square& square) {
        Accumulator sums[TILES][TILES] = {};
        // Each step's fragments are loaded before the last step's are multiplied, even across a barrier. They start as
        // zeros.
        static_assert(DEPTH / TILE % 2 == 0, "a panel must end on the second set of fragments");
        Fragment<T> x[2][TILES] = {};
        Fragment<T> w[2][TILES] = {};
        const auto multiply = [&](int set) {
            UNROLL
            for (int i = 0; i < TILES; i++) {
                UNROLL
                for (int j = 0; j < TILES; j++) {
                    multiply_add(sums[i][j], x[set][i], w[set][j]);
                }
            }
        };
        for_each_panel<A, B, DEPTH, STAGES>(a, square, shared.stages, [&](const A& rows, const B& columns, auto fetch) {
            UNROLL
            for (int step = 0; step < DEPTH / TILE; step++) {
                UNROLL
                for (int i = 0; i < TILES; i++) {
                    x[step % 2][i] = rows.template fragment<LEFT>(top + i * TILE, step * TILE);
                    w[step % 2][i] = columns.template fragment<RIGHT>(left + i * TILE, step * TILE);
                }
                multiply(1 - step % 2);
                // By now there are products to run beside it.
                if (step == 0) fetch();
            }
        });
        multiply(1);
        write_square<SIDE, Y>(a, square, shared.sums, [&](int half, auto put) {
            if (half != warp() / 2) return;
            UNROLL
            for (int i = 0; i < TILES; i++) {
                UNROLL
                for (int j = 0; j < TILES; j++) {
                    UNROLL
                    for (int e = 0; e < PER_LANE; e++) {
                        put(i * TILE + tile_row(e), left + j * TILE + tile_column(e), sums[i][j].v[e]);
                    }
                }
            }
        });
    });
}

}  // namespace xma

#include "platform/entry.cuh"
