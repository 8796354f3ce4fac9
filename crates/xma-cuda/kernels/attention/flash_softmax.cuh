// The steps of a softmax over a wgmma accumulator, of which a thread holds part of two rows.
#pragma once
#include "tile/memory.cuh"
#include "tile/reduce.cuh"

namespace xma {

// The largest score of one of a thread's two rows. NaN is passed over.
template <int COUNT> DEVICE float largest_in_row(const float (&scores)[COUNT], int half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
    UNROLL
    for (int i = 4 + 2 * half; i < COUNT; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
    }
    return reduce<4>(fmaxf(even, odd), [](float x, float y) { return fmaxf(x, y); });
}

// scale · (score − largest) takes one multiply-add, unless scale · largest is past this, where its rounding would show.
constexpr float FARTHEST_OFFSET = 1024;

// scores = 2^(scale · scores + the row's offset). Returns the lane's sum of each row.
template <int COUNT> DEVICE Floats<2> exponentiate(float (&scores)[COUNT], float scale, const float (&offsets)[2]) {
    float sums[4];
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        scores[i] = fast_exp2(fmaf(scores[i], scale, offsets[i / 2 % 2]));
        sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
    return {{sums[0] + sums[1], sums[2] + sums[3]}};
}

template <class T, int COUNT> DEVICE void round_all(u32 (&pairs)[COUNT / 2], const float (&sums)[COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT / 2; i++) {
        pairs[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
    }
}

}  // namespace xma
