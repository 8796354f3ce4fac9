// sum = x · multiplier + residual;  rstd = 1 / √(mean(sum²) + eps);  y = sum · rstd · (weight + weight_offset)
//
// With normed = sum · rstd and g = dy · (weight + weight_offset), backward sets
//   dresidual = rstd · (g − normed · mean(g · normed)) + dsum,  dx = multiplier · dresidual
// and leaves each block's share of dweight = Σ dy · normed in a row of `dweight_parts`.
#include "tile/rows.cuh"

namespace xma {

struct RmsNormInputs {
    Extent extent;
    Rows x, residual;
    u64 weight;
    float* rstd;
    float eps, multiplier, weight_offset;
    // 1 where x already holds the sum.
    float x_multiplier;
};

// One pack of x and of the residual, as stored.
template <int N, class X, class RESIDUAL> struct StoredSum {
    Pack<X, N> x;
    Pack<RESIDUAL, N> residual;

    template <class At> DEVICE void fetch(const At& at, const X* x_row, const RESIDUAL* residual_row) {
        x = at.load(x_row);
        if constexpr (present<RESIDUAL>) residual = at.load(residual_row);
    }

    DEVICE Floats<N> get(float multiplier) const {
        Floats<N> sum = widen(x);
        UNROLL
        for (int i = 0; i < N; i++) {
            if constexpr (present<RESIDUAL>) {
                sum.v[i] = fmaf(sum.v[i], multiplier, widen(residual).v[i]);
            } else {
                sum.v[i] *= multiplier;
            }
        }
        return sum;
    }
};

// A few packs of the weight are HELD, so that nothing waits for them after the reduction.
// More are read where they are used.
template <class W, int N, int SLOTS, bool HELD> struct Weights {
    const RmsNormInputs& in;
    Pack<W, N> held[SLOTS];

    template <class At> DEVICE void fetch(int slot, const At& at) {
        if constexpr (present<W> && HELD) held[slot] = at.load((const W*)in.weight);
    }

    template <class At> DEVICE Floats<N> times(Floats<N> x, int slot, const At& at) const {
        if constexpr (present<W>) {
            const Floats<N> weight = widen(HELD ? held[slot] : at.load((const W*)in.weight));
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] *= weight.v[i] + in.weight_offset;
            }
        }
        return x;
    }
};

struct RmsNormForwardArguments {
    RmsNormInputs inputs;
    Rows y, sum;
};

template <int N, int LANES, int HELD, bool FITS, class X, class RESIDUAL, class W, class Y, class SUM>
KERNEL void rmsnorm_forward(const RmsNormForwardArguments& a, RowScratch& scratch) {
    using R = Row<N, LANES, HELD, FITS>;
    const RmsNormInputs& in = a.inputs;
    R::template for_each<X>(in.extent, in.x, scratch, [&](const R& row) {
        const X* x = in.x.row<X>(row.index);
        const RESIDUAL* residual = in.residual.row<RESIDUAL>(row.index);
        StoredSum<N, X, RESIDUAL> held[HELD];
        Weights<W, N, HELD, FITS && HELD <= 2> weights = {in};
        const auto fetch = [&](int slot, auto at) {
            held[slot].fetch(at, x, residual);
            weights.fetch(slot, at);
        };
        const auto mean_square = [&](bool first, float scale) {
            float total = 0;
            row.sweep(first, fetch, [&](int slot, auto) {
                const Floats<N> sum = held[slot].get(in.multiplier);
                float squares = 0;
                UNROLL
                for (int i = 0; i < N; i++) {
                    squares += (sum.v[i] * scale) * (sum.v[i] * scale);
                }
                total += squares;
            });
            return row.sum(total) / in.extent.width + in.eps * scale * scale;
        };

        // Squares that leave f32's range are summed again, scaled by a power of two. A reduction needs its whole warp.
        float square = mean_square(true, 1);
        const float scale = row.width == 0 ? 1 : square > LARGEST ? 0x1p-80f : square < 1e-30f ? 0x1p80f : 1;
        if (ballot(scale != 1)) square = mean_square(false, scale);
        const float rstd = scale * rsqrtf(square);

        if (in.rstd && row.leads()) in.rstd[row.index] = rstd;
        Y* y = a.y.row<Y>(row.index);
        SUM* sum_row = a.sum.row<SUM>(row.index);
        row.sweep(false, fetch, [&](int slot, auto at) {
            Floats<N> sum = held[slot].get(in.multiplier);
            if constexpr (present<SUM>) at.store(sum_row, sum);
            UNROLL
            for (int i = 0; i < N; i++) {
                sum.v[i] *= rstd;
            }
            at.store(y, weights.times(sum, slot, at));
        });
    });
}

struct RmsNormBackwardArguments {
    RmsNormInputs inputs;
    Rows dy, dsum, dx, dresidual;
    // [block or cluster, width]
    float* dweight_parts;
};

template <int N, int LANES, int HELD> union RmsNormBackwardShared {
    RowScratch scratch;
    // At the end, if the block takes several rows at once: each thread's share of dweight.
    Floats<N> shares[LANES < THREADS ? HELD * THREADS : 1];
};

template <int N, int LANES, int HELD, bool FITS, class X, class RESIDUAL, class W, class DY, class DSUM, class DX,
          class DR>
KERNEL void rmsnorm_backward(const RmsNormBackwardArguments& a, RmsNormBackwardShared<N, LANES, HELD>& shared) {
    using R = Row<N, LANES, HELD, FITS>;
    const RmsNormInputs& in = a.inputs;
    const bool sums_dweight = present<W> && a.dweight_parts;
    const R all_columns = {0, (typename R::Index)in.extent.width, 0};
    float* dweight_part = a.dweight_parts + blockIdx.x / CLUSTER * in.extent.width;
    Floats<N> dweight[HELD] = {};
    const auto store_dweight = [&] {
        all_columns.sweep(false, [](int, auto) {}, [&](int slot, auto at) { at.store(dweight_part, dweight[slot]); });
    };
    if (!FITS && sums_dweight) store_dweight();
    Weights<W, N, HELD, FITS && (R::ROWS > 1)> weights = {in};
    all_columns.each(0, [&](int slot, auto at) { weights.fetch(slot, at); });

    // A thread keeps its columns from row to row, so packs are not aligned to each row.
    R::template for_each<none>(in.extent, in.x, shared.scratch, [&](const R& row) {
        const X* x = in.x.row<X>(row.index);
        const RESIDUAL* residual = in.residual.row<RESIDUAL>(row.index);
        const DY* dy = a.dy.row<DY>(row.index);
        const DSUM* dsum = a.dsum.row<DSUM>(row.index);
        struct {
            StoredSum<N, X, RESIDUAL> sum;
            Pack<DY, N> dy;
            Pack<DSUM, N> dsum;
        } held[HELD];
        const auto fetch = [&](int slot, auto at) {
            held[slot].sum.fetch(at, x, residual);
            held[slot].dy = at.load(dy);
            if constexpr (present<DSUM>) held[slot].dsum = at.load(dsum);
        };
        const float rstd = row.width > 0 ? in.rstd[row.index] : 0;
        const auto sweep = [&](bool first, auto body) {
            row.sweep(first, fetch, [&](int slot, auto at) {
                Floats<N> normed = held[slot].sum.get(in.x_multiplier);
                UNROLL
                for (int i = 0; i < N; i++) {
                    normed.v[i] *= rstd;
                }
                body(slot, at, normed, weights.times(widen(held[slot].dy), slot, at));
            });
        };

        float dot = 0;
        sweep(true, [&](int slot, auto at, const Floats<N>& normed, const Floats<N>& g) {
            if (!FITS && sums_dweight) dweight[slot] = widen(at.load(dweight_part));
            UNROLL
            for (int i = 0; i < N; i++) {
                dot += g.v[i] * normed.v[i];
                dweight[slot].v[i] += widen(held[slot].dy).v[i] * normed.v[i];
            }
            if (!FITS && sums_dweight) at.store(dweight_part, dweight[slot]);
        });
        const float mean = row.sum(dot) / in.extent.width;

        DX* dx = a.dx.row<DX>(row.index);
        DR* dresidual = a.dresidual.row<DR>(row.index);
        sweep(false, [&](int slot, auto at, const Floats<N>& normed, Floats<N> g) {
            UNROLL
            for (int i = 0; i < N; i++) {
                g.v[i] = rstd * (g.v[i] - normed.v[i] * mean);
                if constexpr (present<DSUM>) g.v[i] += widen(held[slot].dsum).v[i];
            }
            if constexpr (present<DR>) at.store(dresidual, g);
            UNROLL
            for (int i = 0; i < N; i++) {
                g.v[i] *= in.multiplier;
            }
            at.store(dx, g);
        });
    });
    if (!FITS || !sums_dweight) return;
    if constexpr (R::ROWS > 1) {
        // The threads of the first row add up those of all.
        Floats<N>* shares = shared.shares;
        UNROLL
        for (int slot = 0; slot < HELD; slot++) {
            shares[slot * THREADS + thread()] = dweight[slot];
        }
        sync_block();
        if (thread() >= LANES) return;
        NO_UNROLL
        for (int other = thread() + LANES; other < THREADS; other += LANES) {
            UNROLL
            for (int slot = 0; slot < HELD; slot++) {
                UNROLL
                for (int i = 0; i < N; i++) {
                    dweight[slot].v[i] += shares[slot * THREADS + other].v[i];
                }
            }
        }
    }
    store_dweight();
}

}  // namespace xma

#include "platform/entry.cuh"
