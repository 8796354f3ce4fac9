// y = activation(gate) · up. Backward sets dgate = dy · up · activation'(gate) and dup = dy · activation(gate).
//
// Where UP is `none`, `gate` and `dgate` alternate gate and up.
#include "gate/activations.cuh"
#include "tile/memory.cuh"

namespace xma {

struct SwigluArguments {
    Extent extent;
    Rows gate, up, y, dgate, dup;
};

template <int N> struct Gated {
    Floats<N> gate, up;
};

template <int N, class GATE, class UP>
DEVICE Gated<N> load_gated(const SwigluArguments& a, i64 row, i64 column, i64 left) {
    if constexpr (present<UP>) {
        const Pack<GATE, N> gate = load<N>(a.gate.row<GATE>(row) + column, left);
        const Pack<UP, N> up = load<N>(a.up.row<UP>(row) + column, left);
        return {widen(gate), widen(up)};
    } else {
        const Floats<2 * N> both = load_floats<2 * N>(a.gate.row<GATE>(row) + 2 * column, 2 * left);
        Gated<N> x;
        UNROLL
        for (int i = 0; i < N; i++) {
            x.gate.v[i] = both.v[2 * i];
            x.up.v[i] = both.v[2 * i + 1];
        }
        return x;
    }
}

template <int N, int ACTIVATION, class GATE, class UP, class Y> KERNEL void swiglu_forward(const SwigluArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    for_each_pack<N>(a.extent, [&](i64 row, i64 column, i64 left) {
        Gated<N> x = load_gated<N, GATE, UP>(a, row, column, left);
        UNROLL
        for (int i = 0; i < N; i++) {
            x.up.v[i] *= activate<ACTIVATION>(x.gate.v[i]).value;
        }
        store_floats(a.y.row<Y>(row) + column, x.up, left);
    });
}

// `y` holds dy.
template <int N, int ACTIVATION, class GATE, class UP, class DY, class DGATE, class DUP>
KERNEL void swiglu_backward(const SwigluArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    for_each_pack<N>(a.extent, [&](i64 row, i64 column, i64 left) {
        const Pack<DY, N> stored = load<N>(a.y.row<DY>(row) + column, left);
        const Gated<N> x = load_gated<N, GATE, UP>(a, row, column, left);
        const Floats<N> dy = widen(stored);
        Gated<N> d;
        UNROLL
        for (int i = 0; i < N; i++) {
            const Activated gate = activate<ACTIVATION>(x.gate.v[i]);
            d.gate.v[i] = gate.slope * x.up.v[i] * dy.v[i];
            d.up.v[i] = gate.value * dy.v[i];
        }
        if constexpr (present<UP>) {
            store_floats(a.dgate.row<DGATE>(row) + column, d.gate, left);
            store_floats(a.dup.row<DUP>(row) + column, d.up, left);
        } else {
            Floats<2 * N> both;
            UNROLL
            for (int i = 0; i < N; i++) {
                both.v[2 * i] = d.gate.v[i];
                both.v[2 * i + 1] = d.up.v[i];
            }
            store_floats(a.dgate.row<DGATE>(row) + 2 * column, both, 2 * left);
        }
    });
}

}  // namespace xma

#include "platform/entry.cuh"
