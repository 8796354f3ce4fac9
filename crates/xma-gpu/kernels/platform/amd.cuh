// The kernels' vocabulary on AMD GPUs: MFMA on CDNA, and WMMA on RDNA.
//
// Both give each lane part of a column of the result. The operands are swapped here, so that lane l holds part of row
// l % 16 of accumulators and fragments alike. Those are the PER_LANE columns from PER_LANE (l / 16) on, except on
// RDNA 3. There a fragment's lane holds the whole row, and an accumulator's lane every other column from l / 16 on.
//
// RDNA 4 numbers a fragment's columns in another order. Both operands share it, so their product is the same.
#pragma once

#define IN_PLACE
#define BOUNDS(threads, blocks) __attribute__((amdgpu_flat_work_group_size(1, threads)))

namespace xma {

DEVICE int fresh_thread() { return threadIdx.x; }
DEVICE int opaque(int x) { return x; }
DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __builtin_amdgcn_ds_bpermute((lane() ^ mask) * 4, value); }

DEVICE u64 ballot(bool vote) {
#if WARP == 64
    return __builtin_amdgcn_ballot_w64(vote);
#else
    return __builtin_amdgcn_ballot_w32(vote);
#endif
}

DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float clamp_magnitude(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

DEVICE float rough_tanh(float x) {
    // The general form cancels near 0, where the series is good to 2e-6.
    const float general = 1 - 2 * fast_reciprocal(1 + fast_exp2(2 * LOG2_E * x));
    return fabsf(x) < 0.06f ? x - x * x * x * (1.0f / 3) : general;
}

DEVICE float widen(f16 x) { return bit_cast<_Float16>(x.bits); }

template <class T> DEVICE u32 round_one(float x) {
    if constexpr (same<T, f16>) return bit_cast<u16>((_Float16)x);
    const u32 bits = bit_cast<u32>(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> DEVICE u32 round_pair(float low, float high) { return round_one<T>(low) | round_one<T>(high) << 16; }

template <int N> DEVICE void store_words(void* global, const Words<N>& words) { *(Words<N>*)global = words; }
DEVICE u32 shuffle_in_four(u32 value, int index) { return shuffle_xor(value, lane() % 4 ^ index); }

DEVICE u32 spread_bytes(u32 four, int pair, u8 high) {
    const u32 two = four >> 16 * pair;
    return (two & 0xff) | (two & 0xff00) << 8 | high * 0x01000100;
}

DEVICE int add_dot(int sum, u32 first, u32 second, u32 bytes) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        sum += (short)((i < 2 ? first : second) >> i % 2 * 16) * (u8)(bytes >> 8 * i);
    }
    return sum;
}

template <int N> DEVICE Words<N> load_words_once(const void* global) { return *(const Words<N>*)global; }

DEVICE void start_loads_by_now() {}

// A stream's kernels never overlap.
DEVICE void let_later_kernels_start() {}
DEVICE void await_earlier_kernels() {}

// There is no asynchronous copy to shared memory, so each one is complete at once.
template <class T> DEVICE void start_copy(Place<T> shared, const void* global, int bytes = 16) {
    struct alignas(16) Piece {
        u16 v[8];
    } piece = {};
    if (bytes == 16) {
        piece = *(const Piece*)global;
    } else {
        UNROLL
        for (int i = 0; i < 8; i++) {
            if (2 * i < bytes) piece.v[i] = ((const u16*)global)[i];
        }
    }
    *(Piece*)shared.get() = piece;
}
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void await_copies() {}

constexpr bool WHOLE_ROWS = XMA_RDNA == 3;
constexpr int FRAGMENT_ELEMENTS = WHOLE_ROWS ? TILE : PER_LANE;
template <class T> struct alignas(XMA_CDNA ? 8 : 16) Fragment {
    u32 r[FRAGMENT_ELEMENTS / 2];
};

DEVICE int tile_row(int) { return lane() % 16; }
DEVICE int tile_column(int i) { return WHOLE_ROWS ? 2 * i + lane() / 16 : lane() / 16 * PER_LANE + i; }
DEVICE int first_operand_column() { return WHOLE_ROWS ? 0 : tile_column(0); }

constexpr int LANE_ROWS = 1;
constexpr int ROW_MATES = WARP - 16;
DEVICE constexpr int which_row(int) { return 0; }
DEVICE int lane_row(int) { return tile_row(0); }
DEVICE constexpr int place_in_row(int e) { return e; }
DEVICE int dense_column(int column) { return WHOLE_ROWS ? column % 2 * 8 + column / 2 : column; }
DEVICE constexpr int column_lane_mask(int bit) { return WHOLE_ROWS ? bit % 2 * 16 : bit / PER_LANE * 16; }
DEVICE constexpr int column_element_mask(int bit) { return WHOLE_ROWS ? bit / 2 : bit % PER_LANE; }

template <class T> DEVICE void multiply_add(Accumulator& c, const Fragment<T>& a, const Fragment<T>& b) {
    typedef float Floats __attribute__((vector_size(4 * PER_LANE)));
    typedef _Float16 Halves __attribute__((vector_size(2 * FRAGMENT_ELEMENTS)));
    typedef short Shorts __attribute__((vector_size(2 * FRAGMENT_ELEMENTS)));
    Floats d = bit_cast<Floats>(c);
#if XMA_CDNA
    if constexpr (same<T, f16> && XMA_CDNA == 2) {
        // Its f16 instruction takes all below 2⁻¹⁴ as zero, as small gradients are. In f32 they are normal numbers.
        UNROLL
        for (int i = 0; i < FRAGMENT_ELEMENTS; i++) {
            const float left = widen_half<T>(a.r[i / 2], i % 2);
            const float right = widen_half<T>(b.r[i / 2], i % 2);
            d = __builtin_amdgcn_mfma_f32_16x16x4f32(right, left, d, 0, 0, 0);
        }
    } else if constexpr (same<T, f16>) {
        d = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(b), bit_cast<Halves>(a), d, 0, 0, 0);
    } else {
        d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(b), bit_cast<Shorts>(a), d, 0, 0, 0);
    }
#elif XMA_RDNA == 4
    if constexpr (same<T, f16>) {
        d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Halves>(b), bit_cast<Halves>(a), d);
    } else {
        d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Shorts>(b), bit_cast<Shorts>(a), d);
    }
#else
    if constexpr (same<T, f16>) {
        d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Halves>(b), bit_cast<Halves>(a), d);
    } else {
        d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Shorts>(b), bit_cast<Shorts>(a), d);
    }
#endif
    c = bit_cast<Accumulator>(d);
}

template <class T> DEVICE Fragment<T> to_fragment(const Accumulator& s) {
    Fragment<T> a;
    UNROLL
    for (int j = 0; j < PER_LANE / 2; j++) {
        const u32 mine = round_pair<T>(s.v[2 * j], s.v[2 * j + 1]);
        if constexpr (!WHOLE_ROWS) {
            a.r[j] = mine;
        } else {
            const u32 other = shuffle_xor(mine, 16);
            const u32 even = lane() < 16 ? mine : other;
            const u32 odd = lane() < 16 ? other : mine;
            a.r[2 * j] = (even & 0xffff) | odd << 16;
            a.r[2 * j + 1] = even >> 16 | (odd & 0xffff0000);
        }
    }
    return a;
}

template <class T> DEVICE Accumulator to_accumulator(const Fragment<T>& a) {
    Accumulator s;
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        s.v[i] = WHOLE_ROWS ? widen_half<T>(a.r[i], lane() / 16) : widen_half<T>(a.r[i / 2], i % 2);
    }
    return s;
}

template <class T> DEVICE Accumulator minus(Accumulator c, const Fragment<T>& a) {
    const Accumulator widened = to_accumulator(a);
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        c.v[i] -= widened.v[i];
    }
    return c;
}

template <class T, class Keep> DEVICE Fragment<T> masked(Fragment<T> a, Keep keep) {
    UNROLL
    for (int j = 0; j < FRAGMENT_ELEMENTS / 2; j++) {
        const int column = first_operand_column() + 2 * j;
        a.r[j] &= (keep(tile_row(0), column) ? 0xffffu : 0) | (keep(tile_row(0), column + 1) ? 0xffff0000 : 0);
    }
    return a;
}

// No instruction transposes a tile, but a product with the identity does, exactly.
template <class T> DEVICE Fragment<T> transposed(const Fragment<T>& a) {
    Fragment<T> identity;
    UNROLL
    for (int j = 0; j < FRAGMENT_ELEMENTS / 2; j++) {
        const int diagonal = lane() % 16 - first_operand_column();
        identity.r[j] = round_pair<T>(diagonal == 2 * j, diagonal == 2 * j + 1);
    }
    Accumulator flipped = {};
    multiply_add(flipped, identity, a);
    return to_fragment<T>(flipped);
}

// Calls body(first register, place) for this lane's runs of a row, of up to 16 bytes each.
using Run = Words<lesser(FRAGMENT_ELEMENTS / 2, 4)>;
template <class Tile, class Body> DEVICE void each_run(const Tile& tile, int row, Body body) {
    UNROLL
    for (int i = 0; i < FRAGMENT_ELEMENTS; i += 8) {
        const int column = first_operand_column() + i;
        body(i / 2, *(Run*)(tile.piece(row, column / 8) + column % 8).get());
    }
}

template <class Tile> DEVICE Fragment<typename Tile::Element> load_row(const Tile& tile, int row) {
    Fragment<typename Tile::Element> a;
    each_run(tile, row, [&](int first, const Run& run) { __builtin_memcpy(a.r + first, &run, sizeof(Run)); });
    return a;
}

template <Side, bool TRANSPOSED, class Tile> DEVICE FragmentOf<Tile> load_fragment(const Tile& tile) {
    if constexpr (!TRANSPOSED) return load_row(tile, lane() % 16);
    Fragment<typename Tile::Element> a;
    const auto element = [&](int i) -> u32 {
        return tile.piece(first_operand_column() + i, lane() / 8 % 2).get()[lane() % 8].bits;
    };
    UNROLL
    for (int j = 0; j < FRAGMENT_ELEMENTS / 2; j++) {
        a.r[j] = element(2 * j) | element(2 * j + 1) << 16;
    }
    return a;
}

template <class Tile, class T> DEVICE void store_fragment(const Tile& tile, const Fragment<T>& a) {
    if (!WHOLE_ROWS || lane() < 16) {
        each_run(tile, lane() % 16, [&](int first, Run& run) { __builtin_memcpy(&run, a.r + first, sizeof(Run)); });
    }
}

template <class Tile> DEVICE FragmentOf<Tile> load_fragment_anywhere(const Tile& tile) {
    return load_row(tile, lane() % 16);
}

template <class Tile, class T> DEVICE void store_fragment_anywhere(const Tile& tile, const Fragment<T>& a) {
    store_fragment(tile, a);
}

template <class Tile> DEVICE Fragment<typename Tile::Element> load_half(const Tile& tile) {
    return load_row(tile, lane() % 8);
}

template <class Tile, class T> DEVICE void store_half(const Tile& tile, const Fragment<T>& a) {
    if (lane() % 16 < 8) store_fragment(tile, a);
}

DEVICE Accumulator half_of(Accumulator s, int which) {
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        const float other = bit_cast<float>(shuffle_xor(bit_cast<u32>(s.v[i]), 8));
        if (lane() / 8 % 2 != which) s.v[i] = other;
    }
    return s;
}

DEVICE Accumulator twinned(const Accumulator& s) { return s; }

template <class T> struct Vectors {
    Fragment<T> rows;
};
struct Columns {
    Accumulator sums;
};

template <class Tile> DEVICE Vectors<typename Tile::Element> load_vectors(const Tile& tile) {
    return {load_half(tile)};
}

template <class T> DEVICE Vectors<T> to_vectors(const Fragment<T>& twins) { return {twins}; }

template <class T> DEVICE void multiply_add(Columns& c, const Fragment<T>& a, const Vectors<T>& b) {
    multiply_add(c.sums, a, b.rows);
}

DEVICE void keep_column(Columns& to, const Columns& from, int column) {
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        if (tile_column(i) == column) to.sums.v[i] = from.sums.v[i];
    }
}

template <class Body> DEVICE void each_entry(const Columns& c, Body body) {
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        if (tile_column(i) < 8) body(tile_row(i), tile_column(i), c.sums.v[i]);
    }
}

// They stay in shared memory until they are used.
template <class T> struct Factors {
    const T* rows;
    int stride;
};

template <class Tile> DEVICE Factors<typename Tile::Element> load_factors(const Tile& tile) {
    return {tile.corner.get(), tile.stride};
}

template <class T>
DEVICE void add_outer_product(Accumulator& c, const Factors<T>& left, const Factors<T>& right, int t) {
    if (t == 8) return;
    UNROLL
    for (int i = 0; i < PER_LANE; i++) {
        c.v[i] +=
            widen(left.rows[t * left.stride + tile_row(i)]) * widen(right.rows[t * right.stride + tile_column(i)]);
    }
}

}  // namespace xma
