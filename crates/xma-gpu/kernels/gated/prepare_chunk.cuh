// What a warp works out from a chunk's queries, keys and gates, before the state reaches it.
//
// With G the running sum of g within the chunk, and D[i][j] = exp(G[i] − G[j]) for j ≤ i:
//
//   scores[i][j] = D[i][j] · q[i]·k[j]
//   solver       = (I + L)⁻¹, where L[i][j] = D[i][j] · k[i]·k[j] for j < i
//
// Forward scales column j of both by beta[j]. The reverse scan scales row i of L by beta[i], and reads both transposed.
// Queries and keys stay as they came: their norms and the scale go into these matrices and into the tokens' factors.
#pragma once
#include "gated/tiles.cuh"

namespace xma {

struct alignas(16) PreparedChunk {
    // The scores, and the solver transposed.
    Stash<T, 2> tiles;
    // For each token: what its query and its key read of the state before the chunk, and what its key leaves in the
    // state after it.
    float query[TILE], read[TILE], write[TILE], strength[TILE];
    // Over the whole chunk.
    float decay;
};

struct alignas(16) PreparerScratch {
    Padded<float, TILE, TILE> lower;
    float sums[TILE], query[TILE], key[TILE], row[TILE], column[TILE];
};

// Lane t makes column t of (I + L)⁻¹ by substitution. That must be in f32: with nearly parallel keys, 16 bits blow up.
DEVICE void invert(const Padded<float, TILE, TILE>& lower, const Strided<T>& transposed_inverse) {
    const int t = lane() % TILE;
    Floats<8> x[2];
    UNROLL
    for (int i = 0; i < TILE; i++) {
        float sum = i == t;
        UNROLL
        for (int first = 0; first < i; first += 4) {
            const Floats<4> l = load_floats<4, true>(lower[i] + first, 4);
            UNROLL
            for (int j = first; j < lesser(first + 4, i); j++) {
                sum = fmaf(-l.v[j - first], x[j / 8].v[j % 8], sum);
            }
        }
        x[i / 8].v[i % 8] = sum;
    }
    if (lane() >= TILE) return;
    *(Pack<T, 8>*)transposed_inverse.piece(t, 0).get() = narrow<T>(x[0]);
    *(Pack<T, 8>*)transposed_inverse.piece(t, 1).get() = narrow<T>(x[1]);
}

// `rows` has the keys, and under them any queries.
// Lane t, and its twins among the higher lanes, brings token t's gates and gets its factors back.
template <int SCAN, int DEPTH, bool DELTA, bool NORMALIZE, class Rows>
DEVICE TokenFactors prepare_chunk(const GatedArguments& a, const Rows& rows, float log_decay, float strength,
                                  PreparerScratch& scratch, PreparedChunk& prepared) {
    constexpr bool HAS_QUERIES = SCAN != RESIDUALS;
    Accumulator qq = {};
    Accumulator qk = {};
    Accumulator kk = {};
    UNROLL
    for (int d = 0; d < DEPTH; d += TILE) {
        const Fragment<T> keys = load_fragment<RIGHT, false>(rows.tile(0, d));
        if (DELTA || NORMALIZE) multiply_add(kk, keys, keys);
        if (!HAS_QUERIES) continue;
        const Fragment<T> queries = load_fragment<LEFT, false>(rows.tile(TILE, d));
        multiply_add(qk, queries, keys);
        if (NORMALIZE) multiply_add(qq, queries, queries);
    }

    const int t = lane() % TILE;
    TokenFactors token = {log2_decay_of(log_decay), strength, a.scale, 1};
    if (NORMALIZE) {
        each_on_diagonal(qq, [&](int row, float square) { scratch.query[row] = square; });
        each_on_diagonal(kk, [&](int row, float square) { scratch.key[row] = square; });
        sync_warp();
        token.query *= rsqrtf(scratch.query[t] + a.eps);
        token.key = rsqrtf(scratch.key[t] + a.eps);
        sync_warp();
    }
    const PrefixSum sum = prefix_sum<TILE>(token.log2_decay);
    if (lane() < TILE) {
        const float since_start = fast_exp2(sum.inclusive);
        const float column = SCAN == REVERSE ? token.key : token.key * strength;
        scratch.sums[t] = sum.inclusive;
        scratch.query[t] = token.query;
        scratch.row[t] = SCAN == REVERSE ? token.key * strength : token.key;
        scratch.column[t] = column;
        prepared.query[t] = token.query * since_start;
        prepared.read[t] = token.key * since_start;
        prepared.write[t] = column * fast_exp2(sum.total - sum.inclusive);
        prepared.strength[t] = strength;
        if (t == 0) prepared.decay = fast_exp2(sum.total);
    }
    sync_warp();

    UNROLL
    for (int e = 0; e < PER_LANE; e++) {
        const int i = tile_row(e);
        const int j = tile_column(e);
        const float weight = fast_exp2(scratch.sums[i] - scratch.sums[j]) * scratch.column[j];
        qk.v[e] = j <= i ? qk.v[e] * weight * scratch.query[i] : 0;
        kk.v[e] *= weight * scratch.row[i];
    }
    if (HAS_QUERIES) store_fragment(prepared.tiles[0], to_fragment<T>(qk));
    if (DELTA) {
        // Only the part below the diagonal is read.
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            *scratch.lower.at(tile_row(e), tile_column(e)).get() = kk.v[e];
        }
        sync_warp();
        invert(scratch.lower, prepared.tiles[1]);
    }
    return token;
}

}  // namespace xma
