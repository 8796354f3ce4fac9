// y = activation(x). Backward sets dx = dy · activation'(x).
#include "gate/activations.cuh"
#include "tile/memory.cuh"

namespace xma {

struct ActivationArguments {
    Extent extent;
    Rows x, dy, out;
};

// Forward when there is no DY.
template <int N, int ACTIVATION, class X, class DY, class OUT> KERNEL void activation(const ActivationArguments& a) {
    for_each_pack<N>(a.extent, [&](i64 row, i64 column, i64 left) {
        const Pack<X, N> stored = load<N>(a.x.row<X>(row) + column, left);
        Floats<N> out;
        if constexpr (present<DY>) out = load_floats<N>(a.dy.row<DY>(row) + column, left);
        const Floats<N> x = widen(stored);
        UNROLL
        for (int i = 0; i < N; i++) {
            const Activated y = activate<ACTIVATION>(x.v[i]);
            out.v[i] = present<DY> ? out.v[i] * y.slope : y.value;
        }
        store_floats(a.out.row<OUT>(row) + column, out, left);
    });
}

}  // namespace xma

#include "platform/entry.cuh"
