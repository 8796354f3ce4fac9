// The angles of rotary position embedding.
#pragma once
#include "tile/memory.cuh"

namespace xma {

struct Rotation {
    float cos, sin;

    DEVICE void apply(float& a, float& b) const {
        const float first = a * cos - b * sin;
        b = a * sin + b * cos;
        a = first;
    }
};

struct RotaryAngles {
    Indices positions;
    const float* frequencies;
    // Each frequency over the one before, and the turns in a radian, negative for backward.
    double ratio, turns;
    i64 pairs;

    // In turns for each position.
    DEVICE double frequency(int pair) const {
        if (frequencies) return frequencies[pair] * turns;
        double result = turns;
        for (double power = ratio; pair; pair /= 2, power *= power) {
            if (pair % 2) result *= power;
        }
        return result;
    }

    // That of `pair`, given that of the pair before.
    DEVICE double next_frequency(int pair, double before) const {
        return frequencies ? frequencies[pair] * turns : before * ratio;
    }
};

// Whole turns go in f64. Series give a quarter of what is left, where they are short, and it is doubled twice.
DEVICE Rotation rotation_by(double turns) {
    constexpr double ROUNDER = 0x1.8p52;
    const float x = (float)(turns - (turns + ROUNDER - ROUNDER)) * 1.570796327f;
    float c = 1;
    float s = 1;
    UNROLL
    for (int n = 10; n > 0; n -= 2) {
        c = 1 - x * x * (1.0f / (n * (n - 1))) * c;
        s = 1 - x * x * (1.0f / (n * (n + 1))) * s;
    }
    Rotation rotation = {c, s * x};
    UNROLL
    for (int i = 0; i < 2; i++) {
        rotation = {(rotation.cos - rotation.sin) * (rotation.cos + rotation.sin), 2 * rotation.cos * rotation.sin};
    }
    return rotation;
}

}  // namespace xma
