// The forward pass over dense or packed keys.
#include "attention/flash_forward.cuh"

namespace xma {

struct FlashForwardArguments {
    Flash flash;
    Tokens y, lse;
};

template <int KEY, int VALUE, int CHUNK, bool ADJUSTS, bool DROPS, class T>
KERNEL void flash_forward(const FlashForwardArguments& a, typename ForwardLayout<KEY, VALUE, CHUNK>::Shared& shared) {
    using Layout = ForwardLayout<KEY, VALUE, CHUNK>;
    run_flash<Layout>(a.flash, shared, FlashProducer<Layout>{},
                      [&](FlashConsumer<Layout>& c) { attend<ADJUSTS, DROPS, T>(c, a.flash, a.y, a.lse); });
}

}  // namespace xma

#include "platform/entry.cuh"
