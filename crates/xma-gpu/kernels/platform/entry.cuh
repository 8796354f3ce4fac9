// The entry point of a compiled kernel. specialisation.cuh names one function template and its template arguments:
//
//   KERNEL void name(const Arguments& a)                   with no shared memory
//   KERNEL void name(const Arguments& a, Shared& shared)   with a block's shared memory, which starts undefined

namespace xma {

template <class A, class S> struct Signature {
    using Arguments = A;
    using Shared = S;
    static constexpr u32 SHARED_BYTES = present<S> ? sizeof(S) : 0;
};
template <class A> __device__ Signature<A, none> signature_of(void (*)(const A&));
template <class A, class S> __device__ Signature<A, S> signature_of(void (*)(const A&, S&));
using KernelSignature = decltype(signature_of(&SPECIALISED_KERNEL));
using KernelArguments = KernelSignature::Arguments;

static_assert(same<KernelArguments, LAUNCHED_ARGUMENTS> && sizeof(KernelArguments) == ARGUMENT_BYTES,
              "the plan passes another struct than the kernel takes");

// A plan that chooses tiles by their shared memory works that out before the kernel exists. It may round small fields
// up. This is a template so that the compiler's message shows both sizes.
template <u32 NEEDED, u32 PLANNED> struct PlanCheck {
    static_assert(PLANNED == 0 || (NEEDED <= PLANNED && PLANNED <= NEEDED + 512),
                  "the plan's shared memory is not that of the kernel's layout");
};
template struct PlanCheck<KernelSignature::SHARED_BYTES, PLANNED_SHARED_BYTES>;

template <class Arguments, class Shared = KernelSignature::Shared> DEVICE void run_kernel(const Arguments& arguments) {
    if constexpr (present<Shared>) {
        SPECIALISED_KERNEL(arguments, shared_memory<Shared>());
    } else {
        SPECIALISED_KERNEL(arguments);
    }
}

}  // namespace xma

// The host reads this from the compiled file, and launches with that much.
extern "C" {
__device__ unsigned xma_shared_bytes = xma::KernelSignature::SHARED_BYTES;
}

#if CLUSTER == 1
#define IN_CLUSTERS
#else
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#endif

extern "C" __global__ void BOUNDS(THREADS, RESIDENT_BLOCKS)
    IN_CLUSTERS KERNEL_NAME(const IN_PLACE xma::KernelArguments arguments) {
    // The launch need not wait for the kernel before it to be retired, which takes about a microsecond.
    if (!OVERLAPS) xma::await_earlier_kernels();
    xma::run_kernel(arguments);
}
