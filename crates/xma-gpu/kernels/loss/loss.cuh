// z = softcap · tanh(x · multiplier / softcap), or x · multiplier;  lse = log Σ exp z
// loss = lse − (1 − smoothing) · z[label] − smoothing · mean(z) + z_loss · lse²
// dx = outer · ∂z/∂x · (softmax(z) · (1 + 2 · z_loss · lse) − target)
//
// The label's term is kept apart from the `rest` of the sum, so that a confident row's loss and gradient do not cancel.
#pragma once
#include "loss/logits.cuh"

namespace xma {

struct LossArguments {
    Extent extent;
    Rows x, dx;
    Indices labels;
    signed64 ignore_index;
    FaultFlag fault;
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
        const bool live = index != a.ignore_index;
        const bool valid = live && index >= 0 && index < a.extent.width;
        return {index, live, valid, valid ? a.logits.u<KIND>(widen(a.x.row<X>(row)[index])) : 0};
    }

    // Its place in a pack, or -1.
    template <int N> DEVICE int place(i64 column) const { return (u64)(index - column) < N ? index - column : -1; }
};

// What a row's gradient needs besides its logits.
// `spread` and `label_part` are times the sum, which `outer` divides out.
struct Slope {
    float largest, pull, outer, spread, label_part;

    DEVICE Slope(const LossArguments& a, i64 row, const Label& label, Exponentials rest) {
        const float total = rest.sum + a.logits.term(label.chosen, rest.largest);
        largest = rest.largest;
        pull = a.z_loss != 0 ? 2 * a.z_loss * (largest * a.logits.scale + logf(total)) : 0;
        outer = (a.dloss ? a.dloss[row * a.dloss_stride] : 1) * (a.weight ? *a.weight : 1) * a.gradient_scale *
                a.logits.multiplier / total;
        spread = a.smoothing / a.extent.width * total;
        label_part = a.smoothing * total - rest.sum - spread;
    }

    template <int KIND, int N>
    DEVICE Floats<N> at(const Logits& logits, Floats<N> x, const Label& label, i64 column) const {
        const int place = label.place<N>(column);
        if (KIND != CAPPED && place < 0 && spread == 0 && label.valid) {
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] = logits.term(logits.u<KIND>(x.v[i]), largest) * ((1 + pull) * outer);
            }
            return x;
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            const float logit = x.v[i];
            const float term = logits.term(logits.u<KIND>(logit), largest);
            float inner = i == place ? fmaf(term, pull, label_part) : fmaf(term, 1 + pull, -spread);
            if constexpr (KIND == CAPPED) inner *= logits.slope_of_cap(logit);
            x.v[i] = logit == -infinity() ? 0 : inner * outer;
        }
        if (!label.valid) {
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] = label.live ? not_a_number() : 0;
            }
        }
        return x;
    }
};

// `mean` is that of u.
DEVICE void write_loss(const LossArguments& a, i64 row, const Label& label, Exponentials rest, float mean) {
    const Logits& logits = a.logits;
    const float log_sum = log1pf(rest.sum + (logits.term(label.chosen, rest.largest) - 1));
    const float lse = rest.largest * logits.scale + log_sum;
    float loss = log_sum + (1 - a.smoothing) * logits.scale * (rest.largest - label.chosen);
    if (a.smoothing > 0) loss += a.smoothing * logits.scale * (rest.largest - mean);
    if (a.z_loss != 0) loss += a.z_loss * lse * lse;
    if (label.live && !label.valid) a.fault.raise();
    a.losses[row] = label.valid ? loss : label.live ? not_a_number() : 0;
}

}  // namespace xma
