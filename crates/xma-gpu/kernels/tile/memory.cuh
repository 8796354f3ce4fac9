// Tensors as kernels see them, and vector access to their elements.
//
// With REGULAR the host promises that rows are evenly spaced and made of whole, aligned packs. That drops the checks,
// and with them a third of an elementwise kernel's registers.
#pragma once
#include "platform/platform.cuh"

namespace xma {

// Division of 64-bit integers is several times slower, and rarely needed.
DEVICE i64 divide(i64 a, i64 b) { return (a | b) >> 32 ? a / b : (u32)a / (u32)b; }

// Division by a number that the host knows, as a product. `divide` has a branch and about 150 cycles of latency, which
// delay every load that follows.
struct Divisor {
    // 2^(63 + s) / divisor, rounded up, with s = ⌈log₂ divisor⌉ in its low six bits. With 0, every quotient is 0.
    u64 reciprocal;

    // Exact below 2^55.
    DEVICE i64 quotient(i64 n) const {
        const u64 low = (u32)(n << 1);
        const u64 high = (u32)(n >> 31);
        const u64 by_low = low * (reciprocal >> 32) + (low * (u32)reciprocal >> 32);
        const u64 carry = (high * (u32)reciprocal + (u32)by_low) >> 32;
        return (high * (reciprocal >> 32) + (by_low >> 32) + carry) >> reciprocal % 64;
    }

    // Three instructions, where both `n` and the divisor are below 2^31.
    DEVICE u32 quotient(u32 n) const {
        return (u32)((u64)(2 * n) * (u32)((reciprocal >> 32) + 1) >> 32) >> reciprocal % 32;
    }
    DEVICE int quotient(int n) const { return quotient((u32)n); }
};

// Dense rows under up to three leading axes. Each of the outer two has the rows in one of its steps, and what that step
// adds to the stride. Those are 0 for an axis that is not there.
struct Rows {
    u64 address;
    i64 stride;
    Divisor runs[2];
    signed64 jumps[2];

    // EVEN promises that the stride is enough.
    template <class T, bool EVEN = REGULAR> DEVICE T* row(i64 index) const {
        T* even = (T*)address + index * stride;
        if (EVEN || runs[0].reciprocal == 0) return even;
        return even + (runs[0].quotient(index) * jumps[0] + runs[1].quotient(index) * jumps[1]);
    }
};

// N neighbouring elements as they are stored.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T v[N];
};
template <int N> struct Floats {
    float v[N];
};

// Held as words, so that the compiler keeps two 16-bit elements in one register.
template <int N> struct alignas(2 * N < 16 ? 2 * N : 16) Pack<f16, N> {
    u32 v[N / 2];
};
template <int N> struct alignas(2 * N < 16 ? 2 * N : 16) Pack<bf16, N> {
    u32 v[N / 2];
};
template <class T> constexpr bool in_pairs = same<T, f16> || same<T, bf16>;

template <int N, class T> DEVICE bool is_whole(const T* at, int begin, i64 end) {
    return begin <= 0 && end >= N && (u64)at % alignof(Pack<T, N>) == 0;
}

// Elements `begin` to `end` of the N at `at`, and zeros for the rest. WHOLE promises all N, aligned.
template <int N, bool WHOLE = REGULAR, class T> DEVICE Pack<T, N> load(const T* at, i64 end, int begin = 0) {
    if (WHOLE || is_whole<N>(at, begin, end)) return *(const Pack<T, N>*)at;
    Pack<T, N> pack = {};
    UNROLL
    for (int i = 0; i < N; i++) {
        if (i < begin || i >= end) continue;
        if constexpr (in_pairs<T>) {
            pack.v[i / 2] |= (u32)at[i].bits << i % 2 * 16;
        } else {
            pack.v[i] = at[i];
        }
    }
    return pack;
}

// To global memory.
template <bool WHOLE = REGULAR, class T, int N>
DEVICE void store(T* at, const Pack<T, N>& pack, i64 end, int begin = 0) {
    if (WHOLE || is_whole<N>(at, begin, end)) {
        if constexpr (sizeof(pack) < 8) {
            *(Pack<T, N>*)at = pack;
        } else {
            store_words(at, bit_cast<Words<sizeof(pack) / 4>>(pack));
        }
        return;
    }
    UNROLL
    for (int i = 0; i < N; i++) {
        if (i < begin || i >= end) continue;
        if constexpr (in_pairs<T>) {
            at[i].bits = pack.v[i / 2] >> i % 2 * 16;
        } else {
            at[i] = pack.v[i];
        }
    }
}

template <class T, int N> DEVICE Floats<N> widen(const Pack<T, N>& pack) {
    Floats<N> x;
    UNROLL
    for (int i = 0; i < N; i++) {
        if constexpr (in_pairs<T>) {
            x.v[i] = widen_half<T>(pack.v[i / 2], i % 2);
        } else if constexpr (same<T, f8e4m3>) {
            x.v[i] = widen_half<f16>(f8_pair_to_f16(bit_cast<Pack<u16, N / 2>>(pack).v[i / 2]), i % 2);
        } else {
            x.v[i] = pack.v[i];
        }
    }
    return x;
}

template <class T, int N> DEVICE Pack<T, N> narrow(const Floats<N>& x) {
    Pack<T, N> pack;
    if constexpr (in_pairs<T>) {
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            pack.v[i] = round_pair<T>(x.v[2 * i], x.v[2 * i + 1]);
        }
    } else if constexpr (same<T, f8e4m3>) {
        Pack<u16, N / 2> pairs;
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            pairs.v[i] = round_f8_pair(x.v[2 * i], x.v[2 * i + 1]);
        }
        pack = bit_cast<Pack<T, N>>(pairs);
    } else {
        UNROLL
        for (int i = 0; i < N; i++) {
            pack.v[i] = x.v[i];
        }
    }
    return pack;
}

template <int N, bool WHOLE = REGULAR, class T> DEVICE Floats<N> load_floats(const T* at, i64 end) {
    return widen(load<N, WHOLE>(at, end));
}

// Sets the elements, or adds to them in f32.
template <bool WHOLE = REGULAR, class T, int N>
DEVICE void store_floats(T* at, Floats<N> x, i64 end, bool add = false) {
    if (add) {
        const Floats<N> old = load_floats<N, WHOLE>(at, end);
        UNROLL
        for (int i = 0; i < N; i++) {
            x.v[i] += old.v[i];
        }
    }
    store<WHOLE>(at, narrow<T>(x), end);
}

// A contiguous tensor whose dtype is known only at run time. That saves specialising on tensors that are small or
// seldom read. The address is 0 if the tensor is absent.
struct AnyFloats {
    enum : i64 { F32, F16, BF16 };
    u64 address;
    i64 dtype;

    template <class Body> DEVICE auto with(Body body) const {
        return dtype == F32 ? body((float*)address) : dtype == F16 ? body((f16*)address) : body((bf16*)address);
    }
    // For a tensor that is known to be of T or f32.
    template <class T, class Body> DEVICE void with_either(Body body) const {
        dtype == F32 ? body((float*)address) : body((T*)address);
    }
    DEVICE AnyFloats operator+(i64 elements) const { return {address + elements * (dtype == F32 ? 4 : 2), dtype}; }

    // These take no branch, so that unrolled uses stay short and their loads overlap.
    template <class Index> DEVICE u32 bits(Index index) const {
        return dtype == F32 ? ((const u32*)address)[index] : ((const u16*)address)[index];
    }
    DEVICE float value(u32 bits) const {
        return dtype == F16 ? widen(f16{(u16)bits}) : bit_cast<float>(bits << (dtype == BF16 ? 16 : 0));
    }
    template <class Index> DEVICE float get(Index index) const { return value(bits(index)); }
    template <class Index> DEVICE void set(Index index, float x) const {
        if (dtype == F32) {
            ((float*)address)[index] = x;
        } else {
            ((u16*)address)[index] = dtype == F16 ? round_pair<f16>(x, 0) : round_pair<bf16>(x, 0);
        }
    }
    DEVICE void write(i64 index, float x, bool add) const { set(index, add ? get(index) + x : x); }
    template <int N> DEVICE Floats<N> load(i64 index, i64 end) const {
        return with([&](auto* data) { return load_floats<N>(data + index, end); });
    }
    template <int N> DEVICE void store(i64 index, const Floats<N>& x, i64 end, bool add = false) const {
        with([&](auto* data) { store_floats(data + index, x, end, add); });
    }
};

// An element that is one or two of Half, as a flag says at run time. `high` repeats `low` if there is only one. A
// choice between two loads would make the thread wait for them at once, and this does not.
template <class Half> struct Halves {
    Half low, high;

    template <class Stored = Half, class Index> static DEVICE Halves at(u64 address, Index index, bool has_two) {
        const Stored* first = (const Stored*)address + (index << has_two);
        return {first[0], first[has_two]};
    }
};

// Contiguous i32 or i64.
struct Indices {
    u64 address;
    i64 wide;

    DEVICE i64 operator[](i64 index) const {
        return wide ? ((const i64*)address)[index] : ((const i32*)address)[index];
    }

    // The same in two steps.
    template <class Stored = u32, class Index> DEVICE Halves<u32> fetch(Index index) const {
        return Halves<u32>::at<Stored>(address, index, wide);
    }
    DEVICE i64 value(const Halves<u32>& stored) const { return wide ? bit_cast<i64>(stored) : (i32)stored.low; }
};

// The last of `count` entries whose start(entry) is at most `place`.
// Starts never fall, and the first is at most `place`.
template <class Start> DEVICE i64 entry_at(i64 place, i64 count, Start start) {
    i64 low = 0;
    for (i64 high = count; high - low > 1;) {
        const i64 middle = (low + high) / 2;
        if (start(middle) <= place) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

// A word in the host's memory, which the host reads without waiting for the device.
struct FaultFlag {
    volatile u32* flag;
    i64 code;

    DEVICE void raise() const { *flag = code; }
};

// Rows of equal width, shared out N elements to a thread.
struct Extent {
    i64 rows, width;
};

template <int N, class Body> DEVICE void for_each_pack(const Extent& extent, Body body) {
    const i64 packs = ceil_div<i64>(extent.width, N);
    FOR_EACH_THREAD(index, extent.rows * packs) {
        const i64 row = extent.rows == 1 ? 0 : divide(index, packs);
        const i64 column = (index - row * packs) * N;
        body(row, column, extent.width - column);
    }
}

}  // namespace xma
