// The kernels' vocabulary on NVIDIA GPUs from sm_80 on.
//
// Lane 4g + t holds rows g and g + 8 of a tile, and in each the columns 2t, 2t + 1, 2t + 8 and 2t + 9. Accumulators and
// fragments share that layout, so one product's result feeds the next without leaving the registers.
#pragma once
#include "platform/ptx.cuh"

#ifdef __CUDA_ARCH__
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif
#define BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

namespace xma {

using ptx::fresh_thread, ptx::opaque;
DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return THREADS == WARP ? 0 : ptx::opaque(threadIdx.x / WARP); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return ptx::shuffle_xor(value, mask); }
DEVICE u32 shuffle_in_four(u32 value, int index) { return ptx::shuffle_in_four(value, index); }
DEVICE u64 ballot(bool vote) { return ptx::ballot(vote); }
DEVICE void sync_warp() { ptx::sync_warp(); }

DEVICE float fast_exp2(float x) { return ptx::ex2(x); }
DEVICE float fast_reciprocal(float x) { return ptx::rcp(x); }
DEVICE float rough_tanh(float x) { return ptx::tanh(x); }
DEVICE float clamp_magnitude(float x, float limit) { return ptx::clamp_magnitude(x, limit); }

DEVICE float widen(f16 x) { return ptx::widen(x); }
template <class T> DEVICE u32 round_pair(float low, float high) { return ptx::round_pair(T{}, low, high); }

DEVICE u32 spread_bytes(u32 four, int pair, u8 high) { return ptx::prmt(four, high, pair ? 0x4342 : 0x4140); }
DEVICE int add_dot(int sum, u32 first, u32 second, u32 bytes) {
    return ptx::dp2a_hi(second, bytes, ptx::dp2a_lo(first, bytes, sum));
}

// Left to itself, the compiler now and then splits a vector's store into words.
template <int N> DEVICE void store_words(void* global, const Words<N>& words) {
    if constexpr (N == 2) {
        ptx::st_global(global, words.v[0], words.v[1]);
    } else {
        UNROLL
        for (int i = 0; i < N; i += 4) {
            ptx::st_global((u32*)global + i, words.v[i], words.v[i + 1], words.v[i + 2], words.v[i + 3]);
        }
    }
}

template <int N> DEVICE Words<N> load_words_once(const void* global) {
    Words<N> words;
    UNROLL
    for (int i = 0; i < N; i += 4) {
        ptx::ld_global_once((const u32*)global + i, words.v[i], words.v[i + 1], words.v[i + 2], words.v[i + 3]);
    }
    return words;
}

using ptx::start_loads_by_now;

#if __CUDA_ARCH__ >= 900
DEVICE void let_later_kernels_start() { ptx::launch_dependents(); }
DEVICE void await_earlier_kernels() { ptx::grid_dependency_wait(); }
#else
DEVICE void let_later_kernels_start() {}
DEVICE void await_earlier_kernels() {}
#endif

template <class T> DEVICE void start_copy(Place<T> shared, const void* global, int bytes) {
    ptx::cp_async(shared, global, bytes);
}
template <class T> DEVICE void start_copy(Place<T> shared, const void* global) { ptx::cp_async(shared, global); }
DEVICE void commit_copies() { ptx::cp_async_commit(); }
template <int PENDING> DEVICE void await_copies() { ptx::cp_async_wait<PENDING>(); }

template <class T> struct alignas(16) Fragment {
    u32 r[4];
};

DEVICE int tile_row(int i) { return lane() / 4 + i / 2 % 2 * 8; }
DEVICE int tile_column(int i) { return lane() % 4 * 2 + i % 2 + i / 4 * 8; }

constexpr int LANE_ROWS = 2;
constexpr int ROW_MATES = 3;
DEVICE constexpr int which_row(int i) { return i / 2 % 2; }
DEVICE int lane_row(int which) { return tile_row(2 * which); }
DEVICE constexpr int place_in_row(int e) { return e % 2 + e / 4 * 2; }
DEVICE int dense_column(int column) { return column % 8 / 2 * 4 + column / 8 * 2 + column % 2; }
DEVICE constexpr int column_lane_mask(int bit) { return bit / 2 % 4; }
DEVICE constexpr int column_element_mask(int bit) { return bit % 2 + bit / 8 * 4; }

template <class T> DEVICE void multiply_add(Accumulator& c, const Fragment<T>& a, const Fragment<T>& b) {
    ptx::mma_k16(T{}, c.v, a.r, b.r[0], b.r[2]);
    ptx::mma_k16(T{}, c.v + 4, a.r, b.r[1], b.r[3]);
}

template <class T> DEVICE Fragment<T> to_fragment(const Accumulator& s) {
    Fragment<T> a;
    UNROLL
    for (int j = 0; j < 4; j++) {
        a.r[j] = round_pair<T>(s.v[2 * j], s.v[2 * j + 1]);
    }
    return a;
}

template <class T> DEVICE Accumulator to_accumulator(const Fragment<T>& a) {
    Accumulator s;
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        s.v[i] = widen_half<T>(a.r[i / 2], i % 2);
    }
    return s;
}

// c − a. The matrix cores widen and subtract in two instructions, where the lanes take sixteen. A NaN or an infinity
// in a spreads along its row.
template <class T> DEVICE Accumulator minus(Accumulator c, const Fragment<T>& a) {
    const int diagonal = tile_row(0) - tile_column(0);
    const u32 negation = round_pair<T>(diagonal == 0 ? -1 : 0, diagonal == 1 ? -1 : 0);
    UNROLL
    for (int j = 0; j < 2; j++) {
        ptx::mma_k8(T{}, c.v + 4 * j, a.r[2 * j], a.r[2 * j + 1], negation);
    }
    return c;
}

// Zeros the elements for which keep(row, column) is false.
template <class T, class Keep> DEVICE Fragment<T> masked(Fragment<T> a, Keep keep) {
    UNROLL
    for (int j = 0; j < 4; j++) {
        const int row = tile_row(2 * j);
        const int column = tile_column(2 * j);
        a.r[j] &= (keep(row, column) ? 0xffffu : 0) | (keep(row, column + 1) ? 0xffff0000 : 0);
    }
    return a;
}

template <class T> DEVICE Fragment<T> transposed(const Fragment<T>& a) {
    return {{ptx::movmatrix(a.r[0]), ptx::movmatrix(a.r[2]), ptx::movmatrix(a.r[1]), ptx::movmatrix(a.r[3])}};
}

template <Side SIDE, bool TRANSPOSED, class Tile> DEVICE FragmentOf<Tile> load_fragment(const Tile& tile) {
    // Each eight lanes name the rows of one quarter. The right side of an mma takes its registers in another order.
    const int first = lane() / 8 % 2;
    const int second = lane() / 16;
    const bool down_first = (SIDE == LEFT) != TRANSPOSED;
    const auto row = tile.piece(lane() % 8 + (down_first ? first : second) * 8, down_first ? second : first);
    Fragment<typename Tile::Element> a;
    u32& r1 = a.r[SIDE == LEFT ? 1 : 2];
    u32& r2 = a.r[SIDE == LEFT ? 2 : 1];
    if constexpr (TRANSPOSED) {
        ptx::ldmatrix_x4_trans(a.r[0], r1, r2, a.r[3], row);
    } else {
        ptx::ldmatrix_x4(a.r[0], r1, r2, a.r[3], row);
    }
    return a;
}

template <class Tile> DEVICE u32& pair_in_quarter(const Tile& tile, int quarter) {
    return *(u32*)(tile.piece(tile_row(2 * quarter), quarter / 2) + tile_column(0)).get();
}

template <class Tile> DEVICE FragmentOf<Tile> load_fragment_anywhere(const Tile& tile) {
    return {{pair_in_quarter(tile, 0), pair_in_quarter(tile, 1), pair_in_quarter(tile, 2), pair_in_quarter(tile, 3)}};
}

template <class Tile, class T> DEVICE void store_fragment_anywhere(const Tile& tile, const Fragment<T>& a) {
    UNROLL
    for (int j = 0; j < 4; j++) {
        pair_in_quarter(tile, j) = a.r[j];
    }
}

template <class Tile, class T> DEVICE void store_fragment(const Tile& tile, const Fragment<T>& a) {
#if __CUDA_ARCH__ >= 900
    ptx::stmatrix_x4(tile.piece(lane() % 16, lane() / 16), a.r);
#else
    store_fragment_anywhere(tile, a);
#endif
}

template <class Tile> DEVICE Fragment<typename Tile::Element> load_half(const Tile& tile) {
    Fragment<typename Tile::Element> a;
    ptx::ldmatrix_x4(a.r[0], a.r[1], a.r[2], a.r[3], tile.piece(lane() % 8, lane() / 16));
    return a;
}

template <class Tile, class T> DEVICE void store_half(const Tile& tile, const Fragment<T>& a) {
    pair_in_quarter(tile, 0) = a.r[0];
    pair_in_quarter(tile, 2) = a.r[2];
}

DEVICE Accumulator half_of(const Accumulator& s, int which) {
    Accumulator half;
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        half.v[i] = which ? s.v[i | 2] : s.v[i & ~2];
    }
    return half;
}

DEVICE Accumulator twinned(const Accumulator& s) { return half_of(s, 0); }

template <class T> struct Vectors {
    u32 r[2];
};
struct Columns {
    float v[4];
};

template <class Tile> DEVICE Vectors<typename Tile::Element> load_vectors(const Tile& tile) {
    Vectors<typename Tile::Element> b;
    ptx::ldmatrix_x2(b.r[0], b.r[1], tile.piece(lane() % 8, lane() / 8 % 2));
    return b;
}

template <class T> DEVICE Vectors<T> to_vectors(const Fragment<T>& twins) { return {{twins.r[0], twins.r[2]}}; }

template <class T> DEVICE void multiply_add(Columns& c, const Fragment<T>& a, const Vectors<T>& b) {
    ptx::mma_k16(T{}, c.v, a.r, b.r[0], b.r[1]);
}

DEVICE void keep_column(Columns& to, const Columns& from, int column) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        to.v[i] = i % 2 == column % 2 && lane() % 4 == column / 2 ? from.v[i] : to.v[i];
    }
}

// Calls body(row, column, value).
template <class Body> DEVICE void each_entry(const Columns& c, Body body) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        body(tile_row(i), tile_column(i), c.v[i]);
    }
}

// The vectors lie along a product's summed axis.
template <class T> struct Factors {
    u32 r[2];
};

template <class Tile> DEVICE Factors<typename Tile::Element> load_factors(const Tile& tile) {
    Factors<typename Tile::Element> f;
    ptx::ldmatrix_x2_trans(f.r[0], f.r[1], tile.piece(lane() % 8, lane() / 8 % 2));
    return f;
}

// Both sides are masked, so that a NaN in another vector stays there.
template <class T>
DEVICE void add_outer_product(Accumulator& c, const Factors<T>& left, const Factors<T>& right, int t) {
    const u32 mask = lane() % 4 == t / 2 ? 0xffffu << t % 2 * 16 : 0;
    UNROLL
    for (int j = 0; j < 2; j++) {
        ptx::mma_k8(T{}, c.v + 4 * j, left.r[0] & mask, left.r[1] & mask, right.r[j] & mask);
    }
}

}  // namespace xma
