// How matrices lie in shared memory. A 16-bit tile's `piece(row, half)` finds 16 bytes: half of one of its rows.
// Eight rows are read at once, so their pieces must fall in different banks.
#pragma once
#include "platform/platform.cuh"

namespace xma {

// Rows that are `stride` apart, which a gap of 16 bytes spreads over the banks.
template <class T> struct Strided {
    using Element = T;
    Place<T> corner;
    int stride;
    int across = 8;

    DEVICE Place<T> piece(int row, int half) const { return corner + opaque(row * stride + half * across); }
};

// Whole tiles, each as its left half and then its right.
template <class T, int TILES> struct alignas(16) Stash {
    T v[TILES * TILE * TILE];

    DEVICE Strided<T> operator[](int tile) const { return {Place<T>(v, tile * TILE * TILE), 8, 8 * TILE}; }
};

// A matrix without gaps, whose pieces are swizzled within each row. An asynchronous copy to rows with gaps splits its
// sectors, and asks the L2 cache for half as much again.
template <class T, int ROWS, int COLUMNS> struct alignas(16) Swizzled {
    static constexpr int STRIDE = COLUMNS;
    static constexpr int ACROSS = COLUMNS / 8;
    static constexpr int SWIZZLE = lesser(ACROSS, 8);
    T v[ROWS * COLUMNS];

    // The pattern repeats every eight rows.
    static DEVICE int index(int row, int piece) { return row * COLUMNS + (piece ^ row % 8 / (8 / SWIZZLE)) * 8; }
    DEVICE Place<T> at(int row, int column) const { return {v, index(row, column / 8)}; }

    struct Tile {
        using Element = T;
        Place<T> corner;
        int first_piece;

        DEVICE Place<T> piece(int row, int half) const { return corner + opaque(index(row, first_piece + half)); }
    };

    // `top` is a multiple of 8.
    DEVICE Tile tile(int top, int left) const {
        return {Place<T>(v, top * COLUMNS + left / (8 * SWIZZLE) * (8 * SWIZZLE)), left / 8 % SWIZZLE};
    }
};

// A matrix with a gap of 16 bytes after each row, for what is read an element or a vector at a time.
template <class T, int ROWS, int COLUMNS> struct alignas(16) Padded {
    static constexpr int STRIDE = COLUMNS + 16 / sizeof(T);
    T v[ROWS * STRIDE];

    DEVICE Place<T> at(int row, int column) const { return {v, row * STRIDE + column}; }
    DEVICE const T* operator[](int row) const { return v + row * STRIDE; }
};

template <class T, int ROWS, int COLUMNS>
using SharedMatrix = typename Choice<in_pairs<T>, Swizzled<T, ROWS, COLUMNS>, Padded<T, ROWS, COLUMNS>>::Type;

}  // namespace xma
