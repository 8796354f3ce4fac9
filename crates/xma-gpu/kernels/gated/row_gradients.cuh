// What the kernels that take a span of tokens share. Each of their warps has a block of 16 of its tokens.
#pragma once
#include "gated/tiles.cuh"

namespace xma {

// Rows of a triangle of tiles differ in length. Warps that are four apart share a scheduler, so they get a short and a
// long one.
template <class Products> DEVICE int own_block() {
    const int own = Products::uniform(warp());
    return own < 4 ? own : WARPS + 3 - own;
}

// This thread's share of the sum of two matrices' product, element by element.
template <int ROWS, int COLUMNS> DEVICE float overlap(const Cores<ROWS, COLUMNS>& a, const Cores<ROWS, COLUMNS>& b) {
    constexpr int PIECES = ROWS * COLUMNS / 8;
    float sum = 0;
    UNROLL
    for (int first = 0; first < PIECES; first += THREADS) {
        const u32 piece = first + own_thread();
        if (PIECES % THREADS && piece >= PIECES) break;
        const Floats<8> x = widen(((const Pack<T, 8>*)a.v)[piece]);
        const Floats<8> y = widen(((const Pack<T, 8>*)b.v)[piece]);
        UNROLL
        for (int i = 0; i < 8; i++) {
            sum = fmaf(x.v[i], y.v[i], sum);
        }
    }
    return sum;
}

// A number for each of a lane's rows of a tile.
struct RowNumbers {
    float v[LANE_ROWS];
};

DEVICE Fragment<T> by_rows(const Fragment<T>& fragment, const RowNumbers& factors) {
    Accumulator tile = to_accumulator(fragment);
    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        tile.v[e] *= factors.v[which_row(e)];
    }
    return to_fragment<T>(tile);
}

// The product of each row of `tiles` with that of the fragments that other(tile) gives.
template <int N, class Other> DEVICE RowNumbers row_dots(const Accumulator (&tiles)[N], Other other) {
    RowNumbers dots = {};
    UNROLL
    for (int d = 0; d < N; d++) {
        const Accumulator x = to_accumulator(other(d));
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            dots.v[which_row(e)] = fmaf(x.v[e], tiles[d].v[e], dots.v[which_row(e)]);
        }
    }
    UNROLL
    for (int r = 0; r < LANE_ROWS; r++) {
        dots.v[r] = sum_along_row(dots.v[r]);
    }
    return dots;
}

// The gradients of a warp's queries or keys, summed over the heads so far.
template <int CHANNELS> struct RowGradients {
    static constexpr int DEEP = CHANNELS / TILE;

    Accumulator tiles[DEEP] = {};

    // Each row's product with its own query or key.
    template <class Rows> DEVICE RowNumbers dots_with(const Rows& rows, int top) const {
        return row_dots(tiles, [&](int d) { return load_fragment<LEFT, false>(rows.tile(top, d * TILE)); });
    }

    template <class Rows> DEVICE void store(Rows& rows, int top) const {
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            store_fragment(rows.tile(top, d * TILE), to_fragment<T>(tiles[d]));
        }
    }

    // Adds the warp's row of a lower triangle of scores, or its column, times `rows`.
    template <class Products, bool IS_COLUMN, class Scores, class Rows>
    DEVICE void add_scores(const Scores& stash, int block, const Rows& rows) {
        constexpr int GROUP = Products::GROUP;
        const int group_start = block / GROUP * GROUP;
        NO_UNROLL
        for (int first = IS_COLUMN ? group_start : 0; first < (IS_COLUMN ? WARPS : group_start + GROUP);
             first += GROUP) {
            Fragment<T> scores[GROUP] = {};
            UNROLL
            for (int i = 0; i < GROUP; i++) {
                const int row = IS_COLUMN ? first + i : block;
                const int column = IS_COLUMN ? block : first + i;
                if (GROUP == 1 || column <= row)
                    scores[i] = load_fragment<LEFT, IS_COLUMN>(stash[triangle(row) + column]);
            }
            Products::begin(tiles, scores);
            UNROLL
            for (int i = 0; i < GROUP; i++) {
                Products::times_columns(tiles, scores[i], rows, (first + i) * TILE);
            }
            Products::commit();
            Products::await(tiles, scores);
        }
    }

    // Takes each row's product with its own query or key, and adds how far that has moved to `sums`.
    template <class Rows>
    DEVICE void add_change(float* sums, float sign, float* dots, const Rows& rows, int top) const {
        const RowNumbers now = dots_with(rows, top);
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const float dot = now.v[r];
            if (lane() & ROW_MATES) continue;
            sums[top + lane_row(r)] += sign * (dot - dots[top + lane_row(r)]);
            dots[top + lane_row(r)] = dot;
        }
    }

    // A row of unit length cannot move along itself. `factors` are `scale` over the rows' norms.
    template <class Rows>
    DEVICE void through_norms(const float* dots, const float* factors, float scale, const Rows& rows, int top) {
        RowNumbers along;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const float inverse_norm = scale == 0 ? 0 : factors[top + lane_row(r)] / scale;
            along.v[r] = dots[top + lane_row(r)] * inverse_norm * inverse_norm;
        }
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            const Accumulator x = to_accumulator(load_fragment<LEFT, false>(rows.tile(top, d * TILE)));
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                tiles[d].v[e] = fmaf(-along.v[which_row(e)], x.v[e], tiles[d].v[e]);
            }
        }
    }
};

}  // namespace xma
