// cache[slots[token]] = x[token] / scale, for keys and for values. A thread takes N elements.
#include "attention/kv_cache.cuh"

namespace xma {

struct AppendArguments {
    Slots to;
    TokenHeads x[2];
    i64 tokens;
};

template <int N, class X, class C> KERNEL void append_kv(const AppendArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    for_each_pack<N>({a.tokens * a.to.heads * 2, a.to.dim}, [&](i64 row, i64 column, i64 left) {
        const i64 which = row % 2;
        const i64 token = divide(row / 2, a.to.heads);
        const i64 head = row / 2 - token * a.to.heads;
        Floats<N> x = load_floats<N>(a.x[which].row<X>(token, head) + column, left);
        if (a.to.caches[which].scales) {
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] /= a.to.caches[which].scales[head];
            }
        }
        if (C* target = a.to.row<C>(which, a.to.slots[token], head)) store_floats(target + column, x, left);
    });
}

}  // namespace xma

#include "platform/entry.cuh"
