// The shared memory of span_block.cuh's kernel, and how its pipeline is filled.
#pragma once
#include "gated/tiles.cuh"

namespace xma {

// A block's share of the tensors, from the span's first token and the block's first head. This lives in shared memory:
// the sums leave no registers for it, and a spill would wait behind the pipeline's loads.
struct SpanWork {
    const T *q, *k, *dv, *dy, *z, *state, *dstate;
    const TokenFactors* factors;
    float* dlog_decay;
    AnyFloats dq, dk;
    int tokens, heads, first_channel;
    // Whether there is no state before the span.
    int starts_empty;
};

// The kernel's template arguments. A stage has STEP values.
template <int TOKENS, int BLOCK_CHANNELS, int KEYS, int STAGE_VALUES, int BUFFERS, bool IS_DELTA> struct SpanPlan {
    static constexpr int SPAN = TOKENS;
    static constexpr int CHANNELS = BLOCK_CHANNELS;
    static constexpr int DEPTH = KEYS;
    static constexpr int STEP = STAGE_VALUES;
    static constexpr int STAGES = BUFFERS;
    static constexpr bool DELTA = IS_DELTA;
    static constexpr int BLOCKS = SPAN / TILE;
    static constexpr int KEY_PARTS = ceil_div(DEPTH, CHANNELS);

    using Keys = Panels<SPAN, CHANNELS>;

    struct Stage {
        // `x` is dv or dy.
        Panels<SPAN, STEP> x, z;
        Panels<STEP, CHANNELS> state, dstate;
        TokenFactors factors[SPAN];
    };

    struct Shared {
        // These become dq and dk.
        Keys q, k;
        Stage stages[STAGES];
        // The lower triangle of P or A.
        Stash<T, BLOCKS*(BLOCKS + 1) / 2> scores;
        // G, and the factors of a key that writes, of a query, and of a key that reads.
        float sums[SPAN], writer[SPAN], query[SPAN], reader[SPAN];
        // What each token reads less what it writes within the span, what it writes past the span, and each warp's
        // share of state · dstate.
        float within[SPAN], beyond[SPAN], through[BLOCKS];
        // Each row of dq and dk times its own query or key, when that was last taken.
        float query_dots[SPAN], key_dots[SPAN];
        SpanWork work;

        DEVICE Strided<T> score(int row, int column) const { return scores[row * (row + 1) / 2 + column]; }
    };
};

// A job is a span, some of one key's heads, and some of its channels. Its `tokens` are not positive if it is a gap.
template <class Plan> DEVICE SpanWork span_work(const GatedArguments& a, i64 index) {
    constexpr int SPAN = Plan::SPAN;
    const int heads = divide(a.q.readers, a.splits);
    const int entries = divide(a.heads, heads);
    const i64 span = divide(index, entries * Plan::KEY_PARTS);
    const int entry = (index - span * entries * Plan::KEY_PARTS) / Plan::KEY_PARTS;
    const int head = entry * heads;
    const int key_part = index % Plan::KEY_PARTS;
    const int channel = key_part * Plan::CHANNELS;
    const i64 sequence = a.sequences.offsets
                             ? entry_at(span, a.sequences.count, [&](i64 i) { return a.first_span<SPAN>(i); })
                             : divide(span, a.first_span<SPAN>(1));
    const Sequence whole = a.sequences[sequence];
    const i64 first = (span - a.first_span<SPAN>(sequence)) * SPAN;
    const Sequence s = {whole.batch, whole.start + first, lesser<i64>(SPAN, whole.length - first), whole.token + first};
    return {
        a.q.first<T>(s, head) + channel,
        a.k.first<T>(s, head) + channel,
        a.dv.first<T>(s, head),
        a.y.first<T>(s, head),
        a.z.first<T>(s, head),
        checkpoint_at<Plan::DEPTH>(a, a.checkpoints, span, head) + channel * TILE,
        checkpoint_at<Plan::DEPTH>(a, a.dcheckpoints, span, head) + channel * TILE,
        a.factors + s.token * a.heads + head,
        a.dlog_decay.data.address ? a.dlog_decay.first<float>(s, head * Plan::KEY_PARTS + key_part) : nullptr,
        a.dq.data + a.dq.index(s, entry) + channel,
        a.dk.data + a.dk.index(s, entry) + channel,
        (int)s.length,
        heads,
        channel,
        first == 0 && !a.state.address,
    };
}

// Hands out the stages of each pass of each head in turn.
template <class Plan, class Products> struct SpanLoader {
    using Stage = typename Plan::Stage;
    static constexpr int SPAN = Plan::SPAN;
    static constexpr int STEP = Plan::STEP;
    static constexpr int STAGES = Plan::STAGES;

    const GatedArguments& a;
    typename Plan::Shared& shared;
    // The next step to fetch, and the buffer of the next to use.
    int head = 0, step = 0, buffer = 0;

    DEVICE int steps() const { return ceil_div<int>(a.value, STEP); }
    DEVICE int channels() const { return lesser<int>(Plan::CHANNELS, a.key - shared.work.first_channel); }

    DEVICE void fetch_values(Panels<SPAN, STEP>& to, const T* from, const Tokens& tensor, int left) const {
        const T* rows = from + head * tensor.head_stride + left;
        to.template fetch<SPAN, THREADS>(0, own_thread(), rows, tensor.step(), shared.work.tokens, (int)a.value - left);
    }

    DEVICE void fetch_state(Panels<STEP, Plan::CHANNELS>& to, const T* from, int left) const {
        constexpr u32 BAND_PIECES = TILE * Plan::CHANNELS / 8;
        constexpr u32 PIECES = STEP / TILE * BAND_PIECES;
        const T* rows = checkpoint_at<Plan::DEPTH>(a, (void*)from, 0, head) + left * Plan::DEPTH;
        const u32 own = own_thread();
        UNROLL
        for (u32 first = 0; first < PIECES; first += THREADS) {
            if (PIECES % THREADS && first + own >= PIECES) break;
            const int top = (first + own) / BAND_PIECES * TILE;
            const u32 piece = (first + own) % BAND_PIECES;
            const int column = piece / TILE * 8;
            const bool has_column =
                Plan::DEPTH % Plan::CHANNELS == 0 || shared.work.first_channel + column < Plan::DEPTH;
            const bool exists = has_column && left + top < (int)a.value;
            start_copy(to.at(top + piece % TILE, column), rows + piece * 8 + top * Plan::DEPTH, exists ? 16 : 0);
        }
    }

    DEVICE void fetch(Stage& to) {
        const SpanWork& work = shared.work;
        if (head < work.heads) {
            const bool is_second_pass = Plan::DELTA && step >= steps();
            const int left = (is_second_pass ? step - steps() : step) * STEP;
            if (Plan::DELTA && !is_second_pass) {
                fetch_values(to.x, work.dv, a.dv, left);
            } else {
                fetch_values(to.x, work.dy, a.y, left);
                fetch_state(to.dstate, work.dstate, left);
            }
            // If a pass goes round the buffers exactly once, the second finds these where the first left them.
            if (!is_second_pass || steps() != STAGES) {
                fetch_values(to.z, work.z, a.z, left);
                fetch_state(to.state, work.state, left);
            }
            if (const int token = own_thread(); step == 0 && token < SPAN) {
                const TokenFactors* from = work.factors + token * a.heads + head;
                start_copy(Place<TokenFactors>(to.factors, token), from, token < work.tokens ? 16 : 0);
            }
        }
        commit_copies();
        const bool is_last = step + 1 == (Plan::DELTA ? 2 : 1) * steps();
        step = is_last ? 0 : step + 1;
        head += is_last;
    }

    DEVICE void start() {
        const SpanWork& work = shared.work;
        shared.q.template fetch<SPAN, THREADS>(0, own_thread(), work.q, a.q.step(), work.tokens, channels());
        shared.k.template fetch<SPAN, THREADS>(0, own_thread(), work.k, a.k.step(), work.tokens, channels());
        NO_UNROLL
        for (int stage = 0; stage < STAGES - 1; stage++) {
            fetch(shared.stages[stage]);
        }
    }

    DEVICE const Stage& next_stage() {
        await_copies<STAGES - 2>();
        Products::publish();
        sync_block();
        fetch(shared.stages[buffer == 0 ? STAGES - 1 : buffer - 1]);
        const Stage& stage = shared.stages[buffer];
        buffer = buffer == STAGES - 1 ? 0 : buffer + 1;
        return stage;
    }
};

}  // namespace xma
