// dv, the gates' gradients, and what a span's own tokens add to dq and dk; group.cuh has the formulas. A block takes
// one span of a group's strips in turn, and then has a turn each for dq and dk. A warp takes 16 tokens as they write,
// so its tiles have a row for each j and a column for each i.
//
// dg[t] is the sum of all that is written before t and read from t on. Within the span that is a difference of sums
// over the rows and the columns of one rounded matrix, so it loses only f32's last bits.
#pragma once
#include "gated/group_feed.cuh"
#include "gated/row_gradients.cuh"

namespace xma {

template <int DEPTH, class Products> struct GroupValuesJob;

template <int DEPTH> struct GroupValues {
    static constexpr int BLOCKS = GROUP_SPAN / TILE;
    using Keys = Panels<GROUP_SPAN, DEPTH>;

    struct Stage {
        StripValues dy, v;
        Cores<GROUP_STRIP, DEPTH> dstate;

        // In the last two turns.
        DEVICE Keys& gradients() { return *(Keys*)this; }
    };

    // What a turn leaves for dg, which one warp makes in the next.
    struct DecayTerms {
        // What each token reads of each warp's writes.
        float read[BLOCKS][GROUP_SPAN];
        // What it reads of the state, less what it writes within the span; and what it writes past the span.
        float own[GROUP_SPAN], beyond[GROUP_SPAN];
        float through[BLOCKS];
    };

    Keys q, k;
    Stage stages[2];
    StripValues dv;
    // A triangle of scale · q·k, each tile transposed; and in the end of P.
    Stash<T, triangle(BLOCKS)> pairs;
    SpanGates gates[2];
    DecayTerms terms[2];
    float skip[2][GROUP_STRIP];
    GroupJob job;

    template <class Products, class Feed> DEVICE void run(const GatedArguments& a, Feed& feed) {
        StageRing<2, Feed> ring = {feed};
        job.each<Products>(a, [&] { GroupValuesJob<DEPTH, Products>{a, *this}.run(ring); });
    }
};

template <int DEPTH, class Products> struct GroupValuesJob {
    using Shared = GroupValues<DEPTH>;
    using Stage = typename Shared::Stage;
    using DecayTerms = typename Shared::DecayTerms;
    static constexpr int DEEP = DEPTH / TILE;
    static constexpr int ACROSS = GROUP_STRIP / TILE;
    static constexpr int BLOCKS = Shared::BLOCKS;
    // Readers are taken half a span at a time. Only the first half's writers have readers in both.
    static constexpr int HALF = BLOCKS / 2;

    const GatedArguments& a;
    Shared& shared;
    const int block = own_block<Products>();
    // P, transposed and not yet scaled: for the readers in a later half, and in the warp's own.
    Accumulator summed[2][HALF] = {};

    DEVICE int top() const { return block * TILE; }
    DEVICE int own_half() const { return block / HALF * HALF; }
    DEVICE Strided<T> pair(int readers) const { return shared.pairs[triangle(readers) + block]; }
    DEVICE GroupStrip strip_of(int turn) const { return GroupStrip(a, shared.job.first_strip + turn); }
    DEVICE Fragment<T> scaled(const Accumulator& x) const {
        return to_fragment<T>(tile_of([&](int e) { return x.v[e] * a.scale; }));
    }

    template <int N, class Rows> DEVICE void load_rows(Fragment<T> (&to)[N], const Rows& rows) const {
        UNROLL
        for (int i = 0; i < N; i++) {
            to[i] = load_fragment<LEFT, false>(rows.tile(top(), i * TILE));
        }
    }

    template <int M, int N, class Rows>
    static DEVICE void times_rows(Accumulator (&sums)[M], const Fragment<T> (&own)[N], const Rows& rows) {
        UNROLL
        for (int i = 0; i < N; i++) {
            Products::times_rows(sums, own[i], rows, i * TILE);
        }
    }

    static DEVICE void add_gradients(Accumulator (&dw)[ACROSS], const Fragment<T> (&weights)[HALF], const Stage& stage,
                                     int first) {
        UNROLL
        for (int i = 0; i < HALF; i++) {
            Products::times_columns(dw, weights[i], stage.dy, (first + i) * TILE);
        }
    }

    DEVICE void make_pairs() const {
        Fragment<T> keys[DEEP];
        load_rows(keys, shared.k);
        NO_UNROLL
        for (int first = own_half(); first < BLOCKS; first += HALF) {
            Accumulator products[HALF] = {};
            Products::begin(products, keys);
            times_rows(products, keys, shared.q.from_row(first * TILE));
            Products::commit();
            Products::await(products, keys);
            UNROLL
            for (int i = 0; i < HALF; i++) {
                if (first + i >= block) store_fragment(pair(first + i), scaled(products[i]));
            }
        }
        sync_warp();
    }

    // Takes v·dy for the readers in the warp's own half, or in the later one. It makes their weights in dw, and adds to
    // `written` what each token writes for them. There is no branch, so that the tiles' loads and products overlap.
    template <bool IS_OWN>
    DEVICE void weigh(const Accumulator (&scores)[HALF], const SpanGates& gates, Fragment<T> (&weights)[HALF],
                      Accumulator& written, DecayTerms& terms) {
        const int first = IS_OWN ? own_half() : HALF;
        const Fragment<T> ones = to_fragment<T>(tile_of([](int) { return 1.0f; }));
        RowNumbers sums, strengths;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            sums.v[r] = gates.sums[top() + lane_row(r)];
            strengths.v[r] = gates.strength[top() + lane_row(r)];
        }
        // Row i has the sums of tile i's columns.
        Accumulator read = {};
        UNROLL
        for (int i = 0; i < HALF; i++) {
            const Accumulator pairs = to_accumulator(load_fragment<LEFT, false>(pair(greater(first + i, block))));
            Accumulator weight, passed;
            UNROLL
            for (int e = 0; e < PER_LANE; e++) {
                const int reader = (first + i) * TILE + tile_column(e);
                const float free = fast_exp2(gates.sums[reader] - sums.v[which_row(e)]);
                const float decay = !IS_OWN || reader >= top() + tile_row(e) ? free : 0;
                const float score = scores[i].v[e] * strengths.v[which_row(e)];
                summed[IS_OWN][i].v[e] = fmaf(score, decay, summed[IS_OWN][i].v[e]);
                weight.v[e] = pairs.v[e] * decay;
                passed.v[e] = weight.v[e] * score;
            }
            weights[i] = to_fragment<T>(weight);
            const Fragment<T> rounded = to_fragment<T>(passed);
            multiply_add(written, rounded, ones);
            multiply_add(read, to_fragment<T>(tile_of([&](int e) { return tile_row(e) == i; })), transposed(rounded));
        }
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            if (tile_row(e) < HALF) terms.read[block][(first + tile_row(e)) * TILE + tile_column(e)] = read.v[e];
        }
    }

    DEVICE void take_strip(const Stage& stage, const SpanGates& gates, int turn) {
        DecayTerms& terms = shared.terms[turn % 2];
        Fragment<T> keys[DEEP], v[ACROSS];
        load_rows(keys, shared.k);
        load_rows(v, stage.v);
        Accumulator dw[ACROSS] = {};
        Accumulator scores[HALF] = {};
        Products::begin(dw, scores, keys, v);
        times_rows(dw, keys, stage.dstate);
        times_rows(scores, v, stage.dy.from_row(HALF * TILE));
        Products::commit();
        RowNumbers to_end;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            to_end.v[r] = gates.to_end(top() + lane_row(r));
        }
        Products::await(dw, scores, keys, v);
        UNROLL
        for (int i = 0; i < ACROSS; i++) {
            dw[i] = tile_of([&](int e) { return dw[i].v[e] * to_end.v[which_row(e)]; });
        }
        const RowNumbers beyond = row_dots(dw, [&](int i) { return v[i]; });
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const int t = top() + lane_row(r);
            if (!(lane() & ROW_MATES)) terms.beyond[t] = beyond.v[r] * gates.strength[t];
        }

        Fragment<T> weights[HALF];
        Accumulator written = {};
        if (block < HALF) {
            weigh<false>(scores, gates, weights, written, terms);
            Accumulator own_scores[HALF] = {};
            load_rows(v, stage.v);
            Products::begin(dw, own_scores, weights, v);
            add_gradients(dw, weights, stage, HALF);
            times_rows(own_scores, v, stage.dy);
            Products::commit();
            Products::await(dw, own_scores, weights, v);
            weigh<true>(own_scores, gates, weights, written, terms);
        } else {
            weigh<true>(scores, gates, weights, written, terms);
        }
        Products::begin(dw, weights);
        add_gradients(dw, weights, stage, own_half());
        Products::commit();
        UNROLL
        for (int e = 0; e < PER_LANE; e++) {
            const int t = top() + tile_row(e);
            if (tile_column(e) == 0) terms.own[t] = gates.reads[t] - written.v[e];
        }
        if (lane() == 0) terms.through[block] = gates.through[block] * gates.decay();
        Products::await(dw, weights);
        write_value_gradients(dw, stage, gates, turn);
    }

    DEVICE void write_value_gradients(const Accumulator (&dw)[ACROSS], const Stage& stage, const SpanGates& gates,
                                      int turn) const {
        const GroupJob& job = shared.job;
        const GroupStrip strip = strip_of(turn);
        Fragment<T> v[ACROSS];
        load_rows(v, stage.v);
        const RowNumbers dstrength = row_dots(dw, [&](int i) { return v[i]; });
        RowNumbers strengths;
        UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            const int t = top() + lane_row(r);
            strengths.v[r] = gates.strength[t];
            if (!a.dstrength.data.address || t >= job.s.length || lane() & ROW_MATES) continue;
            gate_gradients(a.dstrength, strip)[t * a.dstrength.token_stride] = dstrength.v[r];
        }
        UNROLL
        for (int i = 0; i < ACROSS; i++) {
            Accumulator dv = tile_of([&](int e) { return dw[i].v[e] * strengths.v[which_row(e)]; });
            if (a.skip.address) {
                const auto dy = load_fragment<LEFT, false>(stage.dy.tile(top(), i * TILE));
                dv = dv + by_tokens(to_accumulator(dy), shared.skip[turn % 2], i);
            }
            store_fragment(shared.dv.tile(top(), i * TILE), to_fragment<T>(dv));
        }
        job.write(shared.dv, top(), a.dv, strip.head, strip.left, a.value);
    }

    // They have an entry for each strip, and are contiguous.
    DEVICE float* gate_gradients(const Tokens& tensor, const GroupStrip& strip) const {
        return (float*)tensor.data.address + shared.job.s.token * tensor.token_stride + strip.number;
    }

    // The sums of dy · v down 16 of the strip's columns.
    DEVICE void write_skip_terms(const Stage& stage, int turn, int left) const {
        Accumulator products = {};
        UNROLL
        for (int first = 0; first < GROUP_SPAN; first += TILE) {
            const auto dy = load_fragment<LEFT, true>(stage.dy.tile(first, left));
            multiply_add(products, dy, load_fragment<RIGHT, true>(stage.v.tile(first, left)));
        }
        const GroupStrip strip = strip_of(turn);
        float* const terms = a.skip_terms + (shared.job.span * a.heads + strip.head) * a.value;
        each_on_diagonal(products, [&](int row, float sum) {
            if (strip.left + left + row < a.value) terms[strip.left + left + row] = sum;
        });
    }

    // dg[t] = Σ within[i] for i ≥ t, + Σ beyond[j] for j < t, + what passes through the whole span.
    DEVICE void write_decay_gradients(int turn) const {
        constexpr int ROUNDS = GROUP_SPAN / WARP;
        const DecayTerms& terms = shared.terms[turn % 2];
        PrefixSum passed[ROUNDS];
        float all = lane() < BLOCKS ? terms.through[lane()] : 0;
        UNROLL
        for (int i = 0; i < ROUNDS; i++) {
            const int t = i * WARP + lane();
            float within = terms.own[t];
            UNROLL
            for (int writers = 0; writers < (i < ROUNDS / 2 ? HALF : BLOCKS); writers++) {
                within += terms.read[writers][t];
            }
            all += within;
            passed[i] = prefix_sum<WARP>(terms.beyond[t] - within);
        }
        all = sum_over<WARP>(all);
        float* const dg = gate_gradients(a.dlog_decay, strip_of(turn));
        if (lane() == 0) dg[0] = shared.job.starts_empty ? 0 : all;
        UNROLL
        for (int i = 0; i < ROUNDS; i++) {
            const int t = i * WARP + lane() + 1;
            if (t < shared.job.s.length) dg[t * a.dlog_decay.token_stride] = all + passed[i].inclusive;
            all += passed[i].total;
        }
    }

    // Adds P times `rows`, or its transpose, to what the states gave.
    template <bool IS_COLUMN>
    DEVICE void finish(Stage& stage, const typename Shared::Keys& rows, const Tokens& to) const {
        RowGradients<DEPTH> gradients;
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            gradients.tiles[d] = to_accumulator(load_fragment<LEFT, false>(stage.gradients().tile(top(), d * TILE)));
        }
        gradients.template add_scores<Products, IS_COLUMN>(shared.pairs, block, rows);
        sync_warp();
        gradients.store(stage.gradients(), top());
        shared.job.write(stage.gradients(), top(), to, shared.job.entry, 0, a.key);
    }

    template <class Ring> DEVICE void run(Ring& ring) {
        const GroupJob& job = shared.job;
        const int strips = Products::uniform(job.strips);
        const auto fetch = [&](int place, int turn) {
            Stage& stage = shared.stages[place];
            if (turn >= strips)
                return ring.feed.rows(stage.gradients(), turn == strips ? a.dq : a.dk, job.s, job.entry, 0, a.key);
            if (!ring.feed.takes_part(job.s)) return;
            const GroupStrip strip = strip_of(turn);
            ring.feed.input(stage.dy, FEED_DY, job.s, strip.head, strip.left);
            ring.feed.input(stage.v, FEED_V, job.s, strip.head, strip.left);
            ring.feed.whole(stage.dstate, strip.checkpoint<DEPTH>(a, job.span, true));
            ring.feed.whole(shared.gates[place], &strip.gates(a, job.span));
            if (turn > 0) return;
            ring.feed.input(shared.q, FEED_Q, job.s, job.key_head);
            ring.feed.input(shared.k, FEED_K, job.s, job.key_head);
        };
        // The warps with the shortest rows take the chores.
        const bool makes_decay_gradients = block == BLOCKS - 1 && a.dlog_decay.data.address;
        const int skip_column = THREADS - 1 - own_thread();
        const bool moves_skip = a.skip.address && skip_column < GROUP_STRIP;
        const auto load_skip = [&](int turn) {
            const GroupStrip strip = strip_of(lesser(turn, strips - 1));
            return a.skip_at(strip.head, strip.left + skip_column);
        };
        ring.start(strips + 2, fetch);
        if (moves_skip) shared.skip[0][skip_column] = load_skip(0);
        NO_UNROLL
        for (int turn = 0; turn < strips; turn++) {
            const int place = ring.take(turn, strips + 2, fetch);
            if (turn == 0) make_pairs();
            take_strip(shared.stages[place], shared.gates[place], turn);
            if (block >= HALF && a.skip_terms) write_skip_terms(shared.stages[place], turn, (block - HALF) * TILE);
            if (makes_decay_gradients && turn > 0) write_decay_gradients(turn - 1);
            if (moves_skip) shared.skip[(turn + 1) % 2][skip_column] = load_skip(turn + 1);
        }
        UNROLL
        for (int i = 0; i < HALF; i++) {
            if (block < HALF) store_fragment(pair(HALF + i), transposed(scaled(summed[0][i])));
            if (own_half() + i >= block) store_fragment(pair(own_half() + i), transposed(scaled(summed[1][i])));
        }
        finish<false>(shared.stages[ring.take(strips, strips + 2, fetch)], shared.k, a.dq);
        if (makes_decay_gradients) write_decay_gradients(strips - 1);
        finish<true>(shared.stages[ring.take(strips + 1, strips + 2, fetch)], shared.q, a.dk);
    }
};

}  // namespace xma
