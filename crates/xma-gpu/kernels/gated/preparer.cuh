// The warps that feed a scan on the matrix cores; scan_block.cuh has the scheme.
#pragma once
#include "gated/prepare_chunk.cuh"

namespace xma {

// A scan's template arguments. The backward scans leave a checkpoint every SPAN tokens.
template <int KIND, int KEYS, int COLUMNS, int STAGE_CHUNKS, int CHECKPOINT_SPAN, bool IS_DELTA, bool NORMALIZES>
struct ScanPlan {
    static constexpr int SCAN = KIND;
    static constexpr int DEPTH = KEYS;
    static constexpr int STRIP = COLUMNS;
    static constexpr int CHUNKS = STAGE_CHUNKS;
    static constexpr int SPAN = CHECKPOINT_SPAN;
    static constexpr bool DELTA = IS_DELTA;
    static constexpr bool NORMALIZE = NORMALIZES;
    static constexpr int SCANNERS = STRIP / TILE;
    static constexpr int BUFFERS = 3;

    struct Rows {
        // The keys, and under them any queries.
        Panels<SCAN == RESIDUALS ? TILE : 2 * TILE, DEPTH> keys;
        // v; or dy, and under it z. The results take the place of the first.
        Panels<SCAN == REVERSE ? 2 * TILE : TILE, STRIP> values;
    };

    struct Notes {
        PreparedChunk prepared;
        // Each scanner's share of dw·z.
        float dstrength[SCANNERS][TILE];
    };

    struct Shared {
        Rows rows[BUFFERS][CHUNKS];
        Notes notes[BUFFERS][CHUNKS];
        PreparerScratch scratch[CHUNKS];
    };
};

// One strip of one head, over one segment of a sequence.
template <class Plan> struct ScanJob {
    // `state` counts sequences, segments and heads.
    i64 state, sequence, head;
    int segment, strip, offset;
    // Whether the strip is of a segment's transition, which is what the segment makes of the identity if v is 0.
    bool is_transition;
    Sequence s;

    static DEVICE int value_strips(const GatedArguments& a) { return ceil_div<int>(a.value, Plan::STRIP); }
    static DEVICE int strips(const GatedArguments& a) {
        return value_strips(a) + (Plan::DELTA && a.transitions ? ceil_div<int>(a.key, Plan::STRIP) : 0);
    }
    static DEVICE i64 count(const GatedArguments& a) { return a.sequences.count * a.segments * a.heads * strips(a); }

    DEVICE ScanJob(const GatedArguments& a, i64 index) : state(divide(index, strips(a))) {
        strip = index - state * strips(a);
        is_transition = strip >= value_strips(a);
        if (is_transition) strip -= value_strips(a);
        const i64 run = divide(state, a.heads);
        head = state - run * a.heads;
        sequence = divide(run, a.segments);
        segment = run - sequence * a.segments;
        const Sequence whole = a.sequences[sequence];
        const auto boundary = [&](int at) {
            return lesser(whole.length,
                          divide(ceil_div<i64>(whole.length, SEGMENT_GRAIN) * at, a.segments) * SEGMENT_GRAIN);
        };
        offset = boundary(segment);
        s = {whole.batch, whole.start + offset, boundary(segment + 1) - offset, whole.token + offset};
    }

    DEVICE int left() const { return strip * Plan::STRIP; }
    DEVICE int width(const GatedArguments& a) const { return is_transition ? a.key : a.value; }
    DEVICE int chunks() const { return ceil_div<i64>(s.length, TILE); }
    DEVICE int stages() const { return ceil_div(chunks(), Plan::CHUNKS); }
    // The first token of the chunk whose turn it is.
    DEVICE int first_token(int turn) const { return (Plan::SCAN == REVERSE ? chunks() - 1 - turn : turn) * TILE; }
};

// Takes chunk number `own` of every stage.
template <class Plan, class Products>
DEVICE void feed_scan(const GatedArguments& a, const ScanJob<Plan>& job, typename Plan::Shared& shared, int own) {
    constexpr int SCAN = Plan::SCAN;
    const Tokens& values = SCAN == REVERSE ? a.y : a.v;
    const Tokens& results = SCAN == OUTPUTS ? a.y : SCAN == RESIDUALS ? a.z : a.dv;
    const T* const q = a.q.first<T>(job.s, job.head);
    const T* const k = a.k.first<T>(job.s, job.head);
    const T* const x = values.first<T>(job.s, job.head) + job.left();
    const T* const z = SCAN == REVERSE ? a.z.first<T>(job.s, job.head) + job.left() : nullptr;
    const bool writes = !a.summarizes && (SCAN != RESIDUALS || Plan::DELTA);
    T* const out = writes ? results.first<T>(job.s, job.head) + job.left() : nullptr;
    const auto first_of = [&](const Tokens& gate, i64 head) {
        return gate.data.address ? gate.data + gate.index(job.s, head) : gate.data;
    };
    const AnyFloats log_decays = first_of(a.log_decay, job.head);
    const AnyFloats strengths = first_of(a.strength, job.head);
    const AnyFloats dstrengths = first_of(a.dstrength, job.head * job.value_strips(a) + job.strip);
    const int columns = job.is_transition ? 0 : (int)a.value - job.left();
    const int chunks = job.chunks();
    const auto tokens_from = [&](int first) { return lesser(TILE, (int)job.s.length - first); };

    const auto write = [&](const typename Plan::Rows& rows, const typename Plan::Notes& notes, int first) {
        T* to = out + (i64)first * results.step();
        rows.values.template write<TILE, WARP>(lane(), to, results.step(), tokens_from(first), columns);
        if (SCAN != REVERSE || !dstrengths.address || lane() >= tokens_from(first)) return;
        float sum = 0;
        UNROLL
        for (int scanner = 0; scanner < Plan::SCANNERS; scanner++) {
            if (scanner * TILE < columns) sum += notes.dstrength[scanner][lane()];
        }
        ((float*)dstrengths.address)[(first + lane()) * a.dstrength.token_stride] = sum;
    };

    // The gates are only loaded here. Nothing waits for them until the chunk is prepared.
    struct RawGates {
        u32 log_decay, strength;
    };
    const auto fetch = [&](typename Plan::Rows& rows, int first) {
        const auto fetch_rows = [&](auto& to, int top, const T* from, const Tokens& tensor, int width) {
            const T* start = from + (i64)first * tensor.step();
            to.template fetch<TILE, WARP>(top, lane(), start, tensor.step(), tokens_from(first), width);
        };
        fetch_rows(rows.keys, 0, k, a.k, a.key);
        if (SCAN != RESIDUALS) fetch_rows(rows.keys, TILE, q, a.q, SCAN == OUTPUTS && a.summarizes ? 0 : a.key);
        fetch_rows(rows.values, 0, x, values, columns);
        if (SCAN == REVERSE) fetch_rows(rows.values, TILE, z, a.z, a.summarizes ? 0 : columns);
        const int token = first + lesser(lane() % TILE, tokens_from(first) - 1);
        return RawGates{log_decays.address ? log_decays.bits(token * a.log_decay.token_stride) : 0,
                        strengths.address ? strengths.bits(token * a.strength.token_stride) : 0};
    };

    const auto prepare = [&](const typename Plan::Rows& rows, PreparedChunk& prepared, int first, RawGates gates) {
        const float log_decay = lane() % TILE < tokens_from(first) ? log_decays.value(gates.log_decay) : 0;
        const float strength = strengths.address ? strengths.value(gates.strength) : 1;
        const TokenFactors factors = prepare_chunk<SCAN, Plan::DEPTH, Plan::DELTA, Plan::NORMALIZE>(
            a, rows.keys, log_decay, strength, shared.scratch[own], prepared);
        if (SCAN == REVERSE && job.strip == 0 && lane() < tokens_from(first)) {
            a.factors[(job.s.token + first + lane()) * a.heads + job.head] = factors;
        }
    };

    RawGates gates = {};
    // `old` is the buffer of the stage before the scanners', and `next` that of the one after.
    for (int stage = -2, old = 0, next = 2; stage <= job.stages(); stage++) {
        const int turn = stage * Plan::CHUNKS + own;
        // First, since publishing also waits for the thread's stores.
        await_copies<0>();
        Products::publish();
        if (writes && stage > 0 && turn - Plan::CHUNKS < chunks) {
            write(shared.rows[old][own], shared.notes[old][own], job.first_token(turn - Plan::CHUNKS));
        }
        sync_warp();
        const RawGates arrived = gates;
        if (turn + 2 * Plan::CHUNKS < chunks)
            gates = fetch(shared.rows[old][own], job.first_token(turn + 2 * Plan::CHUNKS));
        commit_copies();
        if (stage >= -1 && turn + Plan::CHUNKS < chunks) {
            prepare(shared.rows[next][own], shared.notes[next][own].prepared, job.first_token(turn + Plan::CHUNKS),
                    arrived);
        }
        sync_block();
        next = old;
        old = old == Plan::BUFFERS - 1 ? 0 : old + 1;
    }
}

}  // namespace xma
