// NVIDIA instructions, one function each and no logic. The simulator swaps this file for its models of them.
#pragma once

namespace xma::ptx {

DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 shuffle_in_four(u32 value, int index) { return __shfl_sync(~0u, value, index, 4); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
// ptxas interleaves the uses of early loads with later loads, and only a branch stops it. This one is never taken.
DEVICE void start_loads_by_now() {
    NO_UNROLL
    for (u32 row = 1; row < gridDim.y; row++) {
        __threadfence_block();
    }
}

DEVICE void sync_warp() { __syncwarp(); }

// Hides which bits are zero. Knowing that, the compiler turns sums into ors, which do not fold into addresses.
DEVICE int opaque(int x) {
    asm("" : "+r"(x));
    return x;
}

DEVICE int fresh_thread() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < THREADS);
    return index;
}

// Each of the low four nibbles of `selector` names a byte of the result: 0 to 3 are those of a, and 4 to 7 those of b.
DEVICE u32 prmt(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

// Adds two signed 16-bit numbers times the low, or the high, two unsigned bytes.
DEVICE int dp2a_lo(u32 pair, u32 bytes, int sum) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
    return sum;
}
DEVICE int dp2a_hi(u32 pair, u32 bytes, int sum) {
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
    return sum;
}

DEVICE float ex2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float rcp(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// The lesser magnitude with the sign of x, for a limit that is not negative. NaN stays NaN.
DEVICE float clamp_magnitude(float x, float limit) {
#if __CUDA_ARCH__ >= 860
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
#else
    asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(x) : "f"(limit), "f"(-limit));
#endif
    return x;
}

DEVICE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE u32 round_pair(f16, float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 round_pair(bf16, float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// These three from sm_89 on.
DEVICE u32 round_f8_pair(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 f8_pair_to_f16(u16 pair) {
    u32 wide;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
    return wide;
}

// Written as shifts and masks, this takes seven instructions more.
DEVICE void deal_f8_to_f16(u32 four, u32& even, u32& odd) {
    asm("{ .reg .b32 dealt; .reg .b16 low, high; prmt.b32 dealt, %2, 0, 0x3120; mov.b32 {low, high}, dealt; "
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(even), "=r"(odd)
        : "r"(four));
}

#define XMA_MMA(T, NAME)                                                                                          \
    DEVICE void mma_k16(T, float* c, const u32(&a)[4], u32 b0, u32 b1) {                                          \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
            "{%0,%1,%2,%3};"                                                                                      \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                      \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                      \
    }                                                                                                             \
    DEVICE void mma_k8(T, float* c, u32 a0, u32 a1, u32 b) {                                                      \
        asm("mma.sync.aligned.m16n8k8.row.col.f32." NAME "." NAME ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "           \
            "{%0,%1,%2,%3};"                                                                                      \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                      \
            : "r"(a0), "r"(a1), "r"(b));                                                                          \
    }
XMA_MMA(f16, "f16")
XMA_MMA(bf16, "bf16")

DEVICE u32 movmatrix(u32 x) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
    return x;
}

DEVICE void st_global(void* at, u32 a, u32 b) {
    asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(at), "r"(a), "r"(b) : "memory");
}
DEVICE void st_global(void* at, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(at), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// A policy for the L2 cache. Weights that pass with it leave the kernels' code and their small inputs there.
DEVICE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE void ld_global_once(const void* at, u32& a, u32& b, u32& c, u32& d) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "l"(at), "l"(evict_first())
                 : "memory");
}

// Both from sm_90 on.
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void grid_dependency_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
template <class T> DEVICE u32 shared_address(Place<T> place) {
    return shared_address(place.array) + place.index * (u32)sizeof(T);
}

#define XMA_LDMATRIX(SUFFIX, FORM)                                                                         \
    template <class T> DEVICE void ldmatrix_x2##SUFFIX(u32& r0, u32& r1, Place<T> row) {                   \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" FORM ".shared.b16 {%0,%1}, [%2];"                     \
                     : "=r"(r0), "=r"(r1)                                                                  \
                     : "r"(shared_address(row))                                                            \
                     : "memory");                                                                          \
    }                                                                                                      \
    template <class T> DEVICE void ldmatrix_x4##SUFFIX(u32& r0, u32& r1, u32& r2, u32& r3, Place<T> row) { \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3}, [%4];"               \
                     : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3)                                              \
                     : "r"(shared_address(row))                                                            \
                     : "memory");                                                                          \
    }
XMA_LDMATRIX(, "")
XMA_LDMATRIX(_trans, ".trans")

// From sm_90 on.
template <class T> DEVICE void stmatrix_x4(Place<T> row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// Copies `bytes` bytes and fills the rest of 16 with zeros.
template <class T> DEVICE void cp_async(Place<T> shared, const void* global, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
                 : "memory");
}
template <class T> DEVICE void cp_async(Place<T> shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace xma::ptx
