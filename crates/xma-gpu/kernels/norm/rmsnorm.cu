// RMS norm, gated or not, and layer norm. With a = activation(gate), in each group of a row:
//
//   sum = x · multiplier + residual
//   v   = sum,  times a if GATE_FIRST,  less its mean if CENTERED
//   n   = v · rstd,  where rstd = 1 / √(mean(v²) + eps)
//   y   = n · (weight + weight_offset) + bias,  times a if the gate comes last
//
// Let e be dy, times a if the gate comes last, and g = e · (weight + weight_offset). Backward sets
//
//   dv        = rstd · (g − n · mean(g · n)),  less its mean if CENTERED
//   dresidual = dv + dsum,  or dv · a if GATE_FIRST
//   dx        = multiplier · dresidual
//
// and leaves each block's shares of dweight = Σ e · n and dbias = Σ e in their parts.
#include "norm/rmsnorm.cuh"

namespace xma {

struct RmsNormForwardArguments {
    RmsNormInputs inputs;
    Rows y, sum;
};

template <int N, int LANES, int HELD, bool FITS, int OPTIONS, class X, class SECOND, class W, class Y, class SUM>
KERNEL void rmsnorm_forward(const RmsNormForwardArguments& a, RowScratch& scratch) {
    using R = Row<N, LANES, HELD, FITS>;
    using O = Options<OPTIONS, SECOND>;
    using RESIDUAL = typename O::Residual;
    using Z = typename O::Gate;
    using BIAS = typename O::Bias;
    const RmsNormInputs& in = a.inputs;
    const Group<O::GROUPED> group = {in};
    const auto one_row = [&](const R& row) {
        const X* x = group.template row<X>(in.x, row.index);
        const RESIDUAL* residual = group.template row<RESIDUAL>(in.residual, row.index);
        const Z* gate = group.template row<Z, false>(in.gate, row.index);
        Stored<N, X, RESIDUAL, Z> held[HELD];
        Floats<N> gated[HELD];
        Affine<W, BIAS, N, HELD, FITS && HELD <= (is_light<W, BIAS, X> ? 4 : 2)> affine = {in, group.start};
        const auto fetch = [&](int slot, auto at) {
            held[slot].fetch(at, x, residual, gate);
            affine.fetch(slot, at);
        };
        const auto sweep = [&](bool first, auto body) {
            row.sweep(first, fetch, [&](int slot, auto at) {
                const Floats<N> sum = held[slot].sum(in.multiplier);
                if constexpr (O::GATE_FIRST) {
                    // Kept, since the activation costs more than all the rest.
                    if (first || !FITS)
                        gated[slot] = times(sum, gates_of<O::ACTIVATION>(widen(held[slot].gate)).values);
                    body(slot, at, gated[slot]);
                } else {
                    body(slot, at, sum);
                }
            });
        };

        float mean = 0;
        if constexpr (O::CENTERED) mean = mean_of(row, in.extent.width, sweep);
        const auto mean_square = [&](bool first, float scale) {
            float total = 0;
            sweep(first, [&](int, auto at, const Floats<N>& values) {
                const Floats<N> v = centered<O::CENTERED>(values, mean, at);
                float squares = 0;
                UNROLL
                for (int i = 0; i < N; i++) {
                    squares += (v.v[i] * scale) * (v.v[i] * scale);
                }
                total += squares;
            });
            return row.sum(total) / in.extent.width + in.eps * scale * scale;
        };

        // Squares that leave f32's range are summed again, scaled by a power of two. A reduction needs its whole warp.
        float square = mean_square(!O::CENTERED, 1);
        const float scale = row.width == 0 ? 1 : square > LARGEST ? 0x1p-80f : square < 1e-30f ? 0x1p80f : 1;
        if (ballot(scale != 1)) square = mean_square(false, scale);
        const float rstd = scale * rsqrtf(square);

        if (in.rstd && row.leads()) group.rstd(row.index) = rstd;
        Y* y = group.template row<Y>(a.y, row.index);
        SUM* sum = group.template row<SUM>(a.sum, row.index);
        sweep(false, [&](int slot, auto at, const Floats<N>& values) {
            if constexpr (present<SUM>) at.store(sum, values);
            const Floats<N> v = centered<O::CENTERED>(values, mean, at);
            Floats<N> out = affine.apply(floats<N>([&](int i) { return v.v[i] * rstd; }), slot, at);
            if constexpr (present<Z> && !O::GATE_FIRST)
                out = times(out, gates_of<O::ACTIVATION>(widen(held[slot].gate)).values);
            at.store(y, out);
        });
    };
    let_later_kernels_start();
    await_earlier_kernels();
    R::template for_each<X>(in.extent, group.template of<X>(in.x), scratch, one_row, group.launched);
}

struct RmsNormBackwardArguments {
    RmsNormInputs inputs;
    // The rows of dgate may be as uneven as the gate's.
    Rows dy, dsum, dx, dresidual, dgate;
    // [blocks or clusters for each group, groups · width]
    float* dweight_parts;
    float* dbias_parts;
};

template <int N, int LANES, int HELD> union RmsNormBackwardShared {
    RowScratch scratch;
    // At the end, if the block takes several rows at once: each thread's share of dweight, and then of dbias.
    Floats<N> shares[LANES < THREADS ? HELD * THREADS : 1];
};

// Σ g · n, and Σ g if CENTERED, in one reduction.
template <bool CENTERED, class R> DEVICE Floats<2> sums_over(const R& row, Floats<2> sums) {
    if constexpr (CENTERED) {
        return row.reduce(sums, [](Floats<2> a, Floats<2> b) { return Floats<2>{a.v[0] + b.v[0], a.v[1] + b.v[1]}; });
    } else {
        return {row.sum(sums.v[0]), 0};
    }
}

template <int N, int LANES, int HELD, bool FITS, int OPTIONS, class X, class SECOND, class W, class DY, class DSUM,
          class DX, class DR>
KERNEL void rmsnorm_backward(const RmsNormBackwardArguments& a, RmsNormBackwardShared<N, LANES, HELD>& shared) {
    using R = Row<N, LANES, HELD, FITS>;
    using O = Options<OPTIONS, SECOND>;
    using RESIDUAL = typename O::Residual;
    using Z = typename O::Gate;
    using BIAS = typename O::Bias;
    constexpr bool GATE_LAST = present<Z> && !O::GATE_FIRST;
    let_later_kernels_start();
    await_earlier_kernels();
    const RmsNormInputs& in = a.inputs;
    const Group<O::GROUPED> group = {in};
    const R all_columns = {0, (typename R::Index)in.extent.width, 0};
    ColumnSums<R, present<W>> dweight(all_columns, group.part(a.dweight_parts));
    ColumnSums<R, present<BIAS>> dbias(all_columns, group.part(a.dbias_parts));
    constexpr bool HAS_ROOM = R::ROWS > 1 || (is_light<W, BIAS, X> && HELD <= 2 && THREADS < 512 && CLUSTER == 1);
    Affine<W, BIAS, N, HELD, FITS && HAS_ROOM> affine = {in, group.start};
    all_columns.each(0, [&](int slot, auto at) { affine.fetch(slot, at); });

    const auto one_row = [&](const R& row) {
        const X* x = group.template row<X>(in.x, row.index);
        const RESIDUAL* residual = group.template row<RESIDUAL>(in.residual, row.index);
        const Z* gate = group.template row<Z, false>(in.gate, row.index);
        const DY* dy = group.template row<DY>(a.dy, row.index);
        const DSUM* dsum = group.template row<DSUM>(a.dsum, row.index);
        struct {
            Stored<N, X, RESIDUAL, Z> inputs;
            Pack<DY, N> dy;
            Pack<DSUM, N> dsum;
            Gates<N> gates;
        } held[HELD];
        const auto fetch = [&](int slot, auto at) {
            held[slot].inputs.fetch(at, x, residual, gate);
            held[slot].dy = at.load(dy);
            if constexpr (present<DSUM>) held[slot].dsum = at.load(dsum);
        };
        const float rstd = row.width > 0 ? group.rstd(row.index) : 0;
        const auto sweep_values = [&](bool first, auto body) {
            row.sweep(first, fetch, [&](int slot, auto at) {
                if constexpr (present<Z>) {
                    if (first || !FITS) held[slot].gates = gates_of<O::ACTIVATION>(widen(held[slot].inputs.gate));
                }
                const Floats<N> sum = held[slot].inputs.sum(in.x_multiplier);
                body(slot, at, O::GATE_FIRST ? times(sum, held[slot].gates.values) : sum);
            });
        };
        float mean = 0;
        if constexpr (O::CENTERED) mean = mean_of(row, in.extent.width, sweep_values);
        // Calls body(slot, piece, n, e).
        const auto sweep = [&](bool first, auto body) {
            sweep_values(first, [&](int slot, auto at, const Floats<N>& values) {
                const Floats<N> v = centered<O::CENTERED>(values, mean, at);
                const Floats<N> e = widen(held[slot].dy);
                const Floats<N> n = floats<N>([&](int i) { return v.v[i] * rstd; });
                body(slot, at, n, GATE_LAST ? times(e, held[slot].gates.values) : e);
            });
        };
        Z* dgate = group.template row<Z, false>(a.dgate, row.index);
        // `gated` is what the gate multiplies, and `gradient` is that of the product.
        const auto set_dgate = [&](int slot, auto at, const Floats<N>& gated, const Floats<N>& gradient) {
            if constexpr (present<Z>) {
                if (a.dgate.address) at.store(dgate, times(times(gradient, held[slot].gates.slopes), gated));
            }
        };

        Floats<2> sums = {};
        sweep(!O::CENTERED, [&](int slot, auto at, const Floats<N>& n, const Floats<N>& e) {
            const Floats<N> g = affine.weighted(e, slot, at);
            UNROLL
            for (int i = 0; i < N; i++) {
                sums.v[0] += g.v[i] * n.v[i];
                sums.v[1] += g.v[i];
            }
            dweight.add(slot, at, times(e, n));
            dbias.add(slot, at, e);
            if constexpr (GATE_LAST) set_dgate(slot, at, affine.apply(n, slot, at), widen(held[slot].dy));
        });
        sums = sums_over<O::CENTERED>(row, sums);
        const float along = sums.v[0] / in.extent.width;
        const float mean_g = O::CENTERED ? sums.v[1] / in.extent.width : 0;

        DX* dx = group.template row<DX>(a.dx, row.index);
        DR* dresidual = group.template row<DR>(a.dresidual, row.index);
        sweep(false, [&](int slot, auto at, const Floats<N>& n, const Floats<N>& e) {
            const Floats<N> g = centered<O::CENTERED>(affine.weighted(e, slot, at), mean_g, at);
            Floats<N> gradient = floats<N>([&](int i) { return rstd * (g.v[i] - n.v[i] * along); });
            if constexpr (O::GATE_FIRST) {
                set_dgate(slot, at, held[slot].inputs.sum(in.x_multiplier), gradient);
                gradient = times(gradient, held[slot].gates.values);
            }
            if constexpr (present<DSUM>) {
                gradient = floats<N>([&](int i) { return gradient.v[i] + widen(held[slot].dsum).v[i]; });
            }
            if constexpr (present<DR>) at.store(dresidual, gradient);
            at.store(dx, floats<N>([&](int i) { return gradient.v[i] * in.multiplier; }));
        });
    };
    // A thread keeps its columns from row to row, so packs are not aligned to each row.
    R::template for_each<none>(in.extent, in.x, shared.scratch, one_row, group.launched);
    dweight.finish(shared.shares);
    dbias.finish(shared.shares);
}

}  // namespace xma

#include "platform/entry.cuh"
