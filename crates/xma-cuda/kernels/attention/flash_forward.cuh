// y = softmax(scale · q kᵀ) v, for a positive scale.
// A chunk's softmax runs while the weights of the chunk before it are multiplied by their values.
#pragma once
#include "attention/flash.cuh"

namespace xma {

template <int KEY, int VALUE, int CHUNK> using ForwardLayout = FlashLayout<KEY / 64, VALUE / 64, CHUNK, 1, false>;

// One job. With ADJUSTS there may be a softcap or ALiBi, and with DROPS there is dropout.
template <bool ADJUSTS, bool DROPS, class T, class Layout>
DEVICE void attend(FlashConsumer<Layout>& c, const Flash& f, const Tokens& y, const Tokens& lse) {
    constexpr int KEY = 64 * Layout::panels(0);
    constexpr int VALUE = 64 * Layout::panels(1);
    constexpr int CHUNK = Layout::CHUNK;
    const float scale = f.scale * LOG2_E;
    float sums[VALUE / 2] = {};
    float scores[CHUNK / 2];
    float largest[2] = {-infinity(), -infinity()};
    float totals[2] = {};
    float factors[2];
    u32 weights[CHUNK / 4];
    const auto softmax = [&](int chunk) {
        fence_registers(scores);
        c.release(c.pipe, 0);
        if (chunk == c.chunks - 1) c.release_resident();
        if (ADJUSTS) c.adjust(f, scores, chunk, c.job().head, [](int, float) {});
        c.mask(f, scores, chunk);
        float finite[2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            const float before = largest[half];
            largest[half] = fmaxf(before, largest_in_row(scores, half));
            finite[half] = largest[half] == -infinity() ? 0 : largest[half];
            factors[half] = fast_exp2((before - finite[half]) * scale);
        }
        float offsets[2] = {-finite[0] * scale, -finite[1] * scale};
        const bool is_far[2] = {fabsf(offsets[0]) > FARTHEST_OFFSET, fabsf(offsets[1]) > FARTHEST_OFFSET};
        if (__any_sync(~0u, is_far[0] || is_far[1])) {
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                scores[i] -= is_far[i / 2 % 2] ? finite[i / 2 % 2] : 0;
            }
            UNROLL
            for (int half = 0; half < 2; half++) {
                if (is_far[half]) offsets[half] = 0;
            }
        }
        c.await_exp_unit();
        const Floats<2> terms = exponentiate(scores, scale, offsets);
        UNROLL
        for (int half = 0; half < 2; half++) {
            totals[half] = fmaf(totals[half], factors[half], terms.v[half]);
        }
        if constexpr (DROPS) {
            const auto is_kept = c.kept_elements(f, chunk, c.job().head);
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                if (!is_kept(i)) scores[i] = 0;
            }
        }
    };

    if (c.chunks == 0) {
        c.release_resident();
    } else {
        c.await(c.pipe, 0);
        c.template start_scores<T, KEY / 16>(scores, 0);
        wgmma_wait<0>();
        softmax(0);
        round_all<T>(weights, scores);
        c.release_exp_unit();
        NO_UNROLL
        for (int chunk = 1; chunk < c.chunks; chunk++) {
            const auto before = c.pipe;
            c.pipe.advance();
            c.await(c.pipe, 0);
            c.await(before, 1);
            c.template start_scores<T, KEY / 16>(scores, 0);
            c.template start_sum<T>(sums, weights, before, 1);
            wgmma_wait<1>();
            softmax(chunk);
            wgmma_wait<0>();
            fence_registers(sums);
            fence_registers(weights);
            c.release(before, 1);
            round_all<T>(weights, scores);
            if (__any_sync(~0u, factors[0] != 1 || factors[1] != 1)) {
                UNROLL
                for (int i = 0; i < VALUE / 2; i++) {
                    sums[i] *= factors[i / 2 % 2];
                }
            }
            c.release_exp_unit();
        }
        c.await(c.pipe, 1);
        c.template start_sum<T>(sums, weights, c.pipe, 1);
        wgmma_wait<0>();
        fence_registers(sums);
        c.release(c.pipe, 1);
        c.pipe.advance();
    }
    c.template write_softmax<T>(f, y, lse, sums, {largest[0] * f.scale, largest[1] * f.scale}, totals,
                                DROPS ? f.dropout.boost : 1);
}

}  // namespace xma
