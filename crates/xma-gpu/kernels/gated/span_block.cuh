// dq, dk and dg of one span of tokens, on the matrix cores. The scans have left the state before the span, the gradient
// of the state after it, z and dv. With G the running sum of g in the span, and D[i][j] = exp(G[i] − G[j]):
//
//   dq[i]  = exp(G[i]) · state dy[i]          + Σ P[i][j] k[j]     P[i][j] =  D[i][j] beta[j] dy[i]·z[j], for j ≤ i
//   dk[i]  = −exp(G[i]) · state dv[i]         + Σ A[i][j] k[j]     A[i][j] = −D[i][j] beta[j] dv[i]·z[j], for j < i
//   dk[j] += D[last][j] beta[j] dstate z[j]   + Σ P[i][j] q[i] + A[i][j] k[i]
//
// The first two lines are what queries and the delta rule's keys read, and the third is what keys write. dg[t] is the
// sum of all that is written before t and read from t on. That is a difference of sums over the rows and the columns
// of P and A. Both come from the same rounded matrices, so the difference loses only f32's last bits.
//
// A block takes CHANNELS channels of one key head, for each of the heads that share it in turn, and a warp takes 16
// tokens. A pass streams the values' axis through STAGES buffers. The delta rule has a pass for A before the one for P.
#pragma once
#include "gated/row_gradients.cuh"
#include "gated/span_loader.cuh"

namespace xma {

template <class Plan, class Products, class Loader> struct SpanJob {
    using Stage = typename Plan::Stage;
    static constexpr int SPAN = Plan::SPAN;
    static constexpr int CHANNELS = Plan::CHANNELS;
    static constexpr int STEP = Plan::STEP;
    static constexpr int BLOCKS = Plan::BLOCKS;
    static constexpr int DEEP = CHANNELS / TILE;
    static constexpr bool DELTA = Plan::DELTA;

    const GatedArguments& a;
    typename Plan::Shared& shared;
    Loader loader;
    int block = own_block<Products>();
    RowGradients<CHANNELS> dq, dk;

    DEVICE int top() const { return block * TILE; }

    // Fills in this warp's tokens of the head's tables.
    DEVICE void begin_head(const Stage& stage) {
        float before = 0;
        UNROLL
        for (int first = 0; first < SPAN; first += WARP) {
            const float g = stage.factors[first + lane()].log2_decay;
            before += first + lane() < top() ? g : 0;
        }
        const int t = top() + lane() % TILE;
        const TokenFactors token = stage.factors[t];
        const float sum = sum_over<WARP>(before) + prefix_sum<TILE>(token.log2_decay).inclusive;
        if (lane() < TILE) {
            shared.sums[t] = sum;
            shared.writer[t] = token.key * token.strength;
            shared.query[t] = token.query;
            shared.reader[t] = -token.key;
            shared.within[t] = 0;
            shared.beyond[t] = 0;
        }
        sync_block();
    }

    // The pass for P, which also takes what the keys write past the span; or without QUERIES, the pass for A.
    template <bool QUERIES> DEVICE void pass(int head) {
        RowGradients<CHANNELS>& readers = QUERIES ? dq : dk;
        const float* reader_factors = QUERIES ? shared.query : shared.reader;
        Accumulator scores[BLOCKS] = {};
        float through = 0;
        NO_UNROLL
        for (int step = 0; step < loader.steps(); step++) {
            const Stage& stage = loader.next_stage(step * STEP, QUERIES != DELTA && head == 0 && step == 0);
            if (QUERIES != DELTA && step == 0) begin_head(stage);
            RowNumbers from_start, to_end;
            UNROLL
            for (int r = 0; r < LANE_ROWS; r++) {
                const int t = top() + lane_row(r);
                from_start.v[r] = reader_factors[t] * fast_exp2(shared.sums[t]);
                to_end.v[r] = shared.writer[t] * fast_exp2(shared.sums[SPAN - 1] - shared.sums[t]);
            }
            // A tile of x as it is and as it reads the state, and one of z as it writes to the next.
            using Operands = Fragment<T>[2 + QUERIES];
            Operands operands[2];
            const auto load = [&](Operands& to, int left) {
                to[0] = load_fragment<LEFT, false>(stage.x.tile(top(), left));
                if constexpr (QUERIES) to[2] = by_rows(load_fragment<LEFT, false>(stage.z.tile(top(), left)), to_end);
                to[1] = by_rows(to[0], from_start);
            };
            load(operands[0], 0);
            UNROLL
            for (int part = 0; part < STEP / TILE; part++) {
                Operands& x = operands[part % 2];
                Products::begin(x, scores, dq.tiles, dk.tiles);
                Products::times_rows(scores, x[0], stage.z, part * TILE, block + 1);
                Products::times_columns(readers.tiles, x[1], stage.state, part * TILE);
                if constexpr (QUERIES) Products::times_columns(dk.tiles, x[2], stage.dstate, part * TILE);
                Products::commit();
                if (part + 1 < STEP / TILE) {
                    load(operands[1 - part % 2], (part + 1) * TILE);
                } else if (QUERIES) {
                    through += overlap(stage.state, stage.dstate);
                }
                Products::await(x, scores, dq.tiles, dk.tiles);
            }
        }

        store_scores<QUERIES>(scores, reader_factors);
        loader.await_keys();
        if (QUERIES) {
            dk.add_change(shared.beyond, 1, shared.key_dots, shared.k, top());
            through = sum_over<WARP>(through);
            if (lane() == 0) shared.through[block] = through;
        }
        sync_block();

        const auto& rows = QUERIES ? shared.q : shared.k;
        readers.template add_scores<Products, false>(shared.scores, block, shared.k);
        readers.add_change(shared.within, 1, QUERIES ? shared.query_dots : shared.key_dots, rows, top());
        dk.template add_scores<Products, true>(shared.scores, block, rows);
        dk.add_change(shared.within, -1, shared.key_dots, shared.k, top());
    }

    // Weighs and masks this warp's row of scores. Several tiles go at once, so that their loads overlap.
    template <bool HAS_DIAGONAL> DEVICE void store_scores(Accumulator (&scores)[BLOCKS], const float* reader_factors) {
        constexpr int AT_ONCE = 4;
        RowNumbers sums, factors;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            sums.v[r] = shared.sums[top() + lane_row(r)];
            factors.v[r] = reader_factors[top() + lane_row(r)];
        }
        UNROLL
        for (int first = 0; first < BLOCKS; first += AT_ONCE) {
            if (first > block) break;
            UNROLL
            for (int j = first; j < first + AT_ONCE; j++) {
                UNROLL
                for (int e = 0; e < PER_LANE; e++) {
                    const int column = j * TILE + tile_column(e);
                    const float decay = fast_exp2(sums.v[which_row(e)] - shared.sums[column]);
                    const float weighed = scores[j].v[e] * (decay * shared.writer[column] * factors.v[which_row(e)]);
                    scores[j].v[e] = column < top() + tile_row(e) + HAS_DIAGONAL ? weighed : 0;
                }
            }
            UNROLL
            for (int j = first; j < first + AT_ONCE; j++) {
                if (j <= block) store_fragment(shared.score(block, j), to_fragment<T>(scores[j]));
            }
        }
    }

    // dg[t] = Σ within[i] for i ≥ t, + Σ beyond[j] for j < t, + what passes through the whole span.
    DEVICE void write_decay_gradients(int head) {
        const SpanWork& work = shared.work;
        float others = lane() < BLOCKS ? shared.through[lane()] * fast_exp2(shared.sums[SPAN - 1]) : 0;
        UNROLL
        for (int first = 0; first < SPAN; first += WARP) {
            others += first + lane() < top() ? shared.beyond[first + lane()] : shared.within[first + lane()];
        }
        const int t = top() + lane() % TILE;
        const float passed = lane() % TILE == 0 ? 0 : shared.beyond[t - 1] - shared.within[t - 1];
        const float dg = sum_over<WARP>(others) + prefix_sum<TILE>(passed).inclusive;
        if (lane() >= TILE || t >= work.tokens) return;
        work.dlog_decay[t * a.dlog_decay.token_stride + head * Plan::KEY_PARTS] = t == 0 && work.starts_empty ? 0 : dg;
    }

    // The tiles take turns in the first registers, which keeps the code short.
    DEVICE void write_parts(RowGradients<CHANNELS>& gradients, float* to, i64 stride) const {
        const int tokens = shared.work.tokens;
        const int channels = loader.channels();
        NO_UNROLL
        for (int first = 0; first < channels; first += TILE) {
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                const int row = top() + tile_row(e);
                const int column = first + tile_column(e);
                if (row < tokens && column < channels) to[row * stride + column] = gradients.tiles[0].v[e];
            }
            UNROLL
            for (int d = 1; d < DEEP; d++) {
                gradients.tiles[d - 1] = gradients.tiles[d];
            }
        }
    }

    // Whole gradients go out through the places of the queries and keys.
    DEVICE void write() {
        const SpanWork& work = shared.work;
        if (a.has_key_parts) {
            write_parts(dq, (float*)work.dq.address, a.dq.token_stride);
            write_parts(dk, (float*)work.dk.address, a.dk.token_stride);
            return;
        }
        if (a.normalize_qk) {
            dq.through_norms(shared.query_dots, shared.query, a.scale, shared.q, top());
            dk.through_norms(shared.key_dots, shared.reader, -1, shared.k, top());
        }
        sync_warp();
        dq.store(shared.q, top());
        dk.store(shared.k, top());
        sync_block();
        const auto write_rows = [&](const typename Plan::Keys& rows, const AnyFloats& to, const Tokens& tensor) {
            rows.template write<SPAN, THREADS>(own_thread(), (Input*)to.address, tensor.step(), work.tokens,
                                               loader.channels());
        };
        write_rows(shared.q, work.dq, a.dq);
        write_rows(shared.k, work.dk, a.dk);
    }

    DEVICE void run() {
        loader.start();
        if (const int t = own_thread(); t < SPAN) {
            shared.query_dots[t] = 0;
            shared.key_dots[t] = 0;
        }
        for (int head = 0; head < Products::uniform(shared.work.heads); head++) {
            if constexpr (DELTA) pass<false>(head);
            pass<true>(head);
            sync_block();
            if (shared.work.dlog_decay) write_decay_gradients(head);
        }
        loader.end();
        write();
    }
};

template <class Plan, class Products, class Loader>
DEVICE void span_block(const GatedArguments& a, typename Plan::Shared& shared, const Loader& loader) {
    FOR_EACH_BLOCK(index, a.span_jobs) {
        find_span_work<Plan>(a, index, shared.work);
        sync_block();
        if (Products::uniform(shared.work.tokens) > 0) SpanJob<Plan, Products, Loader>{a, shared, loader}.run();
        sync_block();
    }
}

}  // namespace xma
