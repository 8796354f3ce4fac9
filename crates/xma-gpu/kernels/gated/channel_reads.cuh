// What each chunk of a span reads of the state before it and of the gradient after it; channels.cuh has the scheme.
// With the tokens' factors for the norms, the scale and beta:
//
//   in reverse     by_z[j]  = dstate z[j]      A[i][j] = −dv[i]·z[j], for j < i
//   then forward   by_dy[i] = state dy[i]      P[i][j] =  dy[i]·z[j], for j ≤ i
//                  by_dv[i] = −state dv[i]     overlap = Σ state ⊙ dstate over the values, between two chunks
//
// Both sweeps start from the scans' checkpoints. The first parks its dstate in the middle of each pair of chunks, for
// the overlap there. Values past VALUES take further sweeps, which add to the results.
#pragma once
#include "gated/channels.cuh"

namespace xma {

template <int KEYS, int BLOCK_CHANNELS, int SWEEP_VALUES, int BUFFERS, bool IS_DELTA> struct ReadsPlan {
    static constexpr int DEPTH = KEYS;
    static constexpr int CHANNELS = BLOCK_CHANNELS;
    static constexpr int VALUES = SWEEP_VALUES;
    static constexpr int STAGES = BUFFERS;
    static constexpr bool DELTA = IS_DELTA;
    using Record = ChunkRecord<DEPTH, DELTA>;
    // z, dy and dv.
    using Rows = Panels<(2 + DELTA) * TILE, VALUES>;

    struct Stage {
        // In reverse the queries and any readers, and forward the writers.
        Cores<TILE, CHANNELS> keys[1 + DELTA];
        float decays[CHANNELS];
        TokenFactors factors[TILE];
    };

    struct Shared {
        Rows rows[STAGES];
        Stage stages[STAGES];
        Stash<T, VALUES / TILE> parked[CHANNEL_SPAN / TILE / 2][CHANNELS / TILE];
        ChannelWork<Record> work;
    };
};

template <class Plan, class Products> struct ReadsSweeps {
    using Rows = typename Plan::Rows;
    using Stage = typename Plan::Stage;
    using Record = typename Plan::Record;
    // The first rows of each.
    enum { Z = 0, DY = TILE, DV = 2 * TILE };
    static constexpr int WIDE = Plan::VALUES / TILE;
    static constexpr bool DELTA = Plan::DELTA;

    const GatedArguments& a;
    typename Plan::Shared& shared;
    // The block's first channel, and the sweeps' first value.
    int channel, left;
    const ChannelWork<Record>& work = shared.work;
    const int chunks = Products::uniform(ceil_div(work.tokens, TILE));
    const int own = Products::uniform(warp());
    Accumulator state[WIDE];
    Fragment<T> rounded[WIDE];

    DEVICE int own_channel() const { return channel + own * TILE; }
    DEVICE int chunk_at(int turn) const { return turn < chunks ? chunks - 1 - turn : turn - chunks; }

    // Nothing waits for it until `take_checkpoint`.
    DEVICE void load_checkpoint(Fragment<T> (&to)[WIDE], void* checkpoints) const {
        const T* rows = checkpoint_at<Plan::DEPTH>(a, checkpoints, work.span, work.head) + left * Plan::DEPTH;
        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            const auto from = ((const Cores<TILE, Plan::DEPTH>*)rows)[tile].tile(0, own_channel());
            to[tile] = left + tile * TILE < (int)a.value ? load_fragment_anywhere(from) : Fragment<T>{};
        }
    }

    DEVICE void take_checkpoint(const Fragment<T> (&from)[WIDE]) {
        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            state[tile] = to_accumulator(transposed(from[tile]));
        }
    }

    DEVICE void fetch(int buffer, int turn) const {
        if (turn >= 2 * chunks) return;
        const u32 mover = own_thread();
        const int chunk = chunk_at(turn);
        const int tokens = work.tokens_in(chunk);
        const auto fetch_rows = [&](int top, const Input* from, const Tokens& tensor) {
            const Input* first = row_after(from + left, chunk * TILE, tensor.step());
            shared.rows[buffer].template fetch<TILE, THREADS>(top, mover, first, tensor.step(), tokens,
                                                              (int)a.value - left);
        };
        fetch_rows(Z, work.z, a.residuals_of(work.head));
        fetch_rows(DY, work.dy, a.y);
        if (DELTA) fetch_rows(DV, work.dv, a.dv);

        Stage& to = shared.stages[buffer];
        const Record& record = work.prepared[chunk * (u32)a.heads];
        const auto fetch_keys = [&](int place, int which) {
            to.keys[place].template fetch<Plan::DEPTH, THREADS>(mover, record.tile(which, channel).corner.get());
        };
        fetch_keys(0, turn < chunks ? Record::QUERIES : Record::WRITERS);
        if (DELTA && turn < chunks) fetch_keys(DELTA, Record::READERS);
        fetch_bytes<THREADS>(to.decays, record.decays + channel, sizeof(to.decays), mover);
        if (mover < TILE) {
            const TokenFactors* from = work.factors + chunk * TILE + mover;
            start_copy(Place<TokenFactors>(to.factors, mover), from, mover < tokens ? 16 : 0);
        }
    }

    // What a row of z, dy or dv is scaled by.
    static DEVICE float factor(const Stage& stage, int top, int token) {
        const TokenFactors& of = stage.factors[token];
        return top == Z ? of.key * of.strength : top == DY ? of.query : -of.key;
    }

    static DEVICE Accumulator scaled(const Stage& stage, int top, const Accumulator& tile) {
        return tile_of([&](int e) { return tile.v[e] * factor(stage, top, tile_column(e)); });
    }

    template <class Tile> DEVICE void leave(const Tile& to, Accumulator tile) const {
        if (left > 0) {
            const Accumulator before = to_accumulator(load_fragment_anywhere(to));
            tile = tile_of([&](int e) { return tile.v[e] + before.v[e]; });
            sync_warp();
        }
        store_fragment_anywhere(to, to_fragment<T>(tile));
    }

    // P, or A.
    DEVICE void leave_pairs(const Rows& rows, const Stage& stage, int top, const Record& results) const {
        Accumulator scores = {};
        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            multiply_add(scores, load_fragment<LEFT, false>(rows.tile(top, tile * TILE)),
                         load_fragment<RIGHT, false>(rows.tile(Z, tile * TILE)));
        }
        scores = scaled(stage, Z, scores);
        const auto weighed = [&](int e) {
            return tile_column(e) < tile_row(e) + (top == DY) ? scores.v[e] * factor(stage, top, tile_row(e)) : 0;
        };
        leave(results.pairs.tile(top == DV ? TILE : 0, 0), tile_of(weighed));
    }

    DEVICE void round_state() {
        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            rounded[tile] = to_fragment<T>(state[tile]);
        }
    }

    // The state is that after the first chunk of the pair.
    DEVICE void leave_overlap(int pair) {
        Accumulator products[2] = {};
        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            multiply_add(products[tile % 2], rounded[tile],
                         load_fragment<RIGHT, false>(shared.parked[pair][own][tile]));
        }
        float* to = work.reads[2 * pair * (u32)a.heads].overlaps + own_channel();
        each_on_diagonal(tile_of([&](int e) { return products[0].v[e] + products[1].v[e]; }),
                         [&](int row, float sum) { to[row] = left > 0 ? to[row] + sum : sum; });
    }

    template <bool IS_REVERSE> DEVICE void sweep_chunk(int buffer, int chunk) {
        constexpr int FIRST_READ = IS_REVERSE ? Z : DY;
        constexpr int READS = IS_REVERSE ? 1 : 1 + DELTA;
        constexpr int FIRST_UPDATE = IS_REVERSE ? DY : Z;
        constexpr int UPDATES = IS_REVERSE ? 1 + DELTA : 1;
        const Rows& rows = shared.rows[buffer];
        const Stage& stage = shared.stages[buffer];
        const Record& results = work.reads[chunk * (u32)a.heads];

        round_state();
        if (IS_REVERSE && chunk % 2 == 0) {
            UNROLL
            for (int tile = 0; tile < WIDE; tile++) {
                store_fragment(shared.parked[chunk / 2][own][tile], rounded[tile]);
            }
        }
        if (!IS_REVERSE && chunk % 2 == 1) leave_overlap(chunk / 2);
        Accumulator reads[READS] = {};
        Products::begin(reads, rounded);
        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            Products::times_rows(reads, rounded[tile], rows.from_row(FIRST_READ), tile * TILE);
        }
        Products::commit();

        UNROLL
        for (int tile = 0; tile < WIDE; tile++) {
            state[tile] = tile_of([&](int e) { return state[tile].v[e] * stage.decays[own * TILE + tile_row(e)]; });
        }
        Fragment<T> keys[UPDATES];
        UNROLL
        for (int i = 0; i < UPDATES; i++) {
            const Accumulator unscaled = to_accumulator(load_fragment<LEFT, true>(stage.keys[i].tile(0, own * TILE)));
            keys[i] = to_fragment<T>(scaled(stage, FIRST_UPDATE + i * TILE, unscaled));
        }
        Products::await(reads, rounded);
        Products::begin(state, keys);
        UNROLL
        for (int i = 0; i < UPDATES; i++) {
            Products::times_columns(state, keys[i], rows, FIRST_UPDATE + i * TILE);
        }
        Products::commit();

        UNROLL
        for (int i = 0; i < READS; i++) {
            const int top = FIRST_READ + i * TILE;
            leave(results.tile(top / TILE, own_channel()), scaled(stage, top, reads[i]));
        }
        Products::await(state, keys);
        // Not the first warp, which has more to fetch.
        if ((DELTA || !IS_REVERSE) && channel == 0 && own == WARPS - 1)
            leave_pairs(rows, stage, IS_REVERSE ? DV : DY, results);
    }

    DEVICE void run() {
        Fragment<T> checkpoints[2][WIDE];
        load_checkpoint(checkpoints[0], a.dcheckpoints);
        const auto pipeline = chunk_pipeline<Plan::STAGES>([&](int buffer, u32 turn) { fetch(buffer, turn); });
        load_checkpoint(checkpoints[1], a.checkpoints);
        take_checkpoint(checkpoints[0]);
        NO_UNROLL
        for (int turn = 0; turn < chunks; turn++) {
            sweep_chunk<true>(pipeline.template buffer_of<Products>(turn), chunk_at(turn));
        }
        take_checkpoint(checkpoints[1]);
        NO_UNROLL
        for (int turn = chunks; turn < 2 * chunks; turn++) {
            sweep_chunk<false>(pipeline.template buffer_of<Products>(turn), chunk_at(turn));
        }
        if (chunks % 2) {
            round_state();
            leave_overlap(chunks / 2);
        }
    }
};

template <class Plan, class Products> DEVICE void reads_block(const GatedArguments& a, typename Plan::Shared& shared) {
    constexpr int PARTS = Plan::DEPTH / Plan::CHANNELS;
    FOR_EACH_BLOCK(index, a.span_jobs * PARTS) {
        shared.work.find(a, index / PARTS);
        const int values = Products::uniform(shared.work.has_chunk(0) ? a.value : 0);
        NO_UNROLL
        for (int left = 0; left < values; left += Plan::VALUES) {
            if (left > 0) sync_block();
            ReadsSweeps<Plan, Products>{a, shared, (int)(index % PARTS * Plan::CHANNELS), left}.run();
        }
        sync_block();
    }
}

}  // namespace xma
