// Models of the NVIDIA instructions, which take the place of the kernels' ptx.cuh.
//
// The lane layouts are those of NVIDIA's PTX ISA, under mma, ldmatrix and movmatrix. All three are made of 8 x 8
// matrices of 16-bit elements, in which lane 4 g + t holds columns 2 t and 2 t + 1 of row g in one register.
#pragma once

namespace xma::ptx {

inline u32 shuffle_xor(u32 value, int mask) { return sim_exchange(value)[(sim_lane() ^ mask) % 32]; }
inline u32 ballot(bool vote) { return sim_ballot(vote); }
inline void start_loads_by_now() {}
inline void sync_warp() { sim_ballot(false); }

inline int fresh_thread() { return threadIdx.x; }
inline int opaque(int x) { return x; }

inline float ex2(float x) { return sim_flush(__builtin_exp2f(x)); }
inline float rcp(float x) { return sim_flush(1 / x); }
inline float tanh(float x) { return tanhf(x); }
inline float clamp_magnitude(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

inline float widen(f16 x) { return sim_from_f16(x.bits); }
inline float widen(bf16 x) { return sim_from_bf16(x.bits); }

inline u32 rounded(f16, float x) { return bit_cast<u16>((_Float16)x); }

// Chooses between the two neighbours by distance, independently of the way that amd.cuh rounds.
inline u32 rounded(bf16, float x) {
    const u32 below = bit_cast<u32>(x) >> 16;
    const u32 remainder = bit_cast<u32>(x) & 0xffff;
    return x != x ? 0x7fff : below + (remainder > 0x8000 || (remainder == 0x8000 && below % 2));
}

template <class T> u32 round_pair(T, float low, float high) { return rounded(T{}, low) | rounded(T{}, high) << 16; }

// A's registers are its top left, bottom left, top right and bottom right quarters. B's hold Bᵀ, left then right.
struct Fragments {
    u32 a[4], b[2];
};

template <class T> __attribute__((noinline)) void mma(float* c, const Fragments& mine, int depth) {
    const auto lanes = sim_exchange(mine);
    for (int i = 0; i < 4; i++) {
        const int row = sim_lane() / 4;
        const int column = sim_lane() % 4 * 2 + i % 2;
        for (int k = 0; k < depth; k++) {
            const u16 a = lanes[4 * row + k % 8 / 2].a[k / 8 * 2 + i / 2] >> k % 2 * 16;
            const u16 b = lanes[4 * column + k % 8 / 2].b[k / 8] >> k % 2 * 16;
            c[i] += ptx::widen(T{a}) * ptx::widen(T{b});
        }
    }
}

template <class T> void mma_k16(T, float* c, const u32 (&a)[4], u32 b0, u32 b1) {
    mma<T>(c, {{a[0], a[1], a[2], a[3]}, {b0, b1}}, 16);
}
template <class T> void mma_k8(T, float* c, u32 a0, u32 a1, u32 b) { mma<T>(c, {{a0, a1}, {b}}, 8); }

// This lane's register of the matrix whose elements are element(row, column).
template <class Element> u32 fragment(bool transposed, Element element) {
    const int g = sim_lane() / 4;
    const int t = sim_lane() % 4 * 2;
    return transposed ? element(t, g) | (u32)element(t + 1, g) << 16 : element(g, t) | (u32)element(g, t + 1) << 16;
}

inline u32 shuffle_in_four(u32 value, int index) { return sim_exchange(value)[sim_lane() / 4 * 4 + index]; }

inline int dp2a_lo(u32 pair, u32 bytes, int sum) {
    return sum + (short)pair * (u8)bytes + (short)(pair >> 16) * (u8)(bytes >> 8);
}
inline int dp2a_hi(u32 pair, u32 bytes, int sum) { return dp2a_lo(pair, bytes >> 16, sum); }

inline u32 prmt(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        result |= (u32)(u8)(((u64)b << 32 | a) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
    }
    return result;
}

inline u32 movmatrix(u32 x) {
    const auto lanes = sim_exchange(x);
    return fragment(true, [&](int row, int column) { return (u16)(lanes[4 * row + column / 2] >> column % 2 * 16); });
}

// Lane 8 m + r names row r of matrix m, which must start on 16 bytes.
inline __attribute__((noinline)) void ldmatrix(u32** registers, int count, const void* address, bool transposed) {
    struct Row {
        u16 v[8];
    } mine = {};
    if (sim_lane() < 8 * count) __builtin_memset(&mine, 0xff, 16);
    if (sim_lane() < 8 * count && (u64)address % 16 == 0) __builtin_memcpy(&mine, address, 16);
    const auto rows = sim_exchange(mine);
    for (int m = 0; m < count; m++) {
        *registers[m] = fragment(transposed, [&](int row, int column) { return rows[8 * m + row].v[column]; });
    }
}

#define XMA_LDMATRIX(SUFFIX, TRANSPOSED)                                                            \
    template <class T> void ldmatrix_x2##SUFFIX(u32& r0, u32& r1, Place<T> row) {                   \
        u32* registers[] = {&r0, &r1};                                                              \
        ldmatrix(registers, 2, row.get(), TRANSPOSED);                                              \
    }                                                                                               \
    template <class T> void ldmatrix_x4##SUFFIX(u32& r0, u32& r1, u32& r2, u32& r3, Place<T> row) { \
        u32* registers[] = {&r0, &r1, &r2, &r3};                                                    \
        ldmatrix(registers, 4, row.get(), TRANSPOSED);                                              \
    }
XMA_LDMATRIX(, false)
XMA_LDMATRIX(_trans, true)

inline void ld_global_once(const void* at, u32& a, u32& b, u32& c, u32& d) {
    const Words<4> words = *(const Words<4>*)at;
    a = words.v[0];
    b = words.v[1];
    c = words.v[2];
    d = words.v[3];
}

template <class... Word> void st_global(void* at, Word... words) { *(Words<sizeof...(words)>*)at = {{words...}}; }

template <class T> void cp_async(Place<T> shared, const void* global, int bytes = 16) {
    sim->start_copy(shared.get(), global, bytes);
}
inline void cp_async_commit() { sim->commit_copies(); }
template <int PENDING> void cp_async_wait() { sim->await_copies(PENDING); }

}  // namespace xma::ptx
