// What the plain gated kernels share: a warp's strip of a state, and its way through the tokens.
#pragma once
#include "gated/scan.cuh"

namespace xma {

// Four neighbours, of which `left` exist.
template <class T> DEVICE Pack<T, 4> fetch_quad(const T* at, int left) {
    return left > 0 ? load<4>(at, left) : Pack<T, 4>{};
}

template <class T> DEVICE void store_quad(T* at, const Floats<4>& x, int left) {
    if (left > 0) store_floats(at, x, left);
}

template <int N, class Body> DEVICE Floats<N> each(Body body) {
    Floats<N> x;
    UNROLL
    for (int i = 0; i < N; i++) {
        x.v[i] = body(i);
    }
    return x;
}

// A warp's strip of a matrix of up to DEPTH rows. A thread holds four columns, of runs of four rows that alternate with
// those of its SLICES − 1 neighbours. So it moves 16 bytes at a time, whichever way the matrix is stored. With
// LANES_GO_DOWN, as suits a matrix that is stored transposed, those neighbours are the next lanes.
template <int DEPTH, bool LANES_GO_DOWN> struct Strip {
    static constexpr int SLICES = lesser(DEPTH / 4, greater(8, DEPTH / 16));
    static constexpr int HELD = DEPTH / SLICES;
    static constexpr int COLUMNS = 4 * WARP / SLICES;
    static constexpr int NEXT_SLICE = LANES_GO_DOWN ? 1 : WARP / SLICES;
    using Column = Floats<HELD>;

    int depth, width, column;
    // Whether the matrix has DEPTH rows, and whole strips.
    bool is_whole;
    Floats<4> rows[HELD] = {};

    DEVICE Strip(int depth, int width, int strip, bool is_whole = false)
        : depth(is_whole ? DEPTH : depth), width(width),
          column(strip * COLUMNS + (LANES_GO_DOWN ? lane() / SLICES : lane() % NEXT_SLICE) * 4), is_whole(is_whole) {}

    static DEVICE int slice() { return (u32)lane() / NEXT_SLICE % SLICES; }
    static DEVICE int row_of_run(int first) { return first * SLICES + slice() * 4; }
    // Whether this thread writes the results of its columns.
    static DEVICE bool leads() { return slice() == 0; }
    DEVICE int left() const { return is_whole ? 4 : width - column; }

    // S is the matrix's dtype, or `none` if only the matrix knows.
    template <class S, class Body> static DEVICE void with_dtype(const AnyFloats& matrix, Body body) {
        if constexpr (present<S>) {
            body((S*)matrix.address);
        } else {
            matrix.with(body);
        }
    }

    template <class S = none> DEVICE void load(const AnyFloats& matrix, bool is_transposed) {
        with_dtype<S>(matrix, [&](auto* data) {
            UNROLL
            for (int i = 0; i < HELD; i++) {
                const int row = row_of_run(i / 4 * 4);
                const int at = is_transposed ? (column + i % 4) * depth + row : (row + i % 4) * width + column;
                const bool exists = i % 4 < (is_transposed ? left() : depth - row);
                rows[i] = widen(fetch_quad(data + at, !exists ? 0 : is_transposed ? depth - row : left()));
            }
        });
        if (is_transposed) transpose_runs();
    }

    template <class S = none> DEVICE void store(const AnyFloats& matrix, bool is_transposed) const {
        Strip stored = *this;
        if (is_transposed) stored.transpose_runs();
        with_dtype<S>(matrix, [&](auto* data) {
            UNROLL
            for (int i = 0; i < HELD; i++) {
                const int row = row_of_run(i / 4 * 4);
                const int at = is_transposed ? (column + i % 4) * depth + row : (row + i % 4) * width + column;
                const bool exists = i % 4 < (is_transposed ? left() : depth - row);
                store_quad(data + at, stored.rows[i], !exists ? 0 : is_transposed ? depth - row : left());
            }
        });
    }

    DEVICE void transpose_runs() {
        const Strip before = *this;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            rows[i] = each<4>([&](int c) { return before.rows[i / 4 * 4 + c].v[i % 4]; });
        }
    }

    // This thread's rows of a vector that goes down the matrix, as they are stored.
    template <class T> struct StoredColumn {
        Pack<T, 4> runs[HELD / 4];

        DEVICE Column widened() const {
            return each<HELD>([&](int i) { return widen(runs[i / 4]).v[i % 4]; });
        }
    };

    template <class T> DEVICE StoredColumn<T> down(const T* vector) const {
        StoredColumn<T> x;
        UNROLL
        for (int first = 0; first < HELD; first += 4) {
            x.runs[first / 4] = fetch_quad(vector + row_of_run(first), depth - row_of_run(first));
        }
        return x;
    }

    // This thread's columns of a vector that goes across it.
    template <class T> DEVICE Pack<T, 4> across(const T* vector) const { return fetch_quad(vector + column, left()); }

    template <class T> DEVICE void set_across(T* vector, const Floats<4>& x) const {
        if (leads()) store_quad(vector + column, x, left());
    }

    static DEVICE float dot(const Column& x, const Column& y) {
        float sum = 0;
        UNROLL
        for (int i = 0; i < HELD; i++) {
            sum = fmaf(x.v[i], y.v[i], sum);
        }
        UNROLL
        for (int mask = NEXT_SLICE; mask < NEXT_SLICE * SLICES; mask *= 2) {
            sum += shuffle_xor(sum, mask);
        }
        return sum;
    }

    // xᵀ matrix
    DEVICE Floats<4> read(const Column& x) const {
        return each<4>([&](int c) { return dot(x, each<HELD>([&](int i) { return rows[i].v[c]; })); });
    }

    // Sets each element to body(row, column, element).
    template <class Body> DEVICE void update(Body body) {
        UNROLL
        for (int i = 0; i < HELD; i++) {
            rows[i] = each<4>([&](int c) { return body(i, c, rows[i].v[c]); });
        }
    }

    DEVICE void add(const Column& x, const Floats<4>& y, float factor) {
        update([&](int i, int c, float element) { return fmaf(x.v[i], factor * y.v[c], element); });
    }
};

// One head's rows of one sequence.
template <class T> struct TokenRun {
    T* first;
    i64 stride;

    DEVICE T* operator[](i64 t) const { return first + t * stride; }
};

// The same for a gate, which may be absent.
struct GateRun {
    const Tokens& gate;
    i64 first;
    u64 instead;

    DEVICE StoredFloat fetch(i64 t) const { return StoredFloat::of(gate.data, first + t * gate.token_stride, instead); }
    DEVICE float value(const StoredFloat& stored, float otherwise) const { return stored.value(gate.data, otherwise); }
};

// One strip of one head of one sequence.
struct WarpJob {
    bool is_step;
    i64 sequence, head;
    int strip;
    Sequence s;

    template <class Index>
    DEVICE WarpJob(const GatedArguments& a, Index index, int strips, bool is_step = false) : is_step(is_step) {
        const Index state = a.by_strips.quotient(index);
        strip = index - state * strips;
        sequence = a.by_heads.quotient(state);
        head = state - (Index)sequence * (Index)a.heads;
        s = is_step ? Sequence{0, 0, a.sequences.length} : a.sequences[sequence];
    }

    DEVICE i64 first(const Tokens& tensor) const {
        return is_step ? step_offset(tensor, sequence, head, 0) : tensor.index(s, head);
    }
    template <class T> DEVICE TokenRun<T> run(const Tokens& tensor) const {
        return {(T*)tensor.data.address + first(tensor), tensor.token_stride};
    }
    DEVICE GateRun gate(const GatedArguments& a, const Tokens& tensor) const {
        return {tensor, first(tensor), a.k.data.address};
    }
    DEVICE AnyFloats own(const GatedArguments& a, const AnyFloats& states, i64 slot) const {
        return states + (slot * a.heads + head) * ((u32)a.key * (u32)a.value);
    }
};

// Near 1, the hardware's approximation would be a bias that a slow gate repeats thousands of times.
DEVICE float decay_of(float g) {
    return fabsf(g) < 0x1p-4f ? 1 + g * (1 + g * (0.5f + g * (1.0f / 6 + g * (1.0f / 24)))) : fast_exp2(g * LOG2_E);
}

}  // namespace xma
