// Sums of exponentials that cannot overflow.
//
// A scaled logit z is kept as scale · u with a positive scale, and the largest u is subtracted before scaling.
#pragma once
#include "tile/rows.cuh"

namespace xma {

// Σ exp(scale · (u − largest))
struct Exponentials {
    float largest, sum;
};

// u = x, x · gain, or softcap · tanh(x · gain).
enum { AS_GIVEN, GAINED, CAPPED };

struct Logits {
    float gain, softcap, scale, multiplier;

    template <int KIND> DEVICE float u(float logit) const {
        return KIND == AS_GIVEN || logit == -infinity() ? logit
               : KIND == CAPPED                         ? softcap * tanhf(logit * gain)
                                                        : logit * gain;
    }

    // 1 − tanh², without cancellation.
    DEVICE float slope_of_cap(float logit) const {
        const float small = fast_exp2(-2 * LOG2_E * fabsf(logit * gain));
        const float large = fast_reciprocal(1 + small);
        return 4 * small * large * large;
    }

    // Elements outside the row are masked.
    template <int KIND, class X, int N, class At> DEVICE Floats<N> u(const Pack<X, N>& stored, const At& at) const {
        Floats<N> x = widen(stored);
        UNROLL
        for (int i = 0; i < N; i++) {
            x.v[i] = u<KIND>(x.v[i]);
        }
        if (at.is_partial()) {
            UNROLL
            for (int i = 0; i < N; i++) {
                if (!at.has(i)) x.v[i] = -infinity();
            }
        }
        return x;
    }

    DEVICE float term(float u, float largest) const { return fast_exp2((u - largest) * (scale * LOG2_E)); }

    template <int N> DEVICE void add(Exponentials& total, const Floats<N>& u) const {
        float largest = total.largest;
        float terms = 0;
        UNROLL
        for (int i = 0; i < N; i++) {
            largest = fmaxf(largest, u.v[i]);
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            terms += term(u.v[i], largest);
        }
        total = {largest, total.sum * term(total.largest, largest) + terms};
    }

    // Combines two sums, in a reduction.
    DEVICE auto merger() const {
        return [this](Exponentials a, Exponentials b) {
            const Exponentials high = a.largest > b.largest ? a : b;
            const Exponentials low = a.largest > b.largest ? b : a;
            return Exponentials{high.largest, fmaf(low.sum, term(low.largest, high.largest), high.sum)};
        };
    }
};

}  // namespace xma
