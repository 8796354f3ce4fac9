// The large products of xma-gpu's kernels/gated, on wgmma. A warp alone reads the whole of the other operand from
// shared memory for its 16 rows, which halves the rate; a warpgroup reads it once for 64.
#pragma once
#include "gated/tiles.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

// 16 columns of a matrix from `left` on, which are summed over; and 16 rows from `top` on, likewise.
template <int ROWS, int COLUMNS> DEVICE SharedDescriptor<true> columns_of(const Panels<ROWS, COLUMNS>& b, int left) {
    const auto first = SharedDescriptor<true>::at(ptx::shared_address(&b));
    return (first + left / 64 * sizeof(b.panels[0])).slice(left % 64 / TILE);
}
template <int ROWS, int COLUMNS> DEVICE SharedDescriptor<false> rows_of(const Panels<ROWS, COLUMNS>& b, int top) {
    return SharedDescriptor<false>::at(ptx::shared_address(&b), sizeof(b.panels[0])) + top * LINE_BYTES;
}
template <int ROWS, int COLUMNS> DEVICE auto columns_of(const Cores<ROWS, COLUMNS>& b, int left) {
    return SharedDescriptor<true, cores_apart(16 * COLUMNS)>::at(ptx::shared_address(&b), CORE_BYTES) + 16 * left;
}
template <int ROWS, int COLUMNS> DEVICE auto rows_of(const Cores<ROWS, COLUMNS>& b, int top) {
    return SharedDescriptor<false, cores_apart(CORE_BYTES)>::at(ptx::shared_address(&b), 16 * COLUMNS) +
           2 * COLUMNS * top;
}

// See WarpProducts. All Panels are 64 columns wide.
struct WarpgroupProducts {
    static constexpr int GROUP = WARPGROUP / WARP;

    template <int N> using Flat = float[N * PER_LANE];
    template <int N> static DEVICE Flat<N>& flat(Accumulator (&sums)[N]) { return (Flat<N>&)sums; }

    template <int N> static DEVICE void hold(Accumulator (&sums)[N]) { fence_registers(flat(sums)); }
    static DEVICE void hold(Fragment<T>& fragment) { fence_registers(fragment.r); }
    template <class Fragments, int N> static DEVICE void hold(Fragments (&fragments)[N]) {
        UNROLL
        for (int i = 0; i < N; i++) {
            hold(fragments[i]);
        }
    }

    static DEVICE int uniform(int x) { return xma::uniform(x); }
    static DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
    template <class... Operands> static DEVICE void begin(Operands&... operands) {
        (hold(operands), ...);
        wgmma_fence();
    }
    static DEVICE void commit() { wgmma_commit(); }
    template <class... Operands> static DEVICE void await(Operands&... operands) {
        wgmma_wait<0>();
        (hold(operands), ...);
    }

    template <int N, class Matrix>
    static DEVICE void times_rows(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int left, int = N) {
        wgmma(T{}, flat(sums), a.r, columns_of(b, left), true);
    }

    template <int N, class Matrix>
    static DEVICE void times_columns(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int top) {
        wgmma(T{}, flat(sums), a.r, rows_of(b, top), true);
    }

    template <class Tile> static DEVICE void store_transposed(const Tile& tile, const Fragment<T>& a) {
        const u32 row = ptx::shared_address(tile.piece(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2));
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(a.r[0]),
                     "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3])
                     : "memory");
    }
};

}  // namespace xma
