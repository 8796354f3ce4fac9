// The gradients of attention's scores in 16 bits, which the keys' pass leaves for attention_dq.cu.
#pragma once
#include "tile/shared_tiles.cuh"

namespace xma {

// Tiles to spare before and after those that a tile of keys can see, so that a warp stores a chunk's without a check.
constexpr int SPARE_TILES = 4;

// It has a row for each key, and is laid out as in a Stash.
template <class T> struct StoredTile {
    using Element = T;
    T* first;

    DEVICE Place<T> piece(int row, int half) const { return first + 8 * (half * TILE + row); }
    DEVICE StoredTile operator+(int tiles) const { return {first + (i64)tiles * (TILE * TILE)}; }
};

// For each query head of a launch and each tile of keys, the tiles of queries. Key tile j lacks its first
// j − `whole_rows` tiles, which a causal mask hides.
struct StoredScores {
    u64 address;
    i32 query_tiles, whole_rows, head_tiles;

    // `head` counts from the launch's first.
    template <class T> DEVICE StoredTile<T> tile(int head, int key_tile, int query_tile) const {
        const int lacking = greater(0, key_tile - whole_rows);
        const int row_start = head * head_tiles + key_tile * query_tiles - lacking * (lacking + 1) / 2;
        return StoredTile<T>{(T*)address} + (row_start + query_tile);
    }
};

}  // namespace xma
