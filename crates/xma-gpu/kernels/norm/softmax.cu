// y = softmax(x · multiplier), and zeros for a row that is masked throughout.
// Backward sets dx = multiplier · y · (dy − Σ y · dy).
#include "loss/logits.cuh"

namespace xma {

// Backward has y in `x` and dx in `out`.
struct SoftmaxArguments {
    Extent extent;
    Rows x, dy, out;
    Logits logits;
};

template <int N, int LANES, int HELD, bool FITS, int KIND, class X, class Y>
KERNEL void softmax_forward(const SoftmaxArguments& a, RowScratch& scratch) {
    using R = Row<N, LANES, HELD, FITS>;
    R::template for_each<X>(a.extent, a.x, scratch, [&](const R& row) {
        const X* x = a.x.row<X>(row.index);
        Y* y = a.out.row<Y>(row.index);
        Pack<X, N> held[HELD];
        const auto fetch = [&](int slot, auto at) { held[slot] = at.load(x); };

        Exponentials total = {-LARGEST, 0};
        row.sweep(true, fetch, [&](int slot, auto at) { a.logits.add(total, a.logits.u<KIND>(held[slot], at)); });
        total = row.reduce(total, a.logits.merger());
        const float share = total.sum == 0 ? 0 : 1 / total.sum;
        row.sweep(false, fetch, [&](int slot, auto at) {
            Floats<N> u = a.logits.u<KIND>(held[slot], at);
            UNROLL
            for (int i = 0; i < N; i++) {
                u.v[i] = a.logits.term(u.v[i], total.largest) * share;
            }
            at.store(y, u);
        });
    });
}

template <int N, int LANES, int HELD, bool FITS, class Y, class DY, class DX>
KERNEL void softmax_backward(const SoftmaxArguments& a, RowScratch& scratch) {
    using R = Row<N, LANES, HELD, FITS>;
    R::template for_each<Y>(a.extent, a.x, scratch, [&](const R& row) {
        const Y* y = a.x.row<Y>(row.index);
        const DY* dy = a.dy.row<DY>(row.index);
        DX* dx = a.out.row<DX>(row.index);
        struct {
            Pack<Y, N> y;
            Pack<DY, N> dy;
        } held[HELD];
        const auto fetch = [&](int slot, auto at) { held[slot] = {at.load(y), at.load(dy)}; };

        float dot = 0;
        row.sweep(true, fetch, [&](int slot, auto) {
            UNROLL
            for (int i = 0; i < N; i++) {
                dot += widen(held[slot].y).v[i] * widen(held[slot].dy).v[i];
            }
        });
        dot = row.sum(dot);
        row.sweep(false, fetch, [&](int slot, auto at) {
            Floats<N> d = widen(held[slot].dy);
            UNROLL
            for (int i = 0; i < N; i++) {
                d.v[i] = widen(held[slot].y).v[i] * (d.v[i] - dot) * a.logits.multiplier;
            }
            at.store(dx, d);
        });
    });
}

}  // namespace xma

#include "platform/entry.cuh"
