// The gated kernels of xma-gpu's kernels/gated, with their large products on wgmma. A warp alone reads the whole of the
// other operand from shared memory for its 16 rows, which halves the rate; a warpgroup reads it once for 64.
#include "gated/scan_block.cuh"
#include "gated/span_block.cuh"
#include "pipeline/wgmma.cuh"

namespace xma {

// See WarpProducts. Every matrix has whole panels of 64 columns.
struct WarpgroupProducts {
    static constexpr int GROUP = WARPGROUP / WARP;

    template <int N>
    static DEVICE float (&flat(Accumulator (&sums)[N]))
        [N * PER_LANE] { return (float (&)[N * PER_LANE]) sums; } template <int N>
        static DEVICE void hold(Accumulator (&sums)[N]) {
        fence_registers(flat(sums));
    }
    static DEVICE void hold(Fragment<T>& fragment) { fence_registers(fragment.r); }
    template <int N> static DEVICE void hold(Fragment<T> (&fragments)[N]) {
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
        const auto first = SharedDescriptor<true>::at(ptx::shared_address(&b));
        wgmma(T{}, flat(sums), a.r, (first + left / 64 * sizeof(typename Matrix::Panel)).slice(left % 64 / TILE), true);
    }

    template <int N, class Matrix>
    static DEVICE void times_columns(Accumulator (&sums)[N], const Fragment<T>& a, const Matrix& b, int top) {
        const auto first = SharedDescriptor<false>::at(ptx::shared_address(&b), sizeof(typename Matrix::Panel));
        wgmma(T{}, flat(sums), a.r, first + top * LINE_BYTES, true);
    }
};

template <int... PLAN>
KERNEL void gated_scan_wgmma(const GatedArguments& a, typename ScanPlan<PLAN...>::Shared& shared) {
    scan_block<ScanPlan<PLAN...>, WarpgroupProducts>(a, shared);
}

template <int... PLAN>
KERNEL void gated_span_wgmma(const GatedArguments& a, typename SpanPlan<PLAN...>::Shared& shared) {
    span_block<SpanPlan<PLAN...>, WarpgroupProducts>(a, shared);
}

}  // namespace xma

#include "platform/entry.cuh"
