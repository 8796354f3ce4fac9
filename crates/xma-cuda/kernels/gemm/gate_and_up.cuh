// Eight columns of a gated MLP's gate and up, and their two layouts in the hidden tensor.
//
// Both are rounded before they are used, so that forward and backward make the same y.
#pragma once
#include "gate/activations.cuh"
#include "gemm/epilogue.cuh"

namespace xma {

template <class T> struct GateAndUp {
    Pack<T, 8> gate, up;

    template <bool INTERLEAVED> static DEVICE T* at(const Matrix& hidden, int row, int column) {
        return hidden.at<T>(row, INTERLEAVED ? 2 * column : column);
    }

    // As they are stored, so that nothing waits for the loads until `unpacked`.
    template <bool INTERLEAVED> DEVICE void load_from(const Matrix& hidden, int row, int column, int inner) {
        const T* first = at<INTERLEAVED>(hidden, row, column);
        gate = load<8, true>(first, 8);
        up = load<8, true>(first + (INTERLEAVED ? 8 : inner), 8);
    }

    template <bool INTERLEAVED> DEVICE GateAndUp unpacked() const {
        GateAndUp both = *this;
        if (INTERLEAVED) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                const u32 low = (i < 2 ? gate : up).v[i % 2 * 2];
                const u32 high = (i < 2 ? gate : up).v[i % 2 * 2 + 1];
                both.gate.v[i] = __byte_perm(low, high, 0x5410);
                both.up.v[i] = __byte_perm(low, high, 0x7632);
            }
        }
        return both;
    }

    template <bool INTERLEAVED> DEVICE void store_to(const Matrix& hidden, int row, int column, int inner) const {
        Pack<T, 8> stored[2] = {gate, up};
        if (INTERLEAVED) {
            UNROLL
            for (int i = 0; i < 8; i++) {
                stored[i / 4].v[i % 4] = __byte_perm(gate.v[i / 2], up.v[i / 2], i % 2 ? 0x7632 : 0x5410);
            }
        }
        T* first = at<INTERLEAVED>(hidden, row, column);
        store<true>(first, stored[0], 8);
        store<true>(first + (INTERLEAVED ? 8 : inner), stored[1], 8);
    }
};

}  // namespace xma
