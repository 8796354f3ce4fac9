// The shared memory of span_block.cuh's kernel, and how its pipeline is filled.
#pragma once
#include "gated/tiles.cuh"

namespace xma {

// The tensors that are streamed along the values' axis.
enum { SPAN_DV, SPAN_DY, SPAN_Z };

// A block's share of the tensors, from the span's first token and the block's first head. This lives in shared memory:
// the sums leave no registers for it, and a spill would wait behind the pipeline's loads.
struct SpanWork {
    const Input *q, *k, *dv, *dy;
    const T *state, *dstate;
    const TokenFactors* factors;
    float* dlog_decay;
    AnyFloats dq, dk;
    int tokens, heads, first_channel;
    // The same place, as indices.
    int batch, start, head, key_head;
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
    using Values = Panels<SPAN, STEP>;
    using State = Cores<STEP, CHANNELS>;

    struct Stage {
        // `x` is dv or dy.
        Values x, z;
        State state, dstate;
        TokenFactors factors[SPAN];
    };

    struct Shared {
        // These become dq and dk.
        Keys q, k;
        Stage stages[STAGES];
        // The lower triangle of P or A.
        Stash<T, triangle(BLOCKS)> scores;
        // G, and the factors of a key that writes, of a query, and of a key that reads.
        float sums[SPAN], writer[SPAN], query[SPAN], reader[SPAN];
        // What each token reads less what it writes within the span, what it writes past the span, and each warp's
        // share of state · dstate.
        float within[SPAN], beyond[SPAN], through[BLOCKS];
        // Each row of dq and dk times its own query or key, when that was last taken.
        float query_dots[SPAN], key_dots[SPAN];
        SpanWork work;
        // For a loader that has any.
        u64 barriers[STAGES + 1];

        DEVICE Strided<T> score(int row, int column) const { return scores[triangle(row) + column]; }
    };
};

// A job is a span, some of one key's heads, and some of its channels. Its `tokens` are not positive if it is a gap.
template <class Plan> DEVICE void find_span_work(const GatedArguments& a, i64 index, SpanWork& work) {
    constexpr int SPAN = Plan::SPAN;
    const int heads = divide(a.q.readers, a.splits);
    const int entries = divide(a.heads, heads);
    const i64 span = divide(index, entries * Plan::KEY_PARTS);
    const int entry = (index - span * entries * Plan::KEY_PARTS) / Plan::KEY_PARTS;
    const int head = entry * heads;
    const int key_part = index % Plan::KEY_PARTS;
    const int channel = key_part * Plan::CHANNELS;
    const SpanPlace place = a.find_span<SPAN>(span);
    const Sequence& s = place.s;
    const auto find_numbers = [&] {
        work.tokens = s.length;
        work.heads = heads;
        work.first_channel = channel;
        work.batch = s.batch;
        work.start = s.start;
        work.head = head;
        work.key_head = a.q.by_readers.quotient(head);
        work.starts_empty = place.offset == 0 && !a.state.address;
    };
    const auto find_scratch = [&] {
        work.state = checkpoint_at<Plan::DEPTH>(a, a.checkpoints, span, head) + channel * 8;
        work.dstate = checkpoint_at<Plan::DEPTH>(a, a.dcheckpoints, span, head) + channel * 8;
        work.factors = a.factors_of(head) + s.token;
    };
    const auto find_decay_gradients = [&] {
        const i64 part = head * Plan::KEY_PARTS + key_part;
        work.dlog_decay = a.dlog_decay.data.address ? a.dlog_decay.first<float>(s, part) : nullptr;
    };
    share_out([&] { work.q = a.q.first<Input>(s, head) + channel; },
              [&] { work.k = a.k.first<Input>(s, head) + channel; }, [&] { work.dv = a.dv.first<Input>(s, head); },
              [&] { work.dy = a.y.first<Input>(s, head); }, find_numbers, find_scratch, find_decay_gradients,
              [&] { work.dq = a.dq.data + a.dq.index(s, entry) + channel; },
              [&] { work.dk = a.dk.data + a.dk.index(s, entry) + channel; });
}

// Hands out the stages of each pass of each head in turn.
template <class Plan> struct SpanLoader {
    using Stage = typename Plan::Stage;
    static constexpr int SPAN = Plan::SPAN;
    static constexpr int STEP = Plan::STEP;
    static constexpr int STAGES = Plan::STAGES;

    // All the block's threads make these.
    struct Copies {
        const GatedArguments& a;
        const SpanWork& work;

        DEVICE void values(typename Plan::Values& to, int which, int head, int left) const {
            const Tokens& tensor = which == SPAN_DV ? a.dv : which == SPAN_DY ? a.y : a.residuals_of(work.head + head);
            const Input* rows = which == SPAN_Z ? tensor.first<Input>({work.batch, work.start}, work.head + head)
                                                : (which == SPAN_DV ? work.dv : work.dy) + head * tensor.head_stride;
            to.template fetch<SPAN, THREADS>(0, own_thread(), rows + left, tensor.step(), work.tokens,
                                             (int)a.value - left);
        }

        DEVICE void state(typename Plan::State& to, const T* from, int left) const {
            const int columns = Plan::DEPTH % Plan::CHANNELS ? Plan::DEPTH - work.first_channel : Plan::CHANNELS;
            to.template fetch<Plan::DEPTH, THREADS>(own_thread(), from, (int)a.value - left, columns);
        }

        DEVICE void factors(TokenFactors* to, const TokenFactors* from) const {
            const int token = own_thread();
            if (token < SPAN) start_copy(Place<TokenFactors>(to, token), from + token, token < work.tokens ? 16 : 0);
        }
    };

    const GatedArguments& a;
    typename Plan::Shared& shared;
    // The next step to fetch, and the buffer of the next to use.
    int head = 0, step = 0, buffer = 0;

    DEVICE int steps() const { return ceil_div<int>(a.value, STEP); }
    DEVICE int channels() const { return lesser<int>(Plan::CHANNELS, a.key - shared.work.first_channel); }

    template <class AnyCopies> DEVICE void copy_step(Stage& to, AnyCopies& copies) const {
        const SpanWork& work = shared.work;
        if (head >= work.heads) return;
        const bool is_second_pass = Plan::DELTA && step >= steps();
        const int left = (is_second_pass ? step - steps() : step) * STEP;
        const auto from_checkpoint = [&](const T* first) {
            return checkpoint_at<Plan::DEPTH>(a, (void*)first, 0, head) + left * Plan::DEPTH;
        };
        if (step == 0) copies.factors(to.factors, work.factors + (a.factors_of(head) - a.factors));
        if (Plan::DELTA && !is_second_pass) {
            copies.values(to.x, SPAN_DV, head, left);
        } else {
            copies.values(to.x, SPAN_DY, head, left);
            copies.state(to.dstate, from_checkpoint(work.dstate), left);
        }
        // If a pass goes round the buffers exactly once, the second finds these where the first left them.
        if (!is_second_pass || steps() != STAGES) {
            copies.values(to.z, SPAN_Z, head, left);
            copies.state(to.state, from_checkpoint(work.state), left);
        }
    }

    DEVICE void advance() {
        const bool is_last = step + 1 == (Plan::DELTA ? 2 : 1) * steps();
        step = is_last ? 0 : step + 1;
        head += is_last;
    }

    DEVICE void fill(int into) {
        const Copies copies = {a, shared.work};
        copy_step(shared.stages[into], copies);
        commit_copies();
        advance();
    }

    DEVICE const Stage& take_stage() {
        const Stage& stage = shared.stages[buffer];
        buffer = buffer == STAGES - 1 ? 0 : buffer + 1;
        return stage;
    }

    DEVICE void start() {
        const SpanWork& work = shared.work;
        shared.q.template fetch<SPAN, THREADS>(0, own_thread(), work.q, a.q.step(), work.tokens, channels());
        shared.k.template fetch<SPAN, THREADS>(0, own_thread(), work.k, a.k.step(), work.tokens, channels());
        NO_UNROLL
        for (int stage = 0; stage < STAGES - 1; stage++) {
            fill(stage);
        }
    }

    // It has a barrier, and takes the stage's first value and whether it is the job's first.
    DEVICE const Stage& next_stage(int, bool) {
        await_copies<STAGES - 2>();
        sync_block();
        fill(buffer == 0 ? STAGES - 1 : buffer - 1);
        return take_stage();
    }

    // The queries and keys came with the first stage.
    DEVICE void await_keys() const {}
    DEVICE void end() const {}
};

}  // namespace xma
