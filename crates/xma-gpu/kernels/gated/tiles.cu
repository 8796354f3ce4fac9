// The gated kernels on the matrix cores, with each warp making its own products.
#include "gated/scan_block.cuh"
#include "gated/span_block.cuh"

namespace xma {

template <int... PLAN>
KERNEL void gated_scan_tiles(const GatedArguments& a, typename ScanPlan<PLAN...>::Shared& shared) {
    scan_block<ScanPlan<PLAN...>, WarpProducts>(a, shared);
}

template <int... PLAN>
KERNEL void gated_span_tiles(const GatedArguments& a, typename SpanPlan<PLAN...>::Shared& shared) {
    span_block<SpanPlan<PLAN...>, WarpProducts>(a, shared);
}

}  // namespace xma

#include "platform/entry.cuh"
