// A router's kernels. A warp takes a token.
#include "gate/activations.cuh"
#include "loss/logits.cuh"

namespace xma {

struct RouteArguments {
    Extent extent;
    Rows logits, dlogits;
    i32* experts;
    // The weights, or their gradient.
    AnyFloats weights;
    AnyFloats bias;
    FaultFlag fault;
    i64 top_k;
    float scale, sigmoid_eps;
};

// Orders experts: NaN first, then by logit, then the lower index. No key is 0 or all ones.
DEVICE u64 rank_key(float logit, u32 expert) {
    const u32 bits = logit == 0 ? 0 : bit_cast<u32>(logit);
    const u32 rank = logit != logit ? 0xfffffffe : bits >> 31 ? ~bits : bits | 0x80000000;
    return (u64)rank << 32 | ~expert;
}

// A token's scores, as terms over a sum.
template <bool IS_SIGMOID, bool RENORMALIZE, class X> struct Scores {
    const X* logits;
    float largest, sum;

    DEVICE Activated term(i64 expert) const {
        const float logit = widen(logits[expert]);
        if constexpr (IS_SIGMOID) return sigmoid(logit);
        const float power = fast_exp2((logit - largest) * LOG2_E);
        return {power, power};
    }
    DEVICE float share(i64 expert) const { return term(expert).value / sum; }
    // Of the share, with the sum held still.
    DEVICE float slope(i64 expert) const { return term(expert).slope / sum; }

    DEVICE Scores(const RouteArguments& a, const X* logits, const i32* experts, int count)
        : logits(logits), largest(-LARGEST), sum(1) {
        if constexpr (IS_SIGMOID && !RENORMALIZE) return;
        for (int j = lane(); j < count; j += WARP) {
            largest = fmaxf(largest, widen(logits[experts[j]]));
        }
        largest = max_over<WARP>(largest);
        float total = 0;
        for (i64 j = lane(); j < (RENORMALIZE ? count : a.extent.width); j += WARP) {
            total += term(RENORMALIZE ? experts[j] : j).value;
        }
        total = sum_over<WARP>(total) + (IS_SIGMOID ? a.sigmoid_eps : 0);
        // A token whose logits are all -inf gets weights of 0.
        if (total != 0) sum = total;
    }
};

// Sets the experts, best first, and their weights.
template <int KEPT, bool IS_SIGMOID, bool RENORMALIZE, class X> KERNEL void route_forward(const RouteArguments& a) {
    let_later_kernels_start();
    await_earlier_kernels();
    FOR_EACH_WARP(token, a.extent.rows) {
        const X* logits = a.logits.row<X>(token);
        i32* experts = a.experts + token * a.top_k;
        const auto key_of = [&](i64 expert) {
            float rank = widen(logits[expert]);
            if (IS_SIGMOID && a.bias.address) rank = sigmoid(rank).value + a.bias.get(expert);
            return rank_key(rank, expert);
        };
        // Each choice waits for the one before, so a lane's first keys stay in registers.
        u64 keys[KEPT];
        UNROLL
        for (int i = 0; i < KEPT; i++) {
            const int expert = i * WARP + lane();
            const u64 key = key_of(lesser<i64>(expert, a.extent.width - 1));
            keys[i] = expert < a.extent.width ? key : 0;
        }
        u64 last = ~0ull;
        NO_UNROLL
        for (int j = 0; j < a.top_k; j++) {
            u64 best = 0;
            UNROLL
            for (int i = 0; i < KEPT; i++) {
                best = greater<u64>(best, keys[i] < last ? keys[i] : 0);
            }
            NO_UNROLL
            for (i64 expert = KEPT * WARP + lane(); expert < a.extent.width; expert += WARP) {
                const u64 key = key_of(expert);
                if (key < last) best = greater(best, key);
            }
            last = max_over<WARP>(best);
            // The lane that writes a choice is the one that reads it below.
            if (lane() == j % WARP) experts[j] = ~(u32)last;
        }
        const Scores<IS_SIGMOID, RENORMALIZE, X> scores(a, logits, experts, a.top_k);
        for (int j = lane(); j < a.top_k; j += WARP) {
            a.weights.set(token * a.top_k + j, a.scale * scores.share(experts[j]));
        }
    }
}

// Sets dlogits to scale · slope · (dweight − Σ share · dweight), where each part applies.
template <bool IS_SIGMOID, bool RENORMALIZE, class X, class DX> KERNEL void route_backward(const RouteArguments& a) {
    FOR_EACH_WARP(token, a.extent.rows) {
        const i32* experts = a.experts + token * a.top_k;
        const AnyFloats dweights = a.weights + token * a.top_k;
        DX* dlogits = a.dlogits.row<DX>(token);
        bool bad = false;
        for (int j = lane(); j < a.top_k; j += WARP) {
            bad |= experts[j] < 0 || experts[j] >= a.extent.width;
        }
        if (bad) a.fault.raise();
        bad = ballot(bad);
        const int count = bad ? 0 : a.top_k;
        const Scores<IS_SIGMOID, RENORMALIZE, X> scores(a, a.logits.row<X>(token), experts, count);
        float through_sum = 0;
        for (int j = lane(); (RENORMALIZE || !IS_SIGMOID) && j < count; j += WARP) {
            through_sum += scores.share(experts[j]) * dweights.get(j);
        }
        through_sum = sum_over<WARP>(through_sum);
        for (i64 expert = lane(); expert < a.extent.width; expert += WARP) {
            bool takes_part = !IS_SIGMOID && !RENORMALIZE;
            float pull = 0;
            for (int j = 0; j < count; j++) {
                if (experts[j] != expert) continue;
                takes_part = true;
                pull = dweights.get(j);
            }
            const float d = takes_part ? a.scale * scores.slope(expert) * (pull - through_sum) : 0;
            dlogits[expert] = narrow<DX>(bad ? not_a_number() : d);
        }
    }
}

struct MarkRoutedArguments {
    Extent extent;
    Indices choices;
    i32* is_routed;
    i64 experts;
};

// Marks the tokens that have a choice of an expert that exists. A thread takes a token.
template <class = void> KERNEL void mark_routed(const MarkRoutedArguments& a) {
    FOR_EACH_THREAD(token, a.extent.rows) {
        bool is_routed = false;
        for (i64 j = 0; j < a.extent.width; j++) {
            const i64 expert = a.choices[token * a.extent.width + j];
            is_routed |= expert >= 0 && expert < a.experts;
        }
        a.is_routed[token] = is_routed;
    }
}

struct RouterLossArguments {
    Extent extent;
    Rows logits, out;
    const i64* counts;
    const i32* is_routed;
    const i64* routed;
    const float* dlosses;
};

// Sets a token's two terms, balance_scale · Σ counts · softmax and z_scale · lse², or with dlosses their gradient.
template <class X, class OUT> KERNEL void router_loss(const RouterLossArguments& a) {
    const Logits plain = {1, 0, 1, 1};
    float choices = 0;
    for (i64 expert = lane(); expert < a.extent.width; expert += WARP) {
        choices += a.counts[expert];
    }
    choices = sum_over<WARP>(choices);
    const float z_scale = 1.0f / *a.routed;
    const float balance_scale = z_scale * a.extent.width / choices;
    FOR_EACH_WARP(token, a.extent.rows) {
        const X* logits = a.logits.row<X>(token);
        OUT* out = a.out.row<OUT>(token);
        if (!a.is_routed[token]) {
            const i64 width = a.dlosses ? a.extent.width : 2;
            for (i64 column = lane(); column < width; column += WARP) {
                out[column] = narrow<OUT>(0.0f);
            }
            continue;
        }
        Exponentials total = {-LARGEST, 0};
        for (i64 expert = lane(); expert < a.extent.width; expert += WARP) {
            plain.add(total, Floats<1>{widen(logits[expert])});
        }
        total = reduce<WARP>(total, plain.merger());
        const auto probability = [&](i64 expert) {
            return plain.term(widen(logits[expert]), total.largest) / total.sum;
        };
        float load = 0;
        for (i64 expert = lane(); expert < a.extent.width; expert += WARP) {
            load += a.counts[expert] * probability(expert);
        }
        load = sum_over<WARP>(load);
        const float lse = total.largest + logf(total.sum);
        if (!a.dlosses && lane() == 0) {
            out[0] = narrow<OUT>(balance_scale * load);
            out[1] = narrow<OUT>(z_scale * lse * lse);
        }
        for (i64 expert = lane(); a.dlosses && expert < a.extent.width; expert += WARP) {
            const float pull =
                a.dlosses[0] * balance_scale * (a.counts[expert] - load) + a.dlosses[1] * z_scale * 2 * lse;
            out[expert] = narrow<OUT>(probability(expert) * pull);
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
