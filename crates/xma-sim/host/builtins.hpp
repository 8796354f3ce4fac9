// What the GPU compilers have built in, for the host's C++ compiler. It is included before the kernel's own source.
#pragma once
#include "specialisation.cuh"

// Mirrors `Lane` in src/block.rs.
struct SimLane {
    unsigned thread, block, blocks;
    unsigned char* shared;
    // Waits for the whole warp, and returns every lane's bytes, 64 apart.
    const unsigned char* (*exchange)(const void* mine, int bytes);
    void (*barrier)();
    void (*start_copy)(void* shared, const void* global, int bytes);
    void (*commit_copies)();
    void (*await_copies)(int pending);
};

static __thread const SimLane* sim;

struct SimIndex {
    unsigned x;
};
#define threadIdx (SimIndex{sim->thread})
#define blockIdx (SimIndex{sim->block})
#define gridDim (SimIndex{sim->blocks})

#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(...)
#define __syncthreads() sim->barrier()

// Turns the kernel's declaration of the array into one of this function.
#define xma_shared_memory (*sim_shared())
inline unsigned char (*sim_shared()) [] { return (unsigned char (*)[])sim->shared; }

template <class T>
struct SimWarp {
    const unsigned char* slots;
    const T& operator[](int lane) const { return *(const T*)(slots + 64 * lane); }
};

template <class T> SimWarp<T> sim_exchange(const T& mine) {
    static_assert(sizeof(T) <= 64);
    return {sim->exchange(&mine, sizeof(T))};
}

inline int sim_lane() { return sim->thread % WARP; }

inline unsigned long long sim_ballot(bool vote) {
    const auto votes = sim_exchange(vote);
    unsigned long long mask = 0;
    for (int lane = 0; lane < WARP; lane++) {
        mask |= (unsigned long long)votes[lane] << lane;
    }
    return mask;
}

inline float sim_from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline float sim_from_bf16(unsigned short bits) { return __builtin_bit_cast(float, (unsigned)bits << 16); }

// The hardware's approximations give 0 for a subnormal result.
inline float sim_flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? 0 : x; }

#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
#define powf __builtin_powf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define erfcf __builtin_erfcf
#define __ffsll __builtin_ffsll
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }

// Lanes take turns, so these need no lock.
template <class T> void atomicAdd(T* at, T value) { *at += value; }
inline void atomicMax(unsigned long long* at, unsigned long long value) { *at = *at > value ? *at : value; }
inline unsigned long long atomicExch(unsigned long long* at, unsigned long long value) {
    const auto old = *at;
    *at = value;
    return old;
}

#if XMA_AMD
#include "amdgcn.hpp"
#endif
