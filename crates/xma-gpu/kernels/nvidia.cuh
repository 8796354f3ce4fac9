// platform.cuh's vocabulary on NVIDIA GPUs from sm_80 on.
//
// Lane 4g + t holds rows g and g + 8 of a tile, and in each the columns 2t, 2t + 1, 2t + 8 and 2t + 9. Sums and operands
// share that layout, so one product's result feeds the next without leaving the registers.
#pragma once
#include "ptx.cuh"

#ifdef __CUDA_ARCH__
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif
#define BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

namespace xma {

DEVICE int lane() { return threadIdx.x % WAVE; }
DEVICE u32 shuffle_xor(u32 value, int mask) { return ptx::shuffle_xor(value, mask); }
DEVICE u64 ballot(bool vote) { return ptx::ballot(vote); }
DEVICE void sync_wave() { ptx::sync_warp(); }

DEVICE float fast_exp2(float x) { return ptx::ex2(x); }
DEVICE float fast_reciprocal(float x) { return ptx::rcp(x); }
DEVICE float rough_tanh(float x) { return ptx::tanh(x); }
DEVICE float clamp_magnitude(float x, float limit) { return ptx::clamp_magnitude(x, limit); }

DEVICE float widen(f16 x) { return ptx::widen(x); }
template <class T> DEVICE u32 round_pair(float low, float high) { return ptx::round_pair(T{}, low, high); }

DEVICE void start_copy(void* shared, const void* global, int bytes) { ptx::cp_async(shared, global, bytes); }
DEVICE void start_copy(void* shared, const void* global) { ptx::cp_async(shared, global); }
DEVICE void commit_copies() { ptx::cp_async_commit(); }
template <int PENDING> DEVICE void await_copies() { ptx::cp_async_wait<PENDING>(); }

template <class T> struct alignas(16) Operand { u32 r[4]; };
template <class T> struct Vector { u32 r[2]; };
struct Column { float v[4]; };

DEVICE int tile_row(int i) { return lane() / 4 + i / 2 % 2 * 8; }
DEVICE int tile_column(int i) { return lane() % 4 * 2 + i % 2 + i / 4 * 8; }

template <class T> DEVICE void multiply_add(Sums& c, const Operand<T>& a, const Operand<T>& b) {
    ptx::mma_k16(T{}, c.v, a.r, b.r[0], b.r[2]);
    ptx::mma_k16(T{}, c.v + 4, a.r, b.r[1], b.r[3]);
}

template <class T> DEVICE Operand<T> to_operand(const Sums& s) {
    Operand<T> a;
    UNROLL for (int j = 0; j < 4; j++) a.r[j] = round_pair<T>(s.v[2 * j], s.v[2 * j + 1]);
    return a;
}

template <class T> DEVICE Sums to_sums(const Operand<T>& a) {
    Sums s;
    UNROLL for (int i = 0; i < PER_LANE; i++) s.v[i] = widen_half<T>(a.r[i / 2], i % 2);
    return s;
}

template <class T> DEVICE Operand<T> transposed(const Operand<T>& a) {
    return {{ptx::movmatrix(a.r[0]), ptx::movmatrix(a.r[2]), ptx::movmatrix(a.r[1]), ptx::movmatrix(a.r[3])}};
}

template <Side SIDE, bool TRANSPOSED, class T> DEVICE Operand<T> load_operand(const T* tile, int stride) {
    // Each eight lanes name the rows of one quarter. The right side of an mma takes its registers in another order.
    const int first = lane() / 8 % 2 * 8, second = lane() / 16 * 8;
    const bool down_first = (SIDE == LEFT) != TRANSPOSED;
    const T* row = tile + (lane() % 8 + (down_first ? first : second)) * stride + (down_first ? second : first);
    Operand<T> a;
    u32 &r1 = a.r[SIDE == LEFT ? 1 : 2], &r2 = a.r[SIDE == LEFT ? 2 : 1];
    if constexpr (TRANSPOSED) ptx::ldmatrix_x4_trans(a.r[0], r1, r2, a.r[3], row);
    else ptx::ldmatrix_x4(a.r[0], r1, r2, a.r[3], row);
    return a;
}

template <class T> DEVICE Vector<T> load_vector(const T* values) {
    Vector<T> b;
    ptx::ldmatrix_x2(b.r[0], b.r[1], values + lane() / 8 % 2 * 8);
    return b;
}

template <class T> DEVICE void multiply_add(Column& c, const Operand<T>& a, const Vector<T>& b) {
    ptx::mma_k16(T{}, c.v, a.r, b.r[0], b.r[1]);
}

DEVICE bool holds_column() { return lane() % 4 < 2; }
DEVICE int column_row() { return lane() / 4 + lane() % 2 * 8; }
DEVICE float column_value(const Column& c) { return lane() % 2 ? c.v[2] : c.v[0]; }

// The vector as a matrix with one entry along the summed axis, and zeros in the other seven.
template <class T> struct Factor { u32 r[2]; };

template <Side, class T> DEVICE Factor<T> load_factor(const T* values) {
    Factor<T> f;
    ptx::ldmatrix_x2_trans(f.r[0], f.r[1], values + lane() / 8 % 2 * 8);
    const u32 mask = lane() % 4 == 0 ? 0xffff : 0;
    return {{f.r[0] & mask, f.r[1] & mask}};
}

template <class T> DEVICE void add_outer_product(Sums& c, const Factor<T>& left, const Factor<T>& right) {
    ptx::mma_k8(T{}, c.v, left.r[0], left.r[1], right.r[0]);
    ptx::mma_k8(T{}, c.v + 4, left.r[0], left.r[1], right.r[1]);
}

}  // namespace xma
