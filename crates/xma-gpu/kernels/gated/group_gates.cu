// The gates of each span, for the other kernels of group.cuh. A warp takes one strip of one span.
#include "gated/group.cuh"

namespace xma {

template <class = void> KERNEL void gated_group_gates(const GatedArguments& a) {
    constexpr int ROUNDS = GROUP_SPAN / WARP;
    FOR_EACH_WARP(index, a.span_jobs) {
        const i64 span = divide(index, GroupStrip::count(a));
        const GroupStrip strip(a, index - span * GroupStrip::count(a));
        const Sequence s = a.find_span<GROUP_SPAN>(span).s;
        if (s.length <= 0) continue;
        const auto load_gate = [&](const Tokens& gate, float absent) {
            const AnyFloats first = gate.data.address ? gate.data + gate.index(s, strip.head) : gate.data;
            Floats<ROUNDS> x;
            UNROLL
            for (int i = 0; i < ROUNDS; i++) {
                const i64 token = lesser<i64>(i * WARP + lane(), s.length - 1);
                x.v[i] = first.address ? first.get(token * gate.token_stride) : absent;
            }
            return x;
        };
        const Floats<ROUNDS> decays = load_gate(a.log_decay, 0);
        const Floats<ROUNDS> strengths = a.gates.step_scales_v ? decays : load_gate(a.strength, 1);
        const float bias = a.gates.bias_at(strip.head);
        const float rate = a.gates.rate_of(strip.head);
        SpanGates& gates = strip.gates(a, span);
        float before = 0;
        UNROLL
        for (int i = 0; i < ROUNDS; i++) {
            const int token = i * WARP + lane();
            const float step = a.gates.step_of(decays.v[i] + bias);
            const PrefixSum sum = prefix_sum<WARP>(token < s.length ? log2_decay_of(step * rate) : 0);
            gates.sums[token] = before + sum.inclusive;
            gates.strength[token] = token < s.length ? a.gates.strength_of(strengths.v[i], step) : 0;
            before += sum.total;
        }
    }
}

}  // namespace xma

#include "platform/entry.cuh"
