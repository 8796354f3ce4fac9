// Rows of x rounded to bytes for byte_gemm: to E4M3 for an FP8 weight, or to integers for an INT8 one. Each token has a
// scale for each step of 128 columns, so that an outlier costs only its neighbours their digits.
#pragma once
#include "quantized/products.cuh"

namespace xma {

constexpr int ROUNDED_COLUMNS = 128;
constexpr int BYTE_TOKENS = 128;

// Of 128 columns of a tile of tokens. Integers also have their sum, which meets the weight's zero point.
template <int F> struct TokenScales {
    float scales[BYTE_TOKENS];
    i32 sums[BYTE_TOKENS];
};

// Loading scales takes shared memory's time from the tensor cores. Floats lose nothing by a power of four, which is the
// top byte of an f32. The 32 tokens of a lane lie together.
template <> struct TokenScales<FP8> {
    u8 powers[BYTE_TOKENS];

    static DEVICE int place_of(int token) { return token % 8 / 2 * 32 + token / 8 * 2 + token % 2; }
};

// The room that either kind has.
constexpr int TOKEN_SCALES_BYTES = 8 * BYTE_TOKENS;
static_assert(sizeof(TokenScales<INT8>) == TOKEN_SCALES_BYTES, "the host allocates by this");

struct RoundedX {
    // [tokens, steps, 128].
    u8* codes;
    // [tiles of tokens, steps].
    u8* scales;
    i64 steps;

    template <int F> DEVICE TokenScales<F>* scales_of(i64 token) const {
        return (TokenScales<F>*)scales + token / BYTE_TOKENS * steps;
    }

    // Neighbouring lanes with N columns each round one step of one token, whose magnitudes are at most `largest`. The
    // whole warp must call this.
    template <int F, int N> DEVICE void round(Floats<N> x, float largest, u32 token, u32 step, bool is_written) const {
        constexpr int LANES = ROUNDED_COLUMNS / N;
        const float least = largest * (1 / (F == FP8 ? LARGEST_F8 : 127));
        const bool writes_scale = is_written && lane() % LANES == 0;
        TokenScales<F>& own = scales_of<F>(token)[step];
        Words<N / 4> bytes = {};
        if constexpr (F == FP8) {
            const u32 power = greater<u32>((bit_cast<u32>(least) + 0xffffff) >> 24, 1);
            // What is not finite shows in the codes.
            const float inverse = least <= LARGEST ? bit_cast<float>((127 - power) << 24) : not_a_number();
            UNROLL
            for (int i = 0; i < N; i++) {
                x.v[i] *= inverse;
            }
            bytes = bit_cast<Words<N / 4>>(narrow<f8e4m3>(x));
            if (writes_scale) own.powers[own.place_of(token % BYTE_TOKENS)] = power & 127;
        } else {
            const float scale = least < 0x1p-126f ? 0x1p-126f : least;
            const float inverse = fast_reciprocal(scale);
            int sum = 0;
            UNROLL
            for (int i = 0; i < N; i++) {
                const int code = __float2int_rn(x.v[i] * inverse);
                bytes.v[i / 4] |= (u32)(code & 255) << 8 * (i % 4);
                sum += code;
            }
            sum = sum_over<LANES>(sum);
            if (writes_scale) {
                own.scales[token % BYTE_TOKENS] = scale;
                own.sums[token % BYTE_TOKENS] = sum;
            }
        }
        if (is_written) store_words(codes + (token * steps + step) * ROUNDED_COLUMNS + lane() % LANES * N, bytes);
    }
};

}  // namespace xma
