// Everything that differs between vendors. nvidia.cuh and amd.cuh each define this vocabulary; WARP is the number of
// lanes that run together. All lanes of a warp must reach a shuffle, a ballot or a tile operation together.
//
//   lane, warp, shuffle_xor, ballot, sync_warp
//   fresh_thread                    thread(), but what follows from it is not kept in registers across a loop
//   opaque(x)                       x, kept apart from the constants that are added to it
//   fast_exp2, fast_reciprocal      good to f32
//   rough_tanh                      good to 16 bits
//   clamp_magnitude(x, limit)       keeps NaN
//   widen, round_pair<T>            16-bit conversions, to nearest even
//   store_words(global, words)      8 or 16 bytes at a time
//   load_words_once<N>(global)      16 bytes at a time, of memory that is not worth keeping in a cache
//   let_later_kernels_start         for kernels that are launched as `overlapping`. A thread must await before it
//   await_earlier_kernels           reads what earlier kernels may write, and before it writes; at least one must do so
//   start_copy(shared, global, n)   16 aligned bytes, or n of them, maybe none, and then zeros; commit_copies closes a
//   group of
//                                   copies, and await_copies<N> waits until at most N of this thread's groups are open
//
//   Accumulator, Fragment<T>                a 16 x 16 tile in f32, or in 16 bits with its summed axis along the rows
//   multiply_add(c, a, b)           c += a bᵀ
//   LANE_ROWS, lane_row, which_row  the rows that a lane has sums of, and which of them each sum is in
//   ROW_MATES                       the bits in which lanes that share a row differ
//   to_fragment, to_accumulator, transposed
//   load_fragment, store_fragment     in shared memory; shared_tiles.cuh has the layouts
//
//   load_half, store_half           8 rows, which a tile holds in both its halves
//   half_of(sums, which)            that half in both; `twinned` tells the compiler that they are equal already
//
//   Vectors<T>, Factors<T>          8 vectors of 16 values, from 8 rows of a Strided tile
//   multiply_add(Columns&, a, b)    adds a times each of the vectors; keep_column and each_entry read the result
//   add_outer_product(c, l, r, t)   adds l rᵀ, for vector t of each of the factors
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
