// The kernels of group.cuh, with each warp making its own products.
#include "gated/group_block.cuh"

namespace xma {

template <int KIND, int DEPTH, int STAGES>
KERNEL void gated_group_tiles(const GatedArguments& a, GroupBlock<KIND, DEPTH, STAGES>& block) {
    ThreadFeed feed = {a};
    block.template run<WarpProducts>(a, feed);
}

}  // namespace xma

#include "platform/entry.cuh"
