// A warp's products of two tiles of a quantised weight with a few rows of x, on the matrix cores.
//
// The levels become fragments exactly, and the scales are applied in f32 to the sums of the columns that share them:
//
//   Σ x · weight = scale · Σ x · (level + BIAS) − ((zero + BIAS) · scale + least) · Σ x
//
// Σ x is a product with ones.
#pragma once
#include "basic/project.cuh"
#include "quantized/weight.cuh"

namespace xma {

// A product's sum may take its columns in any order that both operands share. Of each half of a block, a lane takes
// whole quads. It takes neighbouring rows too.
template <class T> struct Lane {
    static constexpr int QUADS = sizeof(Fragment<T>) / sizeof(u32) / LANE_ROWS / 2;

    static DEVICE int first_quad() { return QUADS == 4 ? 0 : tile_column(0) * LANE_ROWS / 4; }
    static DEVICE int first_row() { return lane_row(0) * LANE_ROWS; }

    // body(row, quad) gives four elements.
    template <class Body> static DEVICE Fragment<T> fragment(Body body) {
        Fragment<T> fragment;
        UNROLL
        for (int i = 0; i < LANE_ROWS * QUADS; i++) {
            const int at = i / LANE_ROWS * 2 * LANE_ROWS + i % LANE_ROWS;
            const Words<2> four = body(i % LANE_ROWS, i / LANE_ROWS);
            fragment.r[at] = four.v[0];
            fragment.r[at + LANE_ROWS] = four.v[1];
        }
        return fragment;
    }

    static DEVICE Fragment<T> ones() {
        constexpr u32 PAIR = same<T, f16> ? 0x3c003c00 : 0x3f803f80;
        return fragment([](int, int) { return Words<2>{{PAIR, PAIR}}; });
    }
};

template <int F, class T> struct Levels {
    // Integers that fit the mantissa are put there, under the exponent of this.
    static constexpr float BIAS = Format<F>::HAS_FLOAT_LEVELS ? 0 : same<T, f16> ? 1024 : Format<F>::BITS < 8 ? 128 : 0;

    static DEVICE u32 pair_of(u32 quad, int pair) {
        if constexpr (BIAS > 0) {
            return spread_bytes(quad, pair, same<T, f16> ? 0x64 : 0x43);
        } else if constexpr (Format<F>::HAS_FLOAT_LEVELS) {
            const u32 halves = f8_pair_to_f16(quad >> 16 * pair & 0xffff);
            return same<T, f16> ? halves : round_pair<T>(widen_half<f16>(halves, false), widen_half<f16>(halves, true));
        } else {
            // bf16 has no room for the bias. This is faster than a conversion from integers.
            const u32 halves = spread_bytes(quad, pair, 0x64);
            return round_pair<T>(widen_half<f16>(halves, false) - 1024, widen_half<f16>(halves, true) - 1024);
        }
    }

    // One half of a StoredBlock.
    template <class Block> static DEVICE Fragment<T> fragment(const Block& stored, int half) {
        return Lane<T>::fragment([&](int r, int q) {
            const u32 quad = stored.quad(r, half, Lane<T>::first_quad(), q);
            return Words<2>{{pair_of(quad, 0), pair_of(quad, 1)}};
        });
    }
};

// Adds what a sum of products of x with the levels, each plus `bias`, is worth.
template <int F> DEVICE float add_worth(float sum, float dot, float x_sum, const Scales& scales, int half, float bias) {
    const float scale = scales.of_halves[half];
    sum += scale * dot;
    return Format<F>::HAS_FLOAT_LEVELS ? sum : sum - ((scales.zero + bias) * scale + scales.least) * x_sum;
}

// Of the values of LANES neighbouring lanes. As integers, NaN is the largest.
template <int LANES, int N> DEVICE float largest_magnitude(const Floats<N>& x) {
    u32 largest = 0;
    UNROLL
    for (int i = 0; i < N; i++) {
        largest = greater(largest, bit_cast<u32>(x.v[i]) & 0x7fffffff);
    }
    return bit_cast<float>(max_over<LANES>(largest));
}

// Each warp's sums. A row is padded, so that a lane's stores spread over the banks.
template <int TOKENS, int WARP_COUNT> struct PairSums {
    float sums[WARP_COUNT][TOKENS][2 * TILE + 4];

    // The totals of some warps for a pair whose first row is in tile `first_tile`.
    DEVICE void add_up(float (&h)[2], const Pair& pair, u32 first_tile, int token, int first_warp, int warps) const {
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int column = (pair.rows[i] / TILE == first_tile ? 0 : TILE) + pair.rows[i] % TILE;
            h[i] = 0;
            UNROLL_BY(4)
            for (int w = first_warp; w < first_warp + warps; w++) {
                h[i] += sums[w][token][column];
            }
        }
    }
};

// The two tiles that hold the 16 pairs from `first_pair` on. At the weight's end they may be the same.
template <int OUTPUT> DEVICE u32 tile_of_pairs(const ProjectArguments& a, u32 first_pair, int which) {
    const u32 first_row = pair_at<OUTPUT>(a, first_pair).rows[0];
    return (which ? pair_at<OUTPUT>(a, first_pair + TILE - 1).rows[1] : first_row) / TILE;
}

// One warp's sums of two tiles of the weight, for up to 32 tokens.
template <int TOKENS, class T> struct TilePairSums {
    static constexpr int TOKEN_TILES = ceil_div(TOKENS, TILE);
    Accumulator sums[2][TOKEN_TILES] = {};

    // Elements that no token has are left alone, so that their instructions can go.
    static DEVICE constexpr bool is_used(int e) { return TOKENS > 8 || !(e & column_element_mask(8)); }

    // Adds SPAN blocks that lie in one group. block(d, tile) gives a StoredBlock, and x(d, half, token tile) a
    // fragment.
    template <int SPAN, int F, class Block, class X>
    DEVICE void add(const StoredGroup<F, LANE_ROWS> (&groups)[2], Block block, X x) {
        // The halves of blocks that have the same scales.
        constexpr int RUN = Format<F>::SCALE_BYTES == 0 ? 2 * SPAN : 2 / Format<F>::PARTS;
        UNROLL
        for (int first = 0; first < 2 * SPAN; first += RUN) {
            Accumulator dots[2][TOKEN_TILES] = {};
            Accumulator x_sums[TOKEN_TILES] = {};
            UNROLL
            for (int half = first; half < first + RUN; half++) {
                const Fragment<T> weights[2] = {Levels<F, T>::fragment(block(half / 2, 0), half % 2),
                                                Levels<F, T>::fragment(block(half / 2, 1), half % 2)};
                UNROLL
                for (int u = 0; u < TOKEN_TILES; u++) {
                    const Fragment<T> tokens = x(half / 2, half % 2, u);
                    multiply_add(dots[0][u], weights[0], tokens);
                    multiply_add(dots[1][u], weights[1], tokens);
                    if constexpr (!Format<F>::HAS_FLOAT_LEVELS) multiply_add(x_sums[u], Lane<T>::ones(), tokens);
                }
            }
            each_element([&](int t, int u, int e) {
                const Scales scales = block(first / 2, t).scales(which_row(e), groups[t]);
                float& sum = sums[t][u].v[e];
                sum = add_worth<F>(sum, dots[t][u].v[e], x_sums[u].v[e], scales, first % 2, Levels<F, T>::BIAS);
            });
        }
    }

    DEVICE void store(float (&to)[TOKENS][2 * TILE + 4]) const {
        each_element([&](int t, int u, int e) {
            const int token = u * TILE + tile_column(e);
            if (token < TOKENS) to[token][t * TILE + Lane<T>::first_row() + which_row(e)] = sums[t][u].v[e];
        });
    }

    // Calls body(tile, token tile, element).
    template <class Body> static DEVICE void each_element(Body body) {
        UNROLL
        for (int i = 0; i < 2 * TOKEN_TILES * PER_LANE; i++) {
            if (is_used(i % PER_LANE)) body(i / PER_LANE % 2, i / PER_LANE / 2, i % PER_LANE);
        }
    }
};

}  // namespace xma
