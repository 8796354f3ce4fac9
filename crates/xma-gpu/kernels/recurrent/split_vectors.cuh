// The vocabulary's vectors and factors, for steps in f32. Products with tiles take split operands, and outer products
// are plain.
#pragma once
#include "tile/shared_tiles.cuh"
#include "tile/split.cuh"

namespace xma {

// What the matrix cores take of a T.
template <class T> using OperandOf = typename Choice<in_pairs<T>, T, split>::Type;

template <> struct Vectors<split> {
    Vectors<bf16> high, low;
};

DEVICE Vectors<split> load_vectors(const Strided<float>& tile) {
    const Fragment<split> twins = to_fragment<split>(
        tile_of([&](int e) { return tile.corner.get()[tile_row(e) % 8 * tile.stride + tile_column(e)]; }));
    return {to_vectors(twins.high), to_vectors(twins.low)};
}

DEVICE void multiply_add(Columns& c, const Fragment<split>& a, const Vectors<split>& b) {
    multiply_add(c, a.low, b.high);
    multiply_add(c, a.high, b.low);
    multiply_add(c, a.high, b.high);
}

template <> struct Factors<float> {
    Place<float> rows = nullptr;
    int stride;
};

DEVICE Factors<float> load_factors(const Strided<float>& tile) { return {tile.corner, tile.stride}; }

DEVICE void add_outer_product(Accumulator& c, const Factors<float>& left, const Factors<float>& right, int t) {
    if (t == 8) return;
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        c.v[e] += left.rows.get()[t * left.stride + tile_row(e)] * right.rows.get()[t * right.stride + tile_column(e)];
    }
}

// Good to T. For f32, the exponential's form would cancel near zero, where a series takes its place.
template <class T> DEVICE float tanh_for(float x) {
    if (in_pairs<T>) return rough_tanh(x);
    const float square = x * x;
    const float near = fmaf(fmaf(square, 2.0f / 15, -1.0f / 3) * square, x, x);
    const float far = fmaf(fast_reciprocal(fast_exp2(2 * LOG2_E * x) + 1), -2, 1);
    return square < 1.0f / 36 ? near : far;
}

}  // namespace xma
