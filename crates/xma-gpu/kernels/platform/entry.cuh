// The entry point of a compiled kernel. specialisation.cuh names one function template and its arguments.

namespace xma {
template <class Arguments> __device__ Arguments arguments_of(void (*)(const Arguments&));
using KernelArguments = decltype(arguments_of(&KERNEL));
static_assert(sizeof(KernelArguments) == ARGUMENT_BYTES, "the host and the kernel disagree about the arguments");
DEVICE void run_kernel(const KernelArguments& arguments) { KERNEL(arguments); }
}  // namespace xma

#if CLUSTER == 1
#define IN_CLUSTERS
#else
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#endif

extern "C" __global__ void BOUNDS(THREADS, RESIDENT_BLOCKS)
    IN_CLUSTERS KERNEL_NAME(const IN_PLACE xma::KernelArguments arguments) {
    xma::run_kernel(arguments);
}
