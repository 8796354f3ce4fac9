// y = softmax(scale · q kᵀ) v in FP8, with a scale for each block of 128 tokens.
//
// A chunk's weights are taken against its own largest score, so that each chunk has all of FP8's range. Its product with
// the values is added to the rest in f32, since the tensor cores keep fewer bits of an FP8 sum.
#include "flash.cuh"

namespace xma {

constexpr int BLOCK = 128;
// The largest weight is 2 to this power.
constexpr int LIFT = 8;

struct FlashFp8Arguments {
    Flash flash;
    Tokens y, lse;
    // [batch, heads, blocks]
    const float *q_scales, *k_scales, *v_scales;
};

// Rounds 32 columns. A lane has the sums of columns 2t, 2t + 1, 2t + 8 and 2t + 9 of 16, and must give the instruction 4t to 4t + 3.
DEVICE void round_to_fp8(u32* words, const float* x) {
    const int t = lane() % 4, source = lane() - t + t % 2 * 2 + t / 2;
    UNROLL for (int tile = 0; tile < 2; tile++) {
        // Eight columns each, of the upper row and then the lower.
        u32 halves[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const float* from = x + 8 * tile + 4 * i;
            asm("{ .reg .b16 upper, lower; cvt.rn.satfinite.e4m3x2.f32 upper, %2, %1; cvt.rn.satfinite.e4m3x2.f32 lower, %4, %3; mov.b32 %0, {upper, lower}; }"
                : "=r"(halves[i]) : "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]));
        }
        const u32 one = __shfl_sync(~0u, t % 2 ? halves[1] : halves[0], source), other = __shfl_sync(~0u, t % 2 ? halves[0] : halves[1], source ^ 1);
        words[2 * tile] = __byte_perm(one, other, t / 2 ? 0x1054 : 0x5410), words[2 * tile + 1] = __byte_perm(one, other, t / 2 ? 0x3276 : 0x7632);
    }
}

template <int SIZE, class Y, int MODE> DEVICE void flash_fp8(const FlashFp8Arguments& a) {
    using A = Attend<1, BLOCK, 1, false, SIZE>;
    static_assert(OWN_ROWS == BLOCK, "a job has one scale");
    const Flash& f = a.flash;
    A::run(f, [&](typename A::Consumer& c) {
        float sums[SIZE / 2] = {}, part[SIZE / 2], scores[BLOCK / 2], totals[2] = {};
        // The largest scaled score, times log₂ e. `sums` is `kept` times itself plus `shares` times `part`.
        float offsets[2] = {-infinity(), -infinity()}, kept[2], shares[2];
        u32 weights[BLOCK / 32][4];
        const u32 stream = c.job().batch * f.heads + c.job().head;
        const u32 first_block = stream / f.group * ceil_div(c.job().end, BLOCK) + c.job().first / BLOCK;
        const float q_scale = fabsf(f.scale) * LOG2_E * a.q_scales[stream * f.lines + c.job().token / BLOCK];

        // Each run of weights meets its values as soon as it is made, while the next run's exponentials are under way.
        const auto start_part = [&](int chunk, float k_scale) {
            pin(scores);
            const float v_scale = a.v_scales[first_block + chunk];
            c.release(c.turn, 0);
            if (!c.is_whole(chunk)) {
                if (f.scale < 0) UNROLL for (int i = 0; i < BLOCK / 2; i++) scores[i] = -scores[i];
                c.mask(f, scores, chunk);
            }
            // A scale of 0 would turn hidden scores into NaN.
            const float given = q_scale * k_scale, scale = given < 1e-30f ? 1e-30f : given;
            float finite[2], tops[2];
            if (MODE & 2) {
                UNROLL for (int half = 0; half < 2; half++) {
                    int even = 0x80000000, odd = even;
                    UNROLL for (int i = 2 * half; i < 64; i += 8) {
                        even = max(even, max(__float_as_int(scores[i]), __float_as_int(scores[i + 1])));
                        odd = max(odd, max(__float_as_int(scores[i + 4]), __float_as_int(scores[i + 5])));
                    }
                    tops[half] = __int_as_float(reduce<4>(max(even, odd), [](int x, int y) { return max(x, y); }, (int*)nullptr));
                }
            }
            if (!(MODE & 2) || __any_sync(~0u, (__float_as_int(tops[0]) | __float_as_int(tops[1])) < 0)) tops[0] = largest_in_row(scores, 0), tops[1] = largest_in_row(scores, 1);
            UNROLL for (int half = 0; half < 2; half++) {
                const float largest = tops[half], own = __fmul_rn(largest, scale), before = offsets[half];
                finite[half] = largest == -infinity() ? 0 : largest;
                offsets[half] = fmaxf(before, own);
                const float offset = offsets[half] == -infinity() ? 0 : offsets[half];
                kept[half] = fast_exp2(before - offset), shares[half] = fast_exp2(own - offset - LIFT);
            }
            Powers<LIFT> powers(scores, finite, scale);
            const auto v = Panels<true>::at(ptx::shared_address(A::shared().passing[0][1])) + c.turn.stage * 2 * A::CHUNK_BYTES;
            c.await_turn();
            if (MODE & 1) powers.template raise<64>(scores, 0);
            else {
            UNROLL for (int run = 0; run < BLOCK / 32; run++) {
                powers.template raise<16>(scores, 16 * run);
                round_to_fp8(weights[run], scores + 16 * run);
                pin(weights[run]);
                open_products();
                start_product(f8e4m3{}, part, weights[run], v.slice(run), run > 0);
            }
            commit_products();
            c.pass_turn();
            }
            UNROLL for (int half = 0; half < 2; half++) totals[half] = totals[half] * kept[half] + powers.sum(half) * shares[half], shares[half] *= v_scale;
        };
        const auto add_part = [&](const Turn<A::STAGES>& at) {
            pin(part);
            UNROLL for (int run = 0; run < BLOCK / 32; run++) pin(weights[run]);
            c.release(at, 1);
            rescale(sums, kept);
            UNROLL for (int i = 0; i < SIZE / 2; i++) sums[i] = fmaf(part[i], shares[i / 2 % 2], sums[i]);
        };

        if (f.scale < 0) c.wholes = 0;
        const auto round_weights = [&] { UNROLL for (int run = 0; run < 4; run++) round_to_fp8(weights[run], scores + 16 * run); };
        const auto multiply = [&](const Turn<A::STAGES>& at) {
            const auto v = Panels<true>::at(ptx::shared_address(A::shared().passing[0][1])) + at.stage * 2 * A::CHUNK_BYTES;
            UNROLL for (int run = 0; run < 4; run++) pin(weights[run]);
            open_products();
            UNROLL for (int run = 0; run < 4; run++) start_product(f8e4m3{}, part, weights[run], v.slice(run), run > 0);
            commit_products();
        };
        const auto add = [&](const Turn<A::STAGES>& at, const float (&factors)[2]) {
            await_products<0>();
            pin(part);
            UNROLL for (int run = 0; run < 4; run++) pin(weights[run]);
            c.release(at, 1);
            UNROLL for (int i = 0; i < SIZE / 2; i++) sums[i] = fmaf(part[i], factors[i / 2 % 2], sums[i]);
        };
        if (MODE & 1) { if (c.chunks > 0) {
            float k_scale = a.k_scales[first_block];
            c.await(c.turn, 0);
            c.template start_scores<f8e4m3, SIZE / 32>(scores, 0);
            await_products<0>();
            start_part(0, k_scale);
            round_weights();
            c.pass_turn();
            NO_UNROLL for (int chunk = 1; chunk < c.chunks; chunk++) {
                const auto before = c.turn;
                const float shares_before[2] = {shares[0], shares[1]};
                k_scale = a.k_scales[first_block + chunk];
                c.turn.advance();
                c.await(c.turn, 0), c.await(before, 1);
                c.template start_scores<f8e4m3, SIZE / 32>(scores, 0);
                multiply(before);
                await_products<1>();
                start_part(chunk, k_scale);
                add(before, shares_before);
                round_weights();
                rescale(sums, kept);
                c.pass_turn();
            }
            c.await(c.turn, 1);
            multiply(c.turn);
            add(c.turn, shares);
            c.turn.advance();
        } } else
        if (c.chunks > 0) {
            float k_scale = a.k_scales[first_block];
            c.await(c.turn, 0), c.await(c.turn, 1);
            c.template start_scores<f8e4m3, SIZE / 32>(scores, 0);
            await_products<0>();
            NO_UNROLL for (int chunk = 1; chunk < c.chunks; chunk++) {
                const auto before = c.turn;
                start_part(chunk - 1, k_scale);
                k_scale = a.k_scales[first_block + chunk];
                c.turn.advance();
                c.await(c.turn, 0), c.await(c.turn, 1);
                c.template start_scores<f8e4m3, SIZE / 32>(scores, 0);
                await_products<1>();
                add_part(before);
                await_products<0>();
            }
            start_part(c.chunks - 1, k_scale);
            await_products<0>();
            add_part(c.turn);
            c.turn.advance();
        }
        c.release_own();
        c.template write_softmax<Y>(f, a.y, a.lse, sums, {offsets[0] * (1 / LOG2_E), offsets[1] * (1 / LOG2_E)}, totals);
    });
}

}  // namespace xma

#include "entry.cuh"
