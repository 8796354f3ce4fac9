// The small passes around a gated scan: its gates, their gradients, and the last step of dq and dk.
#include "gate/activations.cuh"
#include "recurrent/sequences.cuh"
#include "tile/reduce.cuh"

namespace xma {

// A tensor's index from a row that counts tokens and heads.
DEVICE i64 row_index(const Tokens& tensor, i64 row, i64 heads, i64 length) {
    const i64 token = divide(row, heads);
    const i64 batch = divide(token, length);
    return batch * tensor.batch_stride + (token - batch * length) * tensor.token_stride +
           (row - token * heads) * tensor.head_stride;
}

// The fields are those of xma-core's `Gates`, `GatesForward` and `GatesBackward`.
struct GatesArguments {
    Tokens decay, beta, ddecay, dbeta;
    AnyFloats bias, rate;
    // In backward, these two are their gradients.
    float *log_decay, *strength;
    float *bias_terms, *rate_terms;
    i64 rows, length, heads, width, softplus, log_rate, step_scales_v, has_sigmoid;
    float min_step, max_step, beta_sigmoid;
};

DEVICE float times_gradient(float factor, float gradient) { return gradient == 0 ? 0 : factor * gradient; }

template <bool BACKWARD> KERNEL void scan_gates(const GatesArguments& a) {
    FOR_EACH_THREAD(index, a.rows * a.width) {
        const i64 row = divide(index, a.width);
        const i64 channel = index - row * a.width;
        const auto at = [&](const Tokens& tensor) { return row_index(tensor, row, a.heads, a.length) + channel; };
        if (a.beta.data.address && channel == 0) {
            const float beta = a.beta.data.get(at(a.beta));
            const Activated s = sigmoid(beta);
            if (!BACKWARD) {
                a.strength[row] = a.has_sigmoid ? a.beta_sigmoid * s.value : beta;
            } else if (a.dbeta.data.address) {
                const float slope = a.has_sigmoid ? a.beta_sigmoid * s.slope : 1;
                a.dbeta.data.set(at(a.dbeta), times_gradient(slope, a.strength[row]));
            }
        }
        if (!a.decay.data.address) continue;

        const i64 head = row - divide(row, a.heads) * a.heads;
        const float x = a.decay.data.get(at(a.decay)) + (a.bias.address ? a.bias.get(head * a.width + channel) : 0);
        const float free = a.softplus ? (x > 0 ? x : 0) + log1pf(fast_exp2(-LOG2_E * fabsf(x))) : x;
        const float step = free < a.min_step ? a.min_step : free > a.max_step ? a.max_step : free;
        const float stored_rate = a.rate.address ? a.rate.get(head) : 1;
        const float rate = a.log_rate ? -fast_exp2(LOG2_E * stored_rate) : stored_rate;
        if (!BACKWARD) {
            a.log_decay[index] = step * rate;
            if (a.step_scales_v) a.strength[index] = step;
            continue;
        }

        const float dg = fast_exp2(LOG2_E * step * rate) == 0 ? 0 : a.log_decay[index];
        const float dstep = times_gradient(rate, dg) + (a.step_scales_v ? a.strength[index] : 0);
        const bool is_clamped = free < a.min_step || free > a.max_step;
        const float dx = times_gradient(is_clamped ? 0 : a.softplus ? sigmoid(x).value : 1, dstep);
        if (a.ddecay.data.address) a.ddecay.data.set(at(a.ddecay), dx);
        if (a.bias_terms) a.bias_terms[index] = dx;
        if (a.rate_terms) a.rate_terms[index] = times_gradient(a.log_rate ? step * rate : step, dg);
    }
}

constexpr int MOST_KEY = 256;

struct KeyGradientArguments {
    // Of the queries and of the keys. Parts are [token, key head, part, key].
    Tokens inputs[2], gradients[2];
    const float* parts[2];
    i64 rows, length, key_heads, key, count, normalize_qk;
    float eps;
};

// A warp adds up the parts of one row. They are already divided by the row's norm; it takes away what lies along the
// row.
template <class = void> KERNEL void gated_key_gradients(const KeyGradientArguments& a) {
    constexpr int EACH = MOST_KEY / WARP;
    FOR_EACH_WARP(index, 2 * a.rows) {
        const i64 row = index / 2;
        const Tokens& input = a.inputs[index % 2];
        const Tokens& gradient = a.gradients[index % 2];
        const AnyFloats from = input.data + row_index(input, row, a.key_heads, a.length);
        const float* parts = a.parts[index % 2] + row * a.count * a.key;
        float x[EACH] = {};
        float sums[EACH] = {};
        for (i64 part = 0; part < a.count; part++) {
            UNROLL
            for (int i = 0; i < EACH; i++) {
                if (i * WARP + lane() < a.key) sums[i] += parts[part * a.key + i * WARP + lane()];
            }
        }
        float along = 0;
        if (a.normalize_qk) {
            float square = 0;
            UNROLL
            for (int i = 0; i < EACH; i++) {
                if (i * WARP + lane() < a.key) x[i] = from.get(i * WARP + lane());
                square = fmaf(x[i], x[i], square);
                along = fmaf(x[i], sums[i], along);
            }
            along = sum_over<WARP>(along) / (sum_over<WARP>(square) + a.eps);
        }
        const AnyFloats to = gradient.data + row_index(gradient, row, a.key_heads, a.length);
        UNROLL
        for (int i = 0; i < EACH; i++) {
            if (i * WARP + lane() < a.key) to.set(i * WARP + lane(), fmaf(-along, x[i], sums[i]));
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
