// sum = x · multiplier + residual;  rstd = 1 / √(mean(sum²) + eps);  y = sum · rstd · (weight + weight_offset)
//
// With normed = sum · rstd and g = dy · (weight + weight_offset), backward sets
//   dresidual = rstd · (g − normed · mean(g · normed)) + dsum,  dx = multiplier · dresidual
// and leaves each group of threads' share of dweight = Σ dy · normed in a row of `dweight_parts`.
#include "memory.cuh"
#include "reduce.cuh"

namespace xma {

// LANES threads share a row, and each takes every LANES-th pack of N. A thread keeps HELD packs in registers; with
// HELD = 0 the row is too wide for that, and is read again.
template <int N_, int LANES_, int HELD_> struct RowPlan {
    static constexpr int N = N_, LANES = LANES_, HELD = HELD_, SLOTS = HELD_ ? HELD_ : 1, ROWS = THREADS / LANES_;

    // Calls body(slot, column, elements left in the row) for this thread's packs.
    template <class Body> static DEVICE void each(i64 width, Body body) {
        const int first = thread() % LANES * N;
        if constexpr (HELD > 0) {
            UNROLL for (int slot = 0; slot < HELD; slot++) {
                const int column = first + slot * LANES * N;
                if (column < (int)width) body(slot, column, (int)width - column);
            }
        } else {
            for (i64 column = first; column < width; column += LANES * N) body(0, column, width - column);
        }
    }
};

struct RmsNormInputs {
    Extent extent;
    Rows x, residual;
    u64 weight;
    float* rstd;
    float eps, multiplier, weight_offset;
    // 1 where x already holds the sum.
    float x_multiplier;
};

// One pack of x and of the residual, as stored. All loads are issued before any is widened, so that they overlap.
template <class P, class X, class R> struct StoredSum {
    Pack<X, P::N> x;
    Pack<R, P::N> residual;

    DEVICE void fetch(const X* x_row, const R* residual_row, i64 column, i64 left) {
        x = load<P::N>(x_row + column, left);
        if constexpr (present<R>) residual = load<P::N>(residual_row + column, left);
    }

    DEVICE Floats<P::N> get(float multiplier) const {
        Floats<P::N> sum = widen(x);
        UNROLL for (int i = 0; i < P::N; i++) {
            if constexpr (present<R>) sum.v[i] = fmaf(sum.v[i], multiplier, widen(residual).v[i]);
            else sum.v[i] *= multiplier;
        }
        return sum;
    }
};

template <class P, class W> DEVICE Floats<P::N> weighted(Floats<P::N> x, const RmsNormInputs& in, i64 column, i64 left) {
    if constexpr (present<W>) {
        const Floats<P::N> weight = load_floats<P::N>((const W*)in.weight + column, left);
        UNROLL for (int i = 0; i < P::N; i++) x.v[i] *= weight.v[i] + in.weight_offset;
    }
    return x;
}

struct RmsNormForwardArguments { RmsNormInputs in; Rows y, sum; };

template <int N, int LANES, int HELD, class X, class R, class W, class Y, class SUM>
DEVICE void rmsnorm_forward(const RmsNormForwardArguments& a) {
    using P = RowPlan<N, LANES, HELD>;
    const RmsNormInputs& in = a.in;
    FOR_EACH_BLOCK(group, ceil_div<i64>(in.extent.rows, P::ROWS)) {
        // Threads past the last row see an empty one, and still take part in the reductions.
        const i64 row = group * P::ROWS + thread() / LANES, width = row < in.extent.rows ? in.extent.width : 0;
        const X* x = in.x.row<X>(row);
        const R* residual = in.residual.row<R>(row);
        StoredSum<P, X, R> held[P::SLOTS];
        if constexpr (HELD > 0) P::each(width, [&](int slot, auto column, auto left) { held[slot].fetch(x, residual, column, left); });
        const auto each_sum = [&](auto body) {
            P::each(width, [&](int slot, auto column, auto left) {
                if constexpr (HELD == 0) held[0].fetch(x, residual, column, left);
                body(held[slot].get(in.multiplier), column, left);
            });
        };
        const auto mean_square = [&](float scale) {
            float total = 0;
            each_sum([&](const Floats<N>& sum, auto, auto) {
                float squares = 0;
                UNROLL for (int i = 0; i < N; i++) squares += (sum.v[i] * scale) * (sum.v[i] * scale);
                total += squares;
            });
            return sum_over<LANES>(total) / in.extent.width + in.eps * scale * scale;
        };

        // Squares that leave f32's range are summed again, scaled by a power of two. A reduction needs its whole wave,
        // and a block has only one row if that spans waves.
        static_assert(LANES <= WAVE || P::ROWS == 1, "rows that span waves must agree about barriers");
        float square = mean_square(1);
        const float scale = width == 0 ? 1 : square > LARGEST ? 0x1p-80f : square < 1e-30f ? 0x1p80f : 1;
        if (ballot(scale != 1)) square = mean_square(scale);
        const float rstd = scale * rsqrtf(square);

        if (in.rstd && width > 0 && thread() % LANES == 0) in.rstd[row] = rstd;
        Y* y = a.y.row<Y>(row);
        SUM* sum_row = a.sum.row<SUM>(row);
        each_sum([&](Floats<N> sum, auto column, auto left) {
            if constexpr (present<SUM>) store_floats(sum_row + column, sum, left);
            UNROLL for (int i = 0; i < N; i++) sum.v[i] *= rstd;
            store_floats(y + column, weighted<P, W>(sum, in, column, left), left);
        });
    }
}

struct RmsNormBackwardArguments {
    RmsNormInputs in;
    Rows dy, dsum, dx, dresidual;
    float* dweight_parts;
};

template <int N, int LANES, int HELD, class X, class R, class W, class DY, class DSUM, class DX, class DR>
DEVICE void rmsnorm_backward(const RmsNormBackwardArguments& a) {
    using P = RowPlan<N, LANES, HELD>;
    const RmsNormInputs& in = a.in;
    float* dweight_part = a.dweight_parts + ((i64)blockIdx.x * P::ROWS + thread() / LANES) * in.extent.width;
    Floats<N> dweight[P::SLOTS] = {};

    FOR_EACH_BLOCK(group, ceil_div<i64>(in.extent.rows, P::ROWS)) {
        const i64 row = group * P::ROWS + thread() / LANES, width = row < in.extent.rows ? in.extent.width : 0;
        const X* x = in.x.row<X>(row);
        const R* residual = in.residual.row<R>(row);
        const DY* dy_row = a.dy.row<DY>(row);
        const DSUM* dsum_row = a.dsum.row<DSUM>(row);
        struct { StoredSum<P, X, R> sum; Pack<DY, N> dy; Pack<DSUM, N> dsum; } held[P::SLOTS];
        const auto fetch = [&](int slot, auto column, auto left) {
            held[slot].sum.fetch(x, residual, column, left);
            held[slot].dy = load<N>(dy_row + column, left);
            if constexpr (present<DSUM>) held[slot].dsum = load<N>(dsum_row + column, left);
        };
        if constexpr (HELD > 0) P::each(width, fetch);
        const float rstd = width > 0 ? in.rstd[row] : 0;
        const auto each_normed = [&](auto body) {
            P::each(width, [&](int slot, auto column, auto left) {
                if constexpr (HELD == 0) fetch(0, column, left);
                Floats<N> normed = held[slot].sum.get(in.x_multiplier);
                UNROLL for (int i = 0; i < N; i++) normed.v[i] *= rstd;
                body(slot, column, left, normed, weighted<P, W>(widen(held[slot].dy), in, column, left));
            });
        };

        float dot = 0;
        each_normed([&](int slot, auto column, auto left, const Floats<N>& normed, const Floats<N>& g) {
            if constexpr (HELD == 0) dweight[0] = {};
            UNROLL for (int i = 0; i < N; i++) {
                dot += g.v[i] * normed.v[i];
                dweight[slot].v[i] += widen(held[slot].dy).v[i] * normed.v[i];
            }
            if (HELD == 0 && a.dweight_parts) store_floats(dweight_part + column, dweight[0], left, group != blockIdx.x);
        });
        const float mean = sum_over<LANES>(dot) / in.extent.width;

        DX* dx = a.dx.row<DX>(row);
        DR* dresidual = a.dresidual.row<DR>(row);
        each_normed([&](int slot, auto column, auto left, const Floats<N>& normed, Floats<N> g) {
            UNROLL for (int i = 0; i < N; i++) {
                g.v[i] = rstd * (g.v[i] - normed.v[i] * mean);
                if constexpr (present<DSUM>) g.v[i] += widen(held[slot].dsum).v[i];
            }
            if constexpr (present<DR>) store_floats(dresidual + column, g, left);
            UNROLL for (int i = 0; i < N; i++) g.v[i] *= in.multiplier;
            store_floats(dx + column, g, left);
        });
    }
    if (HELD > 0 && present<W> && a.dweight_parts) {
        P::each(in.extent.width, [&](int slot, auto column, auto left) { store_floats(dweight_part + column, dweight[slot], left); });
    }
}

}  // namespace xma

#include "entry.cuh"
