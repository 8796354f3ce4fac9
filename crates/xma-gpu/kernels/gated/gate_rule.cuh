// How a scan's gates are made from a projection's outputs. The fields are those of xma-core's `Gates`.
//
//   step = clamp(softplus(decay + bias), min_step, max_step)
//   g    = step · rate
//   beta = step, or the input, or beta_sigmoid · sigmoid(the input)
#pragma once
#include "gate/activations.cuh"
#include "tile/memory.cuh"

namespace xma {

// A gradient of zero stays zero, whatever the inputs hold.
DEVICE float times_gradient(float factor, float gradient) { return gradient == 0 ? 0 : factor * gradient; }

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is good to f32 here for e up to 1. log1pf has branches.
DEVICE float softplus_of(float x) {
    const float e = fast_exp2(-LOG2_E * fabsf(x));
    const float s = e * fast_reciprocal(2 + e);
    float series = 2.0f / 13;
    UNROLL
    for (int odd = 11; odd > 0; odd -= 2) {
        series = fmaf(series, s * s, 2.0f / odd);
    }
    return fmaf(s, series, fmaxf(x, 0));
}

struct DecayGradients {
    // Of the input, which is also the token's share of the bias's; and its share of the rate's.
    float input, rate;
};

struct GateRule {
    AnyFloats bias, rate;
    i64 softplus, log_rate, step_scales_v, has_sigmoid;
    float min_step, max_step, beta_sigmoid;

    DEVICE float bias_at(i64 index) const { return bias.address ? bias.get(index) : 0; }

    DEVICE float rate_from(float stored) const { return log_rate ? -fast_exp2(LOG2_E * stored) : stored; }
    DEVICE float rate_of(i64 head) const { return rate_from(rate.address ? rate.get(head) : 1); }

    // `x` includes the bias.
    DEVICE float free_step(float x) const {
        const float soft = softplus_of(x);
        return softplus ? soft : x;
    }
    DEVICE float limited(float free) const {
        const float least = min_step;
        const float most = max_step;
        const float raised = free < least ? least : free;
        return raised > most ? most : raised;
    }
    DEVICE float step_of(float x) const { return limited(free_step(x)); }

    DEVICE float strength_of(float input, float step) const {
        return step_scales_v ? step : has_sigmoid ? beta_sigmoid * sigmoid(input).value : input;
    }

    DEVICE DecayGradients backward(float x, float free, float rate, float dg, float dstep) const {
        const bool is_limited = (free < min_step) | (free > max_step);
        const float soft = sigmoid(x).value;
        const float slope = is_limited ? 0 : softplus ? soft : 1;
        return {times_gradient(slope, times_gradient(rate, dg) + dstep),
                times_gradient(limited(free) * (log_rate ? rate : 1), dg)};
    }
};

}  // namespace xma
