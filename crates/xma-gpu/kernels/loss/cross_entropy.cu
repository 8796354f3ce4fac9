// Cross entropy of stored logits. loss.cuh has the formulas.
#include "loss/loss.cuh"

namespace xma {

// Sets the losses, and the statistics or dx. dx may be x itself: the label's logit has reached the reduction before
// anything is written, and each thread writes only what it has read.
template <int N, int LANES, int HELD, bool FITS, int KIND, class X, class DX>
KERNEL void loss_rows(const LossArguments& a, RowScratch& scratch) {
    using R = Row<N, LANES, HELD, FITS>;
    const Logits& logits = a.logits;
    const float share = 1.0f / a.extent.width;
    R::template for_each<X>(a.extent, a.x, scratch, [&](const R& row) {
        const X* x = a.x.row<X>(row.index);
        Pack<X, N> held[HELD];
        const auto fetch = [&](int slot, auto at) { held[slot] = at.load(x); };
        // The label's logit takes two dependent loads, so the row is not kept waiting for it.
        if constexpr (FITS) row.each(0, fetch);
        const Label label = Label::of<KIND, X>(a, row.index);

        Exponentials rest = {-LARGEST, 0};
        float mean = 0;
        if (label.valid) {
            row.sweep(false, fetch, [&](int slot, auto at) {
                Floats<N> u = logits.u<KIND>(held[slot], at);
                if (a.smoothing > 0) {
                    UNROLL
                    for (int i = 0; i < N; i++) {
                        if (at.has(i)) mean += u.v[i] * share;
                    }
                }
                if (const int place = label.place<N>(at.column); place >= 0) {
                    UNROLL
                    for (int i = 0; i < N; i++) {
                        if (i == place) u.v[i] = -infinity();
                    }
                }
                logits.add(rest, u);
            });
        }
        const float top = fmaxf(rest.largest, label.chosen);
        rest = row.reduce(Exponentials{top, rest.sum * logits.term(rest.largest, top)}, logits.merger());
        if (a.smoothing > 0) mean = row.sum(mean);

        if (row.leads()) {
            write_loss(a, row.index, label, rest, mean);
            if constexpr (!present<DX>) a.statistics[row.index] = rest;
        }
        if constexpr (present<DX>) {
            const Slope slope(a, row.index, label, rest);
            DX* dx = a.dx.row<DX>(row.index);
            row.sweep(false, fetch, [&](int slot, auto at) {
                at.store(dx, slope.at<KIND>(logits, widen(held[slot]), label, at.column));
            });
        }
    });
}

// Sets dx from the statistics. There is no reduction, so each part of a row goes to a block of its own.
template <int N, int LANES, int HELD, bool FITS, int KIND, class X, class DX>
KERNEL void loss_gradient(const LossArguments& a) {
    using R = Row<N, LANES, HELD, FITS>;
    const i64 parts = ceil_div<i64>(a.extent.width + (REGULAR ? 0 : N - 1), HELD * R::STEP);
    FOR_EACH_BLOCK(item, ceil_div<i64>(a.extent.rows, R::ROWS) * parts) {
        const i64 group = divide(item, parts);
        const i64 index = group * R::ROWS + thread() / LANES;
        const i64 start = (item - group * parts) * HELD * R::STEP;
        if (index >= a.extent.rows) continue;
        const X* x = a.x.row<X>(index);
        DX* dx = a.dx.row<DX>(index);
        const R row = {index, a.extent.width, REGULAR ? 0 : (i64)((u64)x / sizeof(X) % N)};
        Pack<X, N> held[HELD];
        row.each(start, [&](int slot, auto at) { held[slot] = at.load(x); });
        const Label label = Label::of<KIND, X>(a, index);
        if (label.live && !label.valid && start == 0 && row.leads()) a.fault.raise();
        const Slope slope(a, index, label, a.statistics[index]);
        row.each(start, [&](int slot, auto at) {
            at.store(dx, slope.at<KIND>(a.logits, widen(held[slot]), label, at.column));
        });
    }
}

struct LossReduceArguments {
    const float* losses;
    Indices labels;
    i64 rows;
    signed64 ignore_index;
    i64 mean;
    float *loss, *weight;
};

// One block. Sets weight to 1, or to 1 / the labels that count, and loss = weight · Σ losses.
template <class SUM = double> KERNEL void loss_reduce(const LossReduceArguments& a, ReductionScratch& scratch) {
    SUM total = 0;
    SUM counted = 0;
    UNROLL_BY(4)
    for (i64 row = thread(); row < a.rows; row += THREADS) {
        total += a.losses[row];
        counted += a.labels[row] != a.ignore_index;
    }
    total = sum_over<THREADS>(total, &scratch);
    counted = sum_over<THREADS>(counted, &scratch);
    const SUM weight = a.mean ? 1 / greater<SUM>(counted, 1) : 1;
    if (thread() == 0) {
        *a.loss = total * weight;
        *a.weight = weight;
    }
}

}  // namespace xma

#include "platform/entry.cuh"
