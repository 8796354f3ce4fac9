// z = softcap · tanh(x · multiplier / softcap), or x · multiplier;  lse = log Σ exp z
// loss = lse − (1 − smoothing) · z[label] − smoothing · mean(z) + z_loss · lse²
// dx = outer · ∂z/∂x · (softmax(z) · (1 + 2 · z_loss · lse) − target)
//
// The label's term is kept apart from the `rest` of the sum, so that a confident row's loss and gradient do not cancel.
#include "logits.cuh"

namespace xma {

struct LossArguments {
    Extent extent;
    Rows x, dx;
    Indices labels;
    i64 ignore_index;
    Fault fault;
    // For each row: the largest u and the rest of the sum, if they are saved; the loss; and a factor of dx, if any.
    Exponentials* statistics;
    float* losses;
    const float* dloss;
    i64 dloss_stride;
    // Two more factors of dx, of which the first may be absent.
    const float* weight;
    float gradient_scale, smoothing, z_loss;
    Logits logits;
};

struct Label {
    i64 index;
    bool live, valid;
    // Its u.
    float chosen;

    template <int KIND, class X> static DEVICE Label of(const LossArguments& a, i64 row) {
        const i64 index = row < a.extent.rows ? a.labels[row] : a.ignore_index;
        const bool live = index != a.ignore_index, valid = live && index >= 0 && index < a.extent.width;
        return {index, live, valid, valid ? a.logits.u<KIND>(widen(a.x.row<X>(row)[index])) : 0};
    }

    // Its place in a pack, or -1.
    template <int N> DEVICE int place(i64 column) const { return (u64)(index - column) < N ? index - column : -1; }
};

// What a row's gradient needs besides its logits. `spread` and `label_part` are times the sum, which `outer` divides out.
struct Slope {
    float largest, pull, outer, spread, label_part;

    DEVICE Slope(const LossArguments& a, i64 row, const Label& label, Exponentials rest) {
        const float total = rest.sum + a.logits.term(label.chosen, rest.largest);
        largest = rest.largest;
        pull = a.z_loss != 0 ? 2 * a.z_loss * (largest * a.logits.scale + logf(total)) : 0;
        outer = (a.dloss ? a.dloss[row * a.dloss_stride] : 1) * (a.weight ? *a.weight : 1) * a.gradient_scale * a.logits.multiplier / total;
        spread = a.smoothing / a.extent.width * total, label_part = a.smoothing * total - rest.sum - spread;
    }

    template <int KIND, int N> DEVICE Floats<N> at(const Logits& logits, Floats<N> x, const Label& label, i64 column) const {
        const int place = label.place<N>(column);
        if (KIND != CAPPED && place < 0 && spread == 0 && label.valid) {
            UNROLL for (int i = 0; i < N; i++) x.v[i] = logits.term(logits.u<KIND>(x.v[i]), largest) * ((1 + pull) * outer);
            return x;
        }
        UNROLL for (int i = 0; i < N; i++) {
            const float logit = x.v[i], term = logits.term(logits.u<KIND>(logit), largest);
            float inner = i == place ? fmaf(term, pull, label_part) : fmaf(term, 1 + pull, -spread);
            if constexpr (KIND == CAPPED) {
                const float small = fast_exp2(-2 * LOG2_E * fabsf(logit * logits.gain)), large = fast_reciprocal(1 + small);
                inner *= 4 * small * large * large;
            }
            x.v[i] = logit == -infinity() ? 0 : inner * outer;
        }
        if (!label.valid) UNROLL for (int i = 0; i < N; i++) x.v[i] = label.live ? not_a_number() : 0;
        return x;
    }
};

// Sets the losses, and the statistics or dx. dx may be x itself: the label's logit has reached the reduction before
// anything is written, and each thread writes only what it has read.
template <int N, int LANES, int HELD, bool FITS, int KIND, class X, class DX> DEVICE void loss_rows(const LossArguments& a) {
    using R = Row<N, LANES, HELD, FITS>;
    const Logits& logits = a.logits;
    const float share = 1.0f / a.extent.width;
    R::template for_each<X>(a.extent, a.x, [&](const R& row) {
        const X* x = a.x.row<X>(row.index);
        Pack<X, N> held[HELD];
        const auto fetch = [&](int slot, auto at) { held[slot] = at.load(x); };
        // The label's logit takes two loads in turn, so the row is not kept waiting for it.
        if constexpr (FITS) row.each(0, fetch);
        const Label label = Label::of<KIND, X>(a, row.index);

        Exponentials rest = {-LARGEST, 0};
        float mean = 0;
        if (label.valid) row.sweep(false, fetch, [&](int slot, auto at) {
            Floats<N> u = logits.u<KIND>(held[slot], at);
            if (a.smoothing > 0) UNROLL for (int i = 0; i < N; i++) if (at.has(i)) mean += u.v[i] * share;
            if (const int place = label.place<N>(at.column); place >= 0) UNROLL for (int i = 0; i < N; i++) if (i == place) u.v[i] = -infinity();
            logits.add(rest, u);
        });
        const float top = fmaxf(rest.largest, label.chosen);
        rest = row.reduce(Exponentials{top, rest.sum * logits.term(rest.largest, top)}, logits.merger());
        if (a.smoothing > 0) mean = row.sum(mean);

        if (row.leads()) {
            const float log_sum = log1pf(rest.sum + (logits.term(label.chosen, rest.largest) - 1)), lse = rest.largest * logits.scale + log_sum;
            float loss = log_sum + (1 - a.smoothing) * logits.scale * (rest.largest - label.chosen);
            if (a.smoothing > 0) loss += a.smoothing * logits.scale * (rest.largest - mean);
            if (a.z_loss != 0) loss += a.z_loss * lse * lse;
            if (label.live && !label.valid) a.fault.raise();
            a.losses[row.index] = label.valid ? loss : label.live ? not_a_number() : 0;
            if constexpr (!present<DX>) a.statistics[row.index] = rest;
        }
        if constexpr (present<DX>) {
            const Slope slope(a, row.index, label, rest);
            DX* dx = a.dx.row<DX>(row.index);
            row.sweep(false, fetch, [&](int slot, auto at) { at.store(dx, slope.at<KIND>(logits, widen(held[slot]), label, at.column)); });
        }
    });
}

// Sets dx from the statistics. There is no reduction, so each part of a row goes to a block of its own.
template <int N, int LANES, int HELD, bool FITS, int KIND, class X, class DX> DEVICE void loss_gradient(const LossArguments& a) {
    using R = Row<N, LANES, HELD, FITS>;
    const i64 parts = ceil_div<i64>(a.extent.width + (REGULAR ? 0 : N - 1), HELD * R::STEP);
    FOR_EACH_BLOCK(item, ceil_div<i64>(a.extent.rows, R::ROWS) * parts) {
        const i64 group = divide(item, parts), index = group * R::ROWS + thread() / LANES, start = (item - group * parts) * HELD * R::STEP;
        if (index >= a.extent.rows) continue;
        const X* x = a.x.row<X>(index);
        DX* dx = a.dx.row<DX>(index);
        const R row = {index, a.extent.width, REGULAR ? 0 : (i64)((u64)x / sizeof(X) % N)};
        Pack<X, N> held[HELD];
        row.each(start, [&](int slot, auto at) { held[slot] = at.load(x); });
        const Label label = Label::of<KIND, X>(a, index);
        if (label.live && !label.valid && start == 0 && row.leads()) a.fault.raise();
        const Slope slope(a, index, label, a.statistics[index]);
        row.each(start, [&](int slot, auto at) { at.store(dx, slope.at<KIND>(a.logits, widen(held[slot]), label, at.column)); });
    }
}

struct LossReduceArguments {
    const float* losses;
    Indices labels;
    i64 rows, ignore_index, mean;
    float *loss, *weight;
};

// One block. Sets weight to 1, or to 1 / the labels that count, and loss = weight · Σ losses.
template <class SUM = double> DEVICE void loss_reduce(const LossReduceArguments& a) {
    SUM total = 0, counted = 0;
    _Pragma("unroll 4") for (i64 row = thread(); row < a.rows; row += THREADS) {
        total += a.losses[row];
        counted += a.labels[row] != a.ignore_index;
    }
    total = sum_over<THREADS>(total), counted = sum_over<THREADS>(counted);
    const SUM weight = a.mean ? 1 / greater<SUM>(counted, 1) : 1;
    if (thread() == 0) *a.loss = total * weight, *a.weight = weight;
}

}  // namespace xma

#include "entry.cuh"
