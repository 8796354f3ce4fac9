// g = ±gradient + weight_decay · weight;  velocity = g, or momentum · velocity + take · g after the first step
// weight −= lr · (g, velocity, or g + momentum · velocity), all in place.
#include "optim/many_tensors.cuh"

namespace xma {

struct SgdTensors {
    AnyFloats weight, gradient, velocity, working_copy;
};

struct SgdArguments {
    ManyTensors<SgdTensors> parameters;
    ClipFactor clip;
    float sign, lr, momentum, take, weight_decay;
    u32 is_first, nesterov;
};

template <int N = MANY_N> KERNEL void sgd(const SgdArguments& a) {
    const float factor = a.sign * a.clip.factor();
    FOR_EACH_BLOCK(piece, a.parameters.pieces()) {
        a.parameters.each_pack(piece, [&](const SgdTensors& p, i64 index, i64 left) {
            Floats<N> weight = p.weight.load<N>(index, left);
            Floats<N> g = p.gradient.load<N>(index, left);
            Floats<N> velocity = p.velocity.address && !a.is_first ? p.velocity.load<N>(index, left) : Floats<N>{};
            UNROLL
            for (int i = 0; i < N; i++) {
                g.v[i] *= factor;
                if (a.weight_decay != 0) g.v[i] += a.weight_decay * weight.v[i];
                velocity.v[i] =
                    a.is_first || !p.velocity.address ? g.v[i] : a.momentum * velocity.v[i] + a.take * g.v[i];
                weight.v[i] -= a.lr * (a.nesterov ? g.v[i] + a.momentum * velocity.v[i] : velocity.v[i]);
            }
            p.weight.store(index, weight, left);
            if (p.velocity.address) p.velocity.store(index, velocity, left);
            if (p.working_copy.address) p.working_copy.store(index, weight, left);
        });
    }
}

}  // namespace xma

#include "platform/entry.cuh"
