// Moving rows between the order of the tokens and the order of the experts. Every kernel gathers, and sets its result.
#include "tile/memory.cuh"
#include "tile/reduce.cuh"

namespace xma {

struct DispatchArguments {
    // Of the result, or for `combine_weights` of the choices.
    Extent extent;
    Rows tokens, sorted;
    // The order, or the places.
    Indices indices;
    AnyFloats weights;
    FaultFlag fault;
    i64 choices, top_k;

    // An entry, or -1 if it is out of range.
    DEVICE i64 checked(i64 entry) const {
        const i64 index = indices[entry];
        if ((u64)index < choices) return index;
        fault.raise();
        return -1;
    }

    // NaN for a bad choice.
    DEVICE float weight(i64 choice) const {
        return choice < 0 ? not_a_number() : weights.address ? weights.get(choice) : 1;
    }
};

// sorted[place] = weights[order[place]] · tokens[order[place] / top_k]
template <int N, class X, class Y> KERNEL void dispatch_tokens(const DispatchArguments& a) {
    for_each_pack<N>(a.extent, [&](i64 place, i64 column, i64 left) {
        const i64 choice = a.checked(place);
        Floats<N> y = load_floats<N>(a.tokens.row<X>(divide(greater<i64>(choice, 0), a.top_k)) + column, left);
        const float weight = a.weight(choice);
        UNROLL
        for (int i = 0; i < N; i++) {
            y.v[i] *= weight;
        }
        store_floats(a.sorted.row<Y>(place) + column, y, left);
    });
}

// tokens[token] = Σ weights[token, j] · sorted[places[token, j]]
template <int N, class X, class Y> KERNEL void combine_tokens(const DispatchArguments& a) {
    for_each_pack<N>(a.extent, [&](i64 token, i64 column, i64 left) {
        Floats<N> y = {};
        for (i64 choice = token * a.top_k; choice < (token + 1) * a.top_k; choice++) {
            const i64 place = a.checked(choice);
            const Floats<N> x = load_floats<N>(a.sorted.row<X>(greater<i64>(place, 0)) + column, left);
            const float weight = a.weight(place < 0 ? place : choice);
            UNROLL
            for (int i = 0; i < N; i++) {
                y.v[i] = fmaf(weight, x.v[i], y.v[i]);
            }
        }
        store_floats(a.tokens.row<Y>(token) + column, y, left);
    });
}

// weights[token, j] = tokens[token] · sorted[places[token, j]], by a warp.
template <int N, class X, class DY> KERNEL void combine_weights(const DispatchArguments& a) {
    FOR_EACH_WARP(choice, a.choices) {
        const i64 place = a.checked(choice);
        const i64 width = a.extent.width;
        const X* x = a.sorted.row<X>(greater<i64>(place, 0));
        const DY* dy = a.tokens.row<DY>(divide(choice, a.top_k));
        float dot = 0;
        UNROLL_BY(2)
        for (i64 column = lane() * N; column < width; column += WARP * N) {
            const Pack<X, N> stored = load<N>(x + column, width - column);
            const Floats<N> d = load_floats<N>(dy + column, width - column);
            UNROLL
            for (int i = 0; i < N; i++) {
                dot = fmaf(d.v[i], widen(stored).v[i], dot);
            }
        }
        dot = sum_over<WARP>(dot);
        if (lane() == 0) a.weights.set(choice, place < 0 ? not_a_number() : dot);
    }
}

}  // namespace xma

#include "platform/entry.cuh"
