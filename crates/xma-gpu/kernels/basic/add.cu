// y = a + b
#include "tile/memory.cuh"

namespace xma {

struct AddArguments {
    Extent extent;
    Rows a, b, y;
};

template <int N, class A, class B, class Y> KERNEL void add(const AddArguments& a) {
    for_each_pack<N>(a.extent, [&](i64 row, i64 column, i64 left) {
        const Pack<A, N> first = load<N>(a.a.row<A>(row) + column, left);
        Floats<N> y = load_floats<N>(a.b.row<B>(row) + column, left);
        UNROLL
        for (int i = 0; i < N; i++) {
            y.v[i] += widen(first).v[i];
        }
        store_floats(a.y.row<Y>(row) + column, y, left);
    });
}

}  // namespace xma

#include "platform/entry.cuh"
