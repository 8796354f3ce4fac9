// A router's kernels. A warp takes a token.
#include "loss/logits.cuh"

namespace xma {

struct RouteArguments {
    Extent extent;
    Rows logits, dlogits;
    i32* experts;
    // The weights, or their gradient.
    AnyFloats weights;
    FaultFlag fault;
    i64 top_k;
};

// Orders experts: NaN first, then by logit, then the lower index. No key is 0 or all ones.
DEVICE u64 rank_key(float logit, u32 expert) {
    const u32 bits = logit == 0 ? 0 : bit_cast<u32>(logit);
    const u32 rank = logit != logit ? 0xfffffffe : bits >> 31 ? ~bits : bits | 0x80000000;
    return (u64)rank << 32 | ~expert;
}

// The softmax over a token's chosen logits.
template <class X> struct Chosen {
    const X* logits;
    const i32* experts;
    float largest, sum;

    DEVICE float term(int j) const { return fast_exp2((widen(logits[experts[j]]) - largest) * LOG2_E); }
    DEVICE float weight(int j) const { return term(j) / sum; }

    DEVICE Chosen(const X* logits, const i32* experts, int count)
        : logits(logits), experts(experts), largest(-LARGEST), sum(0) {
        for (int j = lane(); j < count; j += WARP) {
            largest = fmaxf(largest, widen(logits[experts[j]]));
        }
        largest = max_over<WARP>(largest);
        for (int j = lane(); j < count; j += WARP) {
            sum += term(j);
        }
        sum = sum_over<WARP>(sum);
    }
};

// Sets the experts, best first, and their weights.
template <class X> KERNEL void route_forward(const RouteArguments& a) {
    FOR_EACH_WARP(token, a.extent.rows) {
        const X* logits = a.logits.row<X>(token);
        i32* experts = a.experts + token * a.top_k;
        u64 last = ~0ull;
        for (int j = 0; j < a.top_k; j++) {
            u64 best = 0;
            for (i64 expert = lane(); expert < a.extent.width; expert += WARP) {
                const u64 key = rank_key(widen(logits[expert]), expert);
                if (key < last) best = greater(best, key);
            }
            last = max_over<WARP>(best);
            // The lane that writes a choice is the one that reads it below.
            if (lane() == j % WARP) experts[j] = ~(u32)last;
        }
        const Chosen<X> chosen(logits, experts, a.top_k);
        for (int j = lane(); j < a.top_k; j += WARP) {
            a.weights.set(token * a.top_k + j, chosen.weight(j));
        }
    }
}

// Sets dlogits to weight · (dweight − Σ weight · dweight) for the chosen, and to 0 for the others.
template <class X, class DX> KERNEL void route_backward(const RouteArguments& a) {
    FOR_EACH_WARP(token, a.extent.rows) {
        const i32* experts = a.experts + token * a.top_k;
        DX* dlogits = a.dlogits.row<DX>(token);
        bool bad = false;
        for (int j = lane(); j < a.top_k; j += WARP) {
            bad |= experts[j] < 0 || experts[j] >= a.extent.width;
        }
        if (bad) a.fault.raise();
        bad = ballot(bad);
        const int count = bad ? 0 : a.top_k;
        const Chosen<X> chosen(a.logits.row<X>(token), experts, count);
        float dot = 0;
        for (int j = lane(); j < count; j += WARP) {
            dot += chosen.weight(j) * a.weights.get(token * a.top_k + j);
        }
        dot = sum_over<WARP>(dot);
        for (i64 expert = lane(); expert < a.extent.width; expert += WARP) {
            float d = bad ? not_a_number() : 0;
            for (int j = 0; j < count; j++) {
                if (experts[j] == expert) d += chosen.weight(j) * (a.weights.get(token * a.top_k + j) - dot);
            }
            dlogits[expert] = narrow<DX>(d);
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
