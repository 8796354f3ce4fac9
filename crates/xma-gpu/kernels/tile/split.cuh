// Wide operands for the matrix cores. A `split` number is the sum of two in bf16, so it has f32's range and 16 bits,
// and holds any f16 exactly. A product of two tiles takes three of the hardware's.
//
// In memory a piece of eight is their high parts and their low parts, of 16 bytes each. Rows 4 to 7 of every eight have
// the low parts first, which keeps the layouts of shared_tiles.cuh free of bank conflicts.
#pragma once
#include "tile/memory.cuh"

namespace xma {

struct split {
    u32 room;
};

template <> struct Fragment<split> {
    Fragment<bf16> high, low;
};

template <int N> struct Pack<split, N> {
    Pack<bf16, N> parts[2];
};

DEVICE Floats<8> widen(const Pack<split, 8>& piece) {
    Floats<8> sum = widen(piece.parts[0]);
    const Floats<8> other = widen(piece.parts[1]);
    UNROLL
    for (int i = 0; i < 8; i++) {
        sum.v[i] += other.v[i];
    }
    return sum;
}

// Stores eight numbers as a piece of row number `row`.
template <class T> DEVICE void store_piece(T* piece, int row, Floats<8> x) {
    if constexpr (same<T, split>) {
        const Pack<bf16, 8> high = narrow<bf16>(x);
        const Floats<8> rounded = widen(high);
        UNROLL
        for (int i = 0; i < 8; i++) {
            x.v[i] -= rounded.v[i];
        }
        ((Pack<bf16, 8>*)piece)[row / 4 % 2] = high;
        ((Pack<bf16, 8>*)piece)[1 - row / 4 % 2] = narrow<bf16>(x);
    } else {
        *(Pack<T, 8>*)piece = narrow<T>(x);
    }
}

// Stores one number of row number `row`.
template <class T> DEVICE void store_element(T* elements, int row, int column, float x) {
    if constexpr (same<T, split>) {
        bf16* const piece = (bf16*)(elements + column / 8 * 8) + column % 8;
        const bf16 high = narrow<bf16>(x);
        piece[row / 4 % 2 * 8] = high;
        piece[8 - row / 4 % 2 * 8] = narrow<bf16>(x - widen(high));
    } else {
        elements[column] = narrow<T>(x);
    }
}

template <class To, class From> DEVICE Pack<To, 8> converted(const Pack<From, 8>& piece) {
    if constexpr (same<To, From>) {
        return piece;
    } else {
        return narrow<To>(widen(piece));
    }
}

// Starts copying a piece of eight as it lies, or zeros if it does not exist.
template <class T> DEVICE void start_piece(Place<T> shared, const T* global, bool exists = true) {
    UNROLL
    for (int first = 0; first < 8; first += 16 / sizeof(T)) {
        start_copy(shared + first, global + first, exists ? 16 : 0);
    }
}

// The high or the low parts of a tile, as a tile of their own.
template <class Tile, int LOW> struct TilePart {
    using Element = bf16;
    const Tile& whole;

    DEVICE Place<bf16> piece(int row, int half) const {
        const Place<split> both = whole.piece(row, half);
        return {(const bf16*)both.array, 2 * both.index + 8 * ((row >> 2 & 1) ^ LOW)};
    }
};

template <class Tile> using IfSplit = typename Only<same<typename Tile::Element, split>, Fragment<split>>::Type;

template <Side SIDE, bool TRANSPOSED, class Tile> DEVICE IfSplit<Tile> load_fragment(const Tile& tile) {
    return {load_fragment<SIDE, TRANSPOSED>(TilePart<Tile, 0>{tile}),
            load_fragment<SIDE, TRANSPOSED>(TilePart<Tile, 1>{tile})};
}

template <class Tile> DEVICE IfSplit<Tile> load_fragment_anywhere(const Tile& tile) {
    return {load_fragment_anywhere(TilePart<Tile, 0>{tile}), load_fragment_anywhere(TilePart<Tile, 1>{tile})};
}

template <class Tile> DEVICE void store_fragment(const Tile& tile, const Fragment<split>& a) {
    store_fragment(TilePart<Tile, 0>{tile}, a.high);
    store_fragment(TilePart<Tile, 1>{tile}, a.low);
}

template <class Tile> DEVICE void store_fragment_anywhere(const Tile& tile, const Fragment<split>& a) {
    store_fragment_anywhere(TilePart<Tile, 0>{tile}, a.high);
    store_fragment_anywhere(TilePart<Tile, 1>{tile}, a.low);
}

template <> DEVICE Fragment<split> to_fragment<split>(const Accumulator& tile) {
    const Fragment<bf16> high = to_fragment<bf16>(tile);
    Accumulator rest = to_accumulator(high);
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        rest.v[e] = tile.v[e] - rest.v[e];
    }
    return {high, to_fragment<bf16>(rest)};
}

DEVICE Accumulator to_accumulator(const Fragment<split>& a) { return to_accumulator(a.high) + to_accumulator(a.low); }

DEVICE Accumulator minus(const Accumulator& c, const Fragment<split>& a) { return minus(minus(c, a.high), a.low); }

DEVICE Fragment<split> transposed(const Fragment<split>& a) { return {transposed(a.high), transposed(a.low)}; }

template <class Keep> DEVICE Fragment<split> masked(Fragment<split> a, Keep keep) {
    return {masked(a.high, keep), masked(a.low, keep)};
}

// NVIDIA's matrix cores round their sums toward zero, and over a long sum that bias would outgrow the operands' error.
// So the product starts from zero, and an ordinary addition takes it into `c`.
DEVICE void multiply_add(Accumulator& c, const Fragment<split>& a, const Fragment<split>& b) {
    Accumulator product = {};
    multiply_add(product, a.low, b.high);
    multiply_add(product, a.high, b.low);
    multiply_add(product, a.high, b.high);
    c = c + product;
}

// An operand that is the sum of three in bf16, and so has all of f32's bits. A product takes six of the hardware's.
struct Thirds {
    Fragment<bf16> parts[3];

    static DEVICE Thirds of(Accumulator rest) {
        Thirds thirds;
        UNROLL
        for (int i = 0; i < 3; i++) {
            thirds.parts[i] = to_fragment<bf16>(rest);
            const Accumulator taken = to_accumulator(thirds.parts[i]);
            rest = tile_of([&](int e) { return rest.v[e] - taken.v[e]; });
        }
        return thirds;
    }
};

// As above, with the smallest terms first.
DEVICE void multiply_add(Accumulator& c, const Thirds& a, const Thirds& b) {
    Accumulator product = {};
    UNROLL
    for (int order = 2; order >= 0; order--) {
        UNROLL
        for (int i = 0; i <= order; i++) {
            multiply_add(product, a.parts[i], b.parts[order - i]);
        }
    }
    c = c + product;
}

}  // namespace xma
