// y = |multiplier| · largest · (Σ rᵖ)^(1/p), where r = |x| / largest, so that no power overflows.
// Backward sets dx = dy · |multiplier| · sign(x) · r^(p − 1) / (Σ rᵖ)^(1 − 1/p).
#include "tile/rows.cuh"

namespace xma {

enum { ANY_P, P_ONE, P_TWO, P_INFINITE };

struct PNormArguments {
    Extent extent;
    Rows x, dx;
    // y, or dy.
    AnyFloats norms;
    float p, multiplier;
};

// Forward when there is no DX.
template <int N, int LANES, int HELD, bool FITS, int KIND, class X, class DX>
KERNEL void p_norm(const PNormArguments& a, RowScratch& scratch) {
    using R = Row<N, LANES, HELD, FITS>;
    R::template for_each<X>(a.extent, a.x, scratch, [&](const R& row) {
        const X* x = a.x.row<X>(row.index);
        Pack<X, N> held[HELD];
        const auto fetch = [&](int slot, auto at) { held[slot] = at.load(x); };

        float largest = 0;
        row.sweep(true, fetch, [&](int slot, auto) {
            UNROLL
            for (int i = 0; i < N; i++) {
                largest = fmaxf(largest, fabsf(widen(held[slot]).v[i]));
            }
        });
        largest = row.max(largest);
        // A unit within these bounds has a reciprocal, and is near enough for the first two powers.
        const float unit = KIND == ANY_P && largest > 0 && largest <= LARGEST
                               ? largest
                               : lesser(greater(largest, 0x1p-126f), 0x1p126f);
        const float per_unit = 1 / unit;
        // r to the power p, or p − 1. For the infinite norm, 1 marks the ties.
        const auto power = [&](float value, bool whole) {
            const float size = fabsf(value);
            if constexpr (KIND == P_INFINITE) {
                return size == largest ? 1 : size == size ? 0 : size;
            } else if constexpr (KIND == ANY_P) {
                return size == 0 ? 0 : powf(size / unit, whole ? a.p : a.p - 1);
            } else {
                return (KIND == P_TWO ? size * per_unit : 1) * (whole ? size * per_unit : 1);
            }
        };

        float sum = 0;
        row.sweep(false, fetch, [&](int slot, auto) {
            UNROLL
            for (int i = 0; i < N; i++) {
                sum += power(widen(held[slot]).v[i], true);
            }
        });
        sum = row.sum(sum);
        const float root = KIND == P_ONE ? sum : KIND == P_TWO ? sqrtf(sum) : powf(sum, 1 / a.p);
        const float gain = fabsf(a.multiplier);
        if constexpr (!present<DX>) {
            const float norm = KIND != P_INFINITE ? gain * unit * root : sum == sum ? gain * largest : sum;
            if (row.leads()) a.norms.set(row.index, norm);
        } else if (row.width > 0) {
            DX* dx = a.dx.row<DX>(row.index);
            const float outer = a.norms.get(row.index) * gain *
                                (KIND == P_INFINITE ? 1 / sum
                                 : KIND == P_ONE    ? 1
                                                    : root / sum);
            row.sweep(false, fetch, [&](int slot, auto at) {
                Floats<N> d = widen(held[slot]);
                UNROLL
                for (int i = 0; i < N; i++) {
                    d.v[i] = d.v[i] == 0 ? 0
                                         : (d.v[i] > 0   ? outer
                                            : d.v[i] < 0 ? -outer
                                                         : d.v[i]) *
                                               power(d.v[i], false);
                }
                at.store(dx, d);
            });
        }
    });
}

}  // namespace xma

#include "platform/entry.cuh"
