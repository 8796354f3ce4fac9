// What Project's kernels share: their arguments, and what becomes of the product's sums.
#pragma once
#include "gate/activations.cuh"
#include "attention/kv_cache.cuh"
#include "tile/reduce.cuh"
#include "attention/rotary.cuh"

namespace xma {

enum { PLAIN, GATED, HEADS };

struct ProjectArguments {
    u64 x, weight, norm_weight;
    i64 x_stride, weight_stride, tokens, inputs, outputs;
    AnyFloats bias, y;
    i64 y_stride, y_head_stride, add, is_fixed;
    RotaryAngles rotary;
    Slots to;
    i64 query_heads, interleaved;
    double eps;
};

DEVICE float reciprocal_rms(double squares, u32 count, double eps) {
    const double mean = squares * fast_reciprocal(count) + eps;
    // Powers of two bring any mean into f32's range.
    const float root = mean > 0x1p100 ? 0x1p-80f : mean < 0x1p-100 ? 0x1p80f : 1;
    return rsqrtf(mean * root * root) * root;
}

// Adds up the sums of the lanes that are a multiple of APART away. Lane l gets the total of sums[l / APART % COUNT].
// Each round halves the sums that a lane carries.
template <int APART = 1, int COUNT> DEVICE float totals_by_lane(float (&sums)[COUNT]) {
    UNROLL
    for (int half = COUNT / 2; half > 0; half /= 2) {
        const bool is_upper = lane() & half * APART;
        UNROLL
        for (int i = 0; i < COUNT / 2; i++) {
            if (i < half) {
                sums[i] = (is_upper ? sums[i + half] : sums[i]) +
                          shuffle_xor<float>(is_upper ? sums[i] : sums[i + half], half * APART);
            }
        }
    }
    UNROLL
    for (int mask = COUNT * APART; mask < WARP; mask *= 2) {
        sums[0] += shuffle_xor<float>(sums[0], mask);
    }
    return sums[0];
}

// Gives a pair's sums the norm's factor, from each warp's sum of squares.
DEVICE void apply_norm(float (&h)[2], const double (&squares)[WARPS], const ProjectArguments& a) {
    double total = 0;
    UNROLL
    for (int w = 0; w < WARPS; w++) {
        total += squares[w];
    }
    const float factor = reciprocal_rms(total, a.inputs, a.eps);
    h[0] *= factor;
    h[1] *= factor;
}

// In f32 a sum of squares could overflow where the norm's result does not, but f64 is slow.
template <int N> DEVICE double sum_of_squares(const Floats<N>& x) {
    float usual = 0;
    UNROLL
    for (int i = 0; i < N; i++) {
        usual += x.v[i] * x.v[i];
    }
    if (usual > 0x1p-90f && usual <= LARGEST) return usual;
    double sum = 0;
    UNROLL
    for (int i = 0; i < N; i++) {
        sum += (double)x.v[i] * x.v[i];
    }
    return sum;
}

// A pair's rows of the weight. For HEADS, also its head, its place among the head's pairs, and its columns there.
struct Pair {
    u32 rows[2], head, place, columns[2];
};

template <int OUTPUT> DEVICE Pair pair_at(const ProjectArguments& p, u32 index) {
    const u32 outputs = p.outputs;
    const u32 dim = p.to.dim;
    const u32 turning = p.rotary.pairs;
    index = lesser(index, (outputs - 1) / 2);
    if constexpr (OUTPUT == PLAIN) return {{2 * index, lesser(2 * index + 1, outputs - 1)}};
    if constexpr (OUTPUT == GATED) return {{index, index + outputs / 2}};
    const u32 head = index / (dim / 2);
    const u32 place = index % (dim / 2);
    const bool are_apart = place < turning && !p.interleaved;
    const u32 first = are_apart ? place : 2 * place;
    const u32 second = first + (are_apart ? turning : 1);
    return {{head * dim + first, head * dim + second}, head, place, {first, second}};
}

// What one thread does with a pair's two sums for one token. It loads all that it needs before the products start.
template <int OUTPUT, int ACTIVATION, class C> struct Epilogue {
    Pair pair;
    i64 token, position, slot;
    u32 biases[2], olds[2];
    float frequency;

    DEVICE void prepare(const ProjectArguments& p) {
        UNROLL
        for (int i = 0; i < 2; i++) {
            biases[i] = p.bias.address ? p.bias.bits(pair.rows[i]) : 0;
        }
        if constexpr (OUTPUT == HEADS) {
            frequency = p.rotary.frequencies && pair.place < p.rotary.pairs ? p.rotary.frequencies[pair.place] : 0;
        }
        prepare_token(p);
    }

    // Enough, where only the token has changed.
    DEVICE void prepare_token(const ProjectArguments& p) {
        UNROLL
        for (int i = 0; OUTPUT == PLAIN && i < 2; i++) {
            olds[i] = p.add ? p.y.bits(token * p.y_stride + pair.rows[i]) : 0;
        }
        if constexpr (OUTPUT == HEADS) {
            position = p.rotary.positions[token];
            slot = p.to.slots[token];
        }
    }

    DEVICE void finish(const ProjectArguments& p, float (&h)[2]) const {
        UNROLL
        for (int i = 0; i < 2; i++) {
            h[i] += p.bias.value(biases[i]);
        }
        if constexpr (OUTPUT == PLAIN) {
            UNROLL
            for (int i = 0; i < 2; i++) {
                p.y.set(token * p.y_stride + pair.rows[i], h[i] + p.y.value(olds[i]));
            }
        } else if constexpr (OUTPUT == GATED) {
            p.y.set(token * p.y_stride + pair.rows[0], activate<ACTIVATION>(h[0]).value * h[1]);
        } else {
            if (turns(p, pair.head)) rotation(p).apply(h[0], h[1]);
            write_head(p, pair.head, h);
        }
    }

    // These three serve the same place of any head.
    DEVICE bool turns(const ProjectArguments& p, u32 head) const {
        return head < p.query_heads + p.to.heads && pair.place < p.rotary.pairs;
    }

    DEVICE Rotation rotation(const ProjectArguments& p) const {
        const RotaryAngles& angles = p.rotary;
        return rotation_by(position * (angles.frequencies ? frequency * angles.turns : angles.frequency(pair.place)));
    }

    DEVICE void write_head(const ProjectArguments& p, u32 head, const float (&h)[2]) const {
        const int cached = head - p.query_heads;
        const int is_value = cached >= p.to.heads;
        const int kv_head = cached - is_value * p.to.heads;
        if (cached < 0) {
            UNROLL
            for (int i = 0; i < 2; i++) {
                p.y.set(token * p.y_stride + head * p.y_head_stride + pair.columns[i], h[i]);
            }
        } else if (C* target = p.to.row<C>(is_value, slot, kv_head)) {
            const Cache& cache = p.to.caches[is_value];
            UNROLL
            for (int i = 0; i < 2; i++) {
                target[pair.columns[i]] = narrow<C>(cache.scales ? h[i] / cache.scales[kv_head] : h[i]);
            }
        }
    }
};

}  // namespace xma
