// One kernel as a shared library. SIM_SOURCE names its file.
#include "builtins.hpp"
#include SIM_SOURCE

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const unsigned long long sim_warp = WARP;
EXPORT const unsigned long long sim_argument_bytes = ARGUMENT_BYTES;
EXPORT const unsigned long long sim_shared_bytes = xma::KernelSignature::SHARED_BYTES;

EXPORT void sim_run_lane(const SimLane* lane, const void* arguments) {
    sim = lane;
    KERNEL_NAME(*(const xma::KernelArguments*)arguments);
}
