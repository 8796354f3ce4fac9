// What both passes of rmsnorm.cu read, and the sums over rows that backward makes.
#pragma once
#include "gate/activations.cuh"
#include "tile/rows.cuh"

namespace xma {

// The bits of a kernel's OPTIONS.
constexpr int IN_GROUPS = 1;
constexpr int LESS_MEAN = 2;
constexpr int SILU_GATE = 4;
constexpr int SIGMOID_GATE = 8;
constexpr int GATE_BEFORE_NORM = 16;
constexpr int F32_BIAS = 32;
constexpr int F16_BIAS = 64;
constexpr int BF16_BIAS = 128;

// SECOND is the type of the gate if there is one, and otherwise that of the residual. No call has both.
template <int OPTIONS, class SECOND> struct Options {
    template <int BITS, class T, class Otherwise = none>
    using If = typename Choice<(OPTIONS & BITS) != 0, T, Otherwise>::Type;

    static constexpr bool GROUPED = (OPTIONS & IN_GROUPS) != 0;
    static constexpr bool CENTERED = (OPTIONS & LESS_MEAN) != 0;
    static constexpr bool GATE_FIRST = (OPTIONS & GATE_BEFORE_NORM) != 0;
    static constexpr int ACTIVATION = OPTIONS & SIGMOID_GATE ? SIGMOID : SILU;
    using Gate = If<SILU_GATE | SIGMOID_GATE, SECOND>;
    using Residual = If<SILU_GATE | SIGMOID_GATE, none, SECOND>;
    using Bias = If<F32_BIAS, float, If<F16_BIAS, f16, If<BF16_BIAS, bf16>>>;
};

struct RmsNormInputs {
    // The width is that of one group.
    Extent extent;
    // The gate's rows need not be evenly spaced, even if REGULAR: it is often the heads of a slice of a projection.
    Rows x, residual, gate;
    u64 weight, bias;
    // [rows, groups]
    float* rstd;
    // A row's groups, and those that this launch takes.
    i64 groups, first_group, launched_groups;
    float eps, multiplier, weight_offset;
    // 1 where x already holds the sum.
    float x_multiplier;
};

template <int N, class Value> DEVICE Floats<N> floats(Value value) {
    Floats<N> x;
    UNROLL
    for (int i = 0; i < N; i++) {
        x.v[i] = value(i);
    }
    return x;
}

template <int N> DEVICE Floats<N> times(const Floats<N>& a, const Floats<N>& b) {
    return floats<N>([&](int i) { return a.v[i] * b.v[i]; });
}

// The columns that a block keeps to. Neighbouring blocks take the groups of the same rows, which are adjacent in
// memory.
template <bool GROUPED> struct Group {
    const RmsNormInputs& in;
    u32 launched = GROUPED ? in.launched_groups : 1;
    i64 count = GROUPED ? in.groups : 1;
    i64 index = GROUPED ? in.first_group + blockIdx.x / CLUSTER % launched : 0;
    i64 start = index * in.extent.width;

    template <class T, bool EVEN = REGULAR> DEVICE T* row(const Rows& rows, i64 row) const {
        return rows.row<T, EVEN>(row) + start;
    }
    template <class T> DEVICE Rows of(Rows rows) const {
        rows.address += start * sizeof(T);
        return rows;
    }
    DEVICE float& rstd(i64 row) const { return in.rstd[row * count + index]; }
    // This block's columns of [blocks for each group, groups · width], or null.
    DEVICE float* part(float* parts) const {
        return parts ? parts + blockIdx.x / CLUSTER / launched * count * in.extent.width + start : nullptr;
    }
};

// One pack of x, of the residual and of the gate, as stored.
template <int N, class X, class RESIDUAL, class Z> struct Stored {
    Pack<X, N> x;
    Pack<RESIDUAL, N> residual;
    Pack<Z, N> gate;

    template <class At>
    DEVICE void fetch(const At& at, const X* x_row, const RESIDUAL* residual_row, const Z* gate_row) {
        x = at.load(x_row);
        if constexpr (present<RESIDUAL>) residual = at.load(residual_row);
        if constexpr (present<Z>) gate = at.load(gate_row);
    }

    DEVICE Floats<N> sum(float multiplier) const {
        return floats<N>([&](int i) {
            if constexpr (present<RESIDUAL>) {
                return fmaf(widen(x).v[i], multiplier, widen(residual).v[i]);
            } else {
                return widen(x).v[i] * multiplier;
            }
        });
    }
};

template <int N> struct Gates {
    Floats<N> values, slopes;
};

template <int ACTIVATION, int N> DEVICE Gates<N> gates_of(const Floats<N>& z) {
    Gates<N> gates;
    UNROLL
    for (int i = 0; i < N; i++) {
        const Activated activated = activate<ACTIVATION>(z.v[i]);
        gates.values.v[i] = activated.value;
        gates.slopes.v[i] = activated.slope;
    }
    return gates;
}

// The weight and the bias. A few packs are HELD, so that nothing waits for them after the reduction.
// More are read where they are used.
template <class W, class BIAS, int N, int SLOTS, bool HELD> struct Affine {
    const RmsNormInputs& in;
    i64 start;
    Pack<W, N> weights[SLOTS];
    Pack<BIAS, N> biases[SLOTS];

    template <class At> DEVICE void fetch(int slot, const At& at) {
        if constexpr (present<W> && HELD) weights[slot] = at.load((const W*)in.weight + start);
        if constexpr (present<BIAS> && HELD) biases[slot] = at.load((const BIAS*)in.bias + start);
    }

    template <class At> DEVICE Floats<N> weighted(Floats<N> x, int slot, const At& at) const {
        if constexpr (present<W>) {
            const Floats<N> weight = widen(HELD ? weights[slot] : at.load((const W*)in.weight + start));
            x = floats<N>([&](int i) { return x.v[i] * (weight.v[i] + in.weight_offset); });
        }
        return x;
    }

    template <class At> DEVICE Floats<N> apply(Floats<N> x, int slot, const At& at) const {
        x = weighted(x, slot, at);
        if constexpr (present<BIAS>) {
            const Floats<N> bias = widen(HELD ? biases[slot] : at.load((const BIAS*)in.bias + start));
            x = floats<N>([&](int i) { return x.v[i] + bias.v[i]; });
        }
        return x;
    }
};

// Whether a pack of the weight and the bias takes no more registers than one of x.
template <class W, class BIAS, class X> constexpr bool is_light = sizeof(W) <= sizeof(X) && !present<BIAS>;

// The mean of the values that the row's first sweep(true, body) hands to body(slot, piece, values).
template <class R, class Sweep> DEVICE float mean_of(const R& row, i64 width, Sweep sweep) {
    // A power of two changes no bits, and keeps the sum of large values in range.
    constexpr float SCALE = 0x1p-20f;
    float total = 0;
    sweep(true, [&](int, auto, const Floats<R::N>& values) {
        float part = 0;
        UNROLL
        for (int i = 0; i < R::N; i++) {
            part += values.v[i] * SCALE;
        }
        total += part;
    });
    return row.sum(total) / (width * SCALE);
}

// Elements outside the row stay 0.
template <bool CENTERED, int N, class At> DEVICE Floats<N> centered(const Floats<N>& x, float mean, const At& at) {
    return floats<N>([&](int i) { return CENTERED && at.has(i) ? x.v[i] - mean : x.v[i]; });
}

// A block's share of a sum over rows, such as dweight. It stays in registers if the row fits there.
template <class R, bool PRESENT> struct ColumnSums {
    using Sums = Floats<R::N>;
    const R& columns;
    // Null if the sum is not wanted.
    float* part;
    Sums sums[R::HELD] = {};

    DEVICE ColumnSums(const R& columns, float* part) : columns(columns), part(PRESENT ? part : nullptr) {
        if (!R::FITS && this->part) store();
    }

    DEVICE void store() const {
        columns.sweep(false, [](int, auto) {}, [&](int slot, auto at) { at.store(part, sums[slot]); });
    }

    template <class At> DEVICE void add(int slot, const At& at, const Sums& terms) {
        if constexpr (!PRESENT) return;
        if (!R::FITS && part) sums[slot] = widen(at.load(part));
        sums[slot] = floats<R::N>([&](int i) { return sums[slot].v[i] + terms.v[i]; });
        if (!R::FITS && part) at.store(part, sums[slot]);
    }

    // The whole block must call this. If it takes several rows at once, the threads of the first add up those of all.
    DEVICE void finish(Sums* shares) {
        constexpr int LANES = THREADS / R::ROWS;
        if (!R::FITS || !part) return;
        if constexpr (R::ROWS > 1) {
            sync_block();
            UNROLL
            for (int slot = 0; slot < R::HELD; slot++) {
                shares[slot * THREADS + thread()] = sums[slot];
            }
            sync_block();
            if (thread() >= LANES) return;
            NO_UNROLL
            for (int other = thread() + LANES; other < THREADS; other += LANES) {
                UNROLL
                for (int slot = 0; slot < R::HELD; slot++) {
                    sums[slot] =
                        floats<R::N>([&](int i) { return sums[slot].v[i] + shares[slot * THREADS + other].v[i]; });
                }
            }
        }
        store();
    }
};

}  // namespace xma
