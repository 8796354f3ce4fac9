// One launch over many contiguous tensors, each cut into pieces of a block's worth.
#pragma once
#include "tile/memory.cuh"

namespace xma {

constexpr int MANY = 32;
constexpr int MANY_N = 4;
constexpr int MANY_PACKS = 4;
constexpr int PIECE = THREADS * MANY_PACKS * MANY_N;

template <class Entry> struct ManyTensors {
    i64 count, lengths[MANY], piece_ends[MANY];
    Entry entries[MANY];

    DEVICE i64 pieces() const { return piece_ends[count - 1]; }

    // Calls body(entry, index, elements left) for this thread's packs of a piece.
    template <int N = MANY_N, class Body> DEVICE void each_pack(i64 piece, Body body) const {
        int tensor = 0;
        while (piece >= piece_ends[tensor]) {
            tensor++;
        }
        const i64 first = (piece - (tensor ? piece_ends[tensor - 1] : 0)) * PIECE + thread() * N;
        UNROLL
        for (int pack = 0; pack < PIECE / (THREADS * N); pack++) {
            const i64 index = first + pack * THREADS * N;
            if (index < lengths[tensor]) body(entries[tensor], index, lengths[tensor] - index);
        }
    }
};

// Gradients are scaled by min(1, max_norm / (norm + eps)).
struct ClipFactor {
    const float* norm;
    float max_norm, eps;

    DEVICE float factor() const {
        const float ratio = norm ? max_norm / (*norm + eps) : 1;
        return ratio > 1 ? 1 : ratio;
    }
};

}  // namespace xma
