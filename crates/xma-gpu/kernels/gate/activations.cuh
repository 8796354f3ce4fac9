// The activations and their slopes. None overflows on the way, and NaN stays NaN.
#pragma once
#include "platform/platform.cuh"

namespace xma {

enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH };

struct Activated {
    float value, slope;
};

DEVICE Activated sigmoid(float x) {
    const float small = fast_exp2(-LOG2_E * fabsf(x));
    const float large = fast_reciprocal(1 + small);
    return {x >= 0 ? large : small * large, small * large * large};
}

template <int ACTIVATION> DEVICE Activated activate(float x) {
    if constexpr (ACTIVATION == SILU) {
        const Activated s = sigmoid(x);
        return {x * s.value, s.value + x * s.slope};
    } else if constexpr (ACTIVATION == GELU) {
        const float below = 0.5f * erfcf(-0.7071067812f * x);
        return {x * below, below + x * 0.3989422804f * fast_exp2(-0.5f * LOG2_E * x * x)};
    } else if constexpr (ACTIVATION == GELU_TANH) {
        // (1 + tanh u) / 2 is sigmoid(2u), which is 0 or 1 long before |x| reaches 20.
        const float near = clamp_magnitude(x, 20);
        const float square = near * near;
        const Activated s = sigmoid(near * (1.5957691216f + 0.0713548163f * square));
        return {x * s.value, s.value + near * s.slope * (1.5957691216f + 3 * 0.0713548163f * square)};
    } else if constexpr (ACTIVATION == RELU) {
        return {x <= 0 ? 0 : x, x <= 0 ? 0.0f : 1.0f};
    } else if constexpr (ACTIVATION == SIGMOID) {
        return sigmoid(x);
    } else if constexpr (ACTIVATION == TANH) {
        return {tanhf(x), 4 * sigmoid(2 * x).slope};
    } else {
        return {x, 1};
    }
}

}  // namespace xma
