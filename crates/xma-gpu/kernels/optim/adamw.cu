// exp_avg = β₁ exp_avg + (1 − β₁) g;  exp_avg_sq = β₂ exp_avg_sq + (1 − β₂) g²
// weight = weight · decay − step_size · exp_avg / (√exp_avg_sq · inverse_root_correction + eps), all in place.
#include "optim/many_tensors.cuh"

namespace xma {

struct AdamWTensors {
    // Of the kernel's S.
    u64 weight, exp_avg, exp_avg_sq;
    AnyFloats gradient, working_copy;
};

struct Rates {
    float decay, step_size, inverse_root_correction;
};

struct AdamWArguments {
    ManyTensors<AdamWTensors> parameters;
    ClipFactor clip;
    float keep[2], take[2];
    Rates rates;
    float eps;
    const Rates* device_rates;  // replaces `rates` unless it is null
};

template <class S, int N = 16 / sizeof(S)> KERNEL void adamw(const AdamWArguments& a) {
    const float factor = a.clip.factor();
    Rates rates = a.rates;
    if (a.device_rates) rates = *a.device_rates;
    FOR_EACH_BLOCK(piece, a.parameters.pieces()) {
        a.parameters.each_pack<N>(piece, [&](const AdamWTensors& p, i64 index, i64 left) {
            Floats<N> weight = load_floats<N>((S*)p.weight + index, left);
            Floats<N> first = load_floats<N>((S*)p.exp_avg + index, left);
            Floats<N> second = load_floats<N>((S*)p.exp_avg_sq + index, left);
            const Floats<N> gradient = p.gradient.load<N>(index, left);
            UNROLL
            for (int i = 0; i < N; i++) {
                const float g = gradient.v[i] * factor;
                first.v[i] = a.keep[0] * first.v[i] + a.take[0] * g;
                second.v[i] = a.keep[1] * second.v[i] + a.take[1] * g * g;
                const float step = first.v[i] / (sqrtf(second.v[i]) * rates.inverse_root_correction + a.eps);
                weight.v[i] = weight.v[i] * rates.decay - rates.step_size * step;
            }
            store_floats((S*)p.weight + index, weight, left);
            store_floats((S*)p.exp_avg + index, first, left);
            store_floats((S*)p.exp_avg_sq + index, second, left);
            if (p.working_copy.address) p.working_copy.store(index, weight, left);
        });
    }
}

}  // namespace xma

#include "platform/entry.cuh"
