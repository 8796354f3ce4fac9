// Attention's gradients, which it sets, for a positive scale. With p = exp(scores − lse) and ds = p · (dy vᵀ − mean):
//   dq = scale · ds k;  dk = scale · dsᵀ q;  dv = pᵀ dy
// q and dy are resident in one pass, and k and v in another, so each gradient is summed by one warp in a fixed order.
#include "attention/flash.cuh"

namespace xma {

struct FlashBackwardArguments {
    Flash flash;
    // dq or dk.
    Tokens dscored, dv;
    // [query heads, tokens]
    const Normaliser* normalisers;
    i64 tokens;
};

template <int SIZE, int CHUNK, bool BY_KEYS> using BackwardPass = FlashPass<SIZE / 64, CHUNK, 2, BY_KEYS>;

template <int SIZE, int CHUNK, bool BY_KEYS, class T>
KERNEL void flash_backward(const FlashBackwardArguments& a,
                           typename BackwardPass<SIZE, CHUNK, BY_KEYS>::Shared& shared) {
    using Pass = BackwardPass<SIZE, CHUNK, BY_KEYS>;
    const float scale = a.flash.scale * LOG2_E;
    const auto consume = [&](typename Pass::Consumer& c) {
        float dscored[SIZE / 2] = {};
        float dv[SIZE / 2] = {};
        Normaliser resident[2];
        if (!BY_KEYS) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                resident[half] = a.normalisers[c.job().head * a.tokens + c.job().batch * a.flash.resident.length +
                                               c.job().token + lesser(c.row(half), c.job().rows - 1)];
            }
        }
        // That of the query of accumulator element i.
        const auto normaliser = [&](int i) {
            return BY_KEYS ? shared.normalisers[c.pipe.stage][i / 4 * 8 + lane() % 4 * 2 + i % 2] : resident[i / 2 % 2];
        };

        const int iterations = BY_KEYS ? c.chunks * a.flash.group : c.chunks;
        if (iterations == 0) c.release_resident();
        NO_UNROLL
        for (int iteration = 0, chunk = 0; iteration < iterations;
             iteration++, chunk = chunk + 1 == c.chunks ? 0 : chunk + 1) {
            float p[CHUNK / 2], ds[CHUNK / 2];
            u32 rounded_p[CHUNK / 4], rounded_ds[CHUNK / 4];
            c.await(c.pipe, 0);
            c.await(c.pipe, 1);
            c.template start_scores<T, SIZE / 16>(p, 0);
            c.template start_scores<T, SIZE / 16>(ds, 1);
            wgmma_wait<1>();
            fence_registers(p);
            c.mask(a.flash, p, chunk);
            c.await_exp_unit();
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                p[i] = fast_exp2(fmaf(p[i], scale, -normaliser(i).lse));
            }
            wgmma_wait<0>();
            fence_registers(ds);
            if (iteration == iterations - 1) c.release_resident();
            if (!BY_KEYS) c.release(c.pipe, 1);
            UNROLL
            for (int i = 0; i < CHUNK / 2; i++) {
                ds[i] = p[i] * (ds[i] - normaliser(i).mean);
            }
            round_all<T>(rounded_ds, ds);
            c.release_exp_unit();
            c.template start_sum<T>(dscored, rounded_ds, c.pipe, 0);
            if (BY_KEYS) {
                round_all<T>(rounded_p, p);
                c.template start_sum<T>(dv, rounded_p, c.pipe, 1);
            }
            wgmma_wait<0>();
            fence_registers(dscored);
            fence_registers(rounded_ds);
            if (BY_KEYS) {
                fence_registers(dv);
                fence_registers(rounded_p);
                c.release(c.pipe, 1);
            }
            c.release(c.pipe, 0);
            c.pipe.advance();
        }
        c.template write<T>(a.dscored, a.flash.size, dscored, {a.flash.scale, a.flash.scale});
        if (BY_KEYS) c.template write<T>(a.dv, a.flash.size, dv, {1, 1});
    };
    Pass::run(a.flash, shared, consume, a.normalisers, a.tokens);
}

}  // namespace xma

#include "platform/entry.cuh"
