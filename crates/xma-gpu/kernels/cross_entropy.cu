// z = softcap · tanh(x · multiplier / softcap), or x · multiplier;  lse = log Σ exp z
// loss = lse − (1 − smoothing) · z[label] − smoothing · mean(z) + z_loss · lse²
//
// z is kept as scale · u, and the largest u is subtracted before scaling, so that nothing overflows on the way. The
// label's term is kept apart from the `rest` of the sum, so that a confident row's loss and gradient do not cancel.
#include "memory.cuh"
#include "reduce.cuh"

namespace xma {

struct LossInputs {
    Extent extent;
    Rows x;
    Indices labels;
    i64 ignore_index;
    Fault fault;
    // The largest u and the rest of the sum, for each row.
    float* statistics;
    // u = x · gain, or softcap · tanh(x · gain).
    float gain, softcap, scale;
    float multiplier, smoothing, z_loss;

    template <bool CAPPED> DEVICE float u(float logit) const {
        return logit == -infinity() ? logit : CAPPED ? softcap * tanhf(logit * gain) : logit * gain;
    }
    DEVICE float term(float u, float largest) const { return fast_exp2((u - largest) * (scale * LOG2_E)); }
};

// Packs are laid over a row from the aligned address before it, so that rows of odd width are read as vectors too.
template <int N, class X> DEVICE int skew(const X* row) { return (u64)row / sizeof(X) % N; }

struct LossRowsArguments { LossInputs in; float* losses; };

// LANES threads share a row, which is read once. Sets the losses and the statistics.
template <int N, int LANES, bool CAPPED, class X> DEVICE void loss_rows(const LossRowsArguments& a) {
    constexpr int ROWS = THREADS / LANES, AHEAD = 2;
    const LossInputs& in = a.in;
    const float share = 1.0f / in.extent.width;
    FOR_EACH_BLOCK(group, ceil_div<i64>(in.extent.rows, ROWS)) {
        const i64 row = group * ROWS + thread() / LANES, label = row < in.extent.rows ? in.labels[row] : in.ignore_index;
        const bool live = label != in.ignore_index, valid = live && label >= 0 && label < in.extent.width;
        const i64 width = valid ? in.extent.width : 0;
        const X* x = in.x.row<X>(row);

        float largest = -LARGEST, rest = 0, mean = 0;
        for (i64 first = thread() % LANES * N - skew<N>(x); first < width; first += AHEAD * LANES * N) {
            Pack<X, N> stored[AHEAD];
            UNROLL for (int j = 0; j < AHEAD; j++) {
                const i64 column = first + j * LANES * N;
                stored[j] = load<N>(x + column, width - column, column < 0 ? -column : 0);
            }
            UNROLL for (int j = 0; j < AHEAD; j++) {
                const i64 column = first + j * LANES * N;
                Floats<N> u = widen(stored[j]);
                UNROLL for (int i = 0; i < N; i++) u.v[i] = in.u<CAPPED>(u.v[i]);
                // What was not loaded is 0 here.
                if (in.smoothing > 0) UNROLL for (int i = 0; i < N; i++) mean += u.v[i] * share;
                if (column < 0 || column + N > width || (u64)(label - column) < N) {
                    UNROLL for (int i = 0; i < N; i++) if (column + i < 0 || column + i >= width || column + i == label) u.v[i] = -infinity();
                }
                float next = largest, terms = 0;
                UNROLL for (int i = 0; i < N; i++) next = fmaxf(next, u.v[i]);
                UNROLL for (int i = 0; i < N; i++) terms += in.term(u.v[i], next);
                rest = rest * in.term(largest, next) + terms;
                largest = next;
            }
        }

        const float chosen = valid ? in.u<CAPPED>(widen(x[label])) : 0, top = fmaxf(max_over<LANES>(largest), chosen);
        rest = sum_over<LANES>(rest * in.term(largest, top));
        if (in.smoothing > 0) mean = sum_over<LANES>(mean);
        if (row >= in.extent.rows || thread() % LANES != 0) continue;

        const float log_sum = log1pf(rest + (in.term(chosen, top) - 1)), lse = top * in.scale + log_sum;
        float loss = log_sum + (1 - in.smoothing) * in.scale * (top - chosen);
        if (in.smoothing > 0) loss += in.smoothing * in.scale * (top - mean);
        if (in.z_loss != 0) loss += in.z_loss * lse * lse;
        if (live && !valid) in.fault.raise();
        a.losses[row] = valid ? loss : live ? not_a_number() : 0;
        in.statistics[2 * row] = top, in.statistics[2 * row + 1] = rest;
    }
}

struct LossGradientArguments {
    LossInputs in;
    Rows dx;
    const float *dloss, *weight;
    i64 dloss_stride;
};

// Sets dx = dloss · weight · ∂z/∂x · (softmax(z) · (1 + 2 · z_loss · lse) − target). LANES threads take a strip of a row.
template <int N, int LANES, int PACKS, bool CAPPED, class X, class DX> DEVICE void loss_gradient(const LossGradientArguments& a) {
    constexpr int ROWS = THREADS / LANES, STRIP = PACKS * LANES * N;
    const LossInputs& in = a.in;
    const i64 width = in.extent.width, strips = ceil_div<i64>(width + N - 1, STRIP);
    FOR_EACH_BLOCK(item, ceil_div<i64>(in.extent.rows, ROWS) * strips) {
        const i64 group = divide(item, strips), row = group * ROWS + thread() / LANES;
        if (row >= in.extent.rows) continue;
        const X* x = in.x.row<X>(row);
        const i64 first = (item - group * strips) * STRIP + thread() % LANES * N - skew<N>(x);
        Pack<X, N> stored[PACKS];
        UNROLL for (int j = 0; j < PACKS; j++) {
            const i64 column = first + j * LANES * N;
            stored[j] = load<N>(x + column, width - column, column < 0 ? -column : 0);
        }

        const i64 label = in.labels[row];
        const bool live = label != in.ignore_index, valid = live && label >= 0 && label < width;
        if (live && !valid && first <= 0) in.fault.raise();
        const float top = in.statistics[2 * row], rest = in.statistics[2 * row + 1];
        const float total = rest + (valid ? in.term(in.u<CAPPED>(widen(x[label])), top) : 0);
        const float pull = in.z_loss != 0 ? 2 * in.z_loss * (top * in.scale + logf(total)) : 0;
        const float outer = a.dloss[row * a.dloss_stride] * (a.weight ? *a.weight : 1) * in.multiplier / total;
        // Both are times `total`, which `outer` divides out.
        const float spread = in.smoothing / width * total, label_part = in.smoothing * total - rest - spread;

        DX* dx = a.dx.row<DX>(row);
        UNROLL for (int j = 0; j < PACKS; j++) {
            const i64 column = first + j * LANES * N;
            const int place = (u64)(label - column) < N ? label - column : -1;
            Floats<N> d = widen(stored[j]);
            UNROLL for (int i = 0; i < N; i++) {
                const float logit = d.v[i], term = in.term(in.u<CAPPED>(logit), top);
                float inner = i == place ? fmaf(term, pull, label_part) : fmaf(term, 1 + pull, -spread);
                if constexpr (CAPPED) {
                    const float small = fast_exp2(-2 * LOG2_E * fabsf(logit * in.gain)), large = fast_reciprocal(1 + small);
                    inner *= 4 * small * large * large;
                }
                d.v[i] = logit == -infinity() ? 0 : inner * outer;
            }
            if (!valid) UNROLL for (int i = 0; i < N; i++) d.v[i] = live ? not_a_number() : 0;
            store(dx + column, narrow<DX>(d), width - column, column < 0 ? -column : 0);
        }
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
