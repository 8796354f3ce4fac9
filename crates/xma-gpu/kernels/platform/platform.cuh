// Everything that differs between vendors. nvidia.cuh and amd.cuh each define the vocabulary in docs/kernels.md.
//
// WARP is the number of lanes that run together. That is 32 on NVIDIA; AMD's warp, which it calls a wavefront, has 32
// or 64. All lanes of a warp must reach a shuffle, a ballot or a tile operation together.
#pragma once
#include "specialisation.cuh"
#include "platform/types.cuh"

namespace xma {

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return bit_cast<float>((u32)x.bits << 16); }
DEVICE float widen(f16 x);

template <class T> DEVICE float widen_half(u32 pair, bool high) {
    if constexpr (same<T, bf16>) {
        return bit_cast<float>(high ? pair & 0xffff0000 : pair << 16);
    } else {
        return widen(f16{(u16)(high ? pair >> 16 : pair)});
    }
}

}  // namespace xma

#if XMA_AMD
#include "platform/amd.cuh"
#else
#include "platform/nvidia.cuh"
#endif
#include "platform/fp8.cuh"

extern __shared__ __attribute__((aligned(128))) unsigned char xma_shared_memory[];

namespace xma {

constexpr int WARPS = THREADS / WARP;

DEVICE int thread() { return threadIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
// Kernels get their shared memory as a parameter. This finds it again, as a T that starts where that does.
template <class T> DEVICE T& shared_memory() { return *(T*)xma_shared_memory; }

// Grids are capped, so a block may have several pieces of work.
#define FOR_EACH_BLOCK(item, count) for (i64 item = blockIdx.x; item < (count); item += gridDim.x)
#define FOR_EACH_THREAD(item, count) \
    for (i64 item = (i64)blockIdx.x * THREADS + thread(); item < (count); item += (i64)gridDim.x * THREADS)
#define FOR_EACH_WARP(item, count) \
    for (i64 item = (i64)blockIdx.x * WARPS + warp(); item < (count); item += (i64)gridDim.x * WARPS)

template <class T> DEVICE T narrow(float x) {
    if constexpr (same<T, float>) {
        return x;
    } else if constexpr (same<T, f8e4m3>) {
        return T{(u8)round_f8_pair(x, 0)};
    } else {
        return T{(u16)round_pair<T>(x, 0)};
    }
}

}  // namespace xma
