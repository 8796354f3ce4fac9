// The two scans of group.cuh, which run side by side. A block takes one strip of one state, or of its gradient, and a
// warp 16 of its columns, as in scanner.cuh:
//
//   state  = exp(G[last]) · state  + Σ D[last][j] beta[j] k[j] v[j]ᵀ
//   dstate = exp(G[last]) · dstate + Σ exp(G[i]) scale · q[i] dy[i]ᵀ
#pragma once
#include "gated/group_feed.cuh"
#include "gated/strip_state.cuh"

namespace xma {

template <int DEPTH, int STAGES> struct GroupStates {
    static constexpr int DEEP = DEPTH / TILE;
    static constexpr int BLOCKS = GROUP_SPAN / TILE;

    Panels<GROUP_SPAN, DEPTH> keys[STAGES];
    StripValues values[STAGES];
    SpanGates gates[STAGES];
    // Each warp makes the tokens' weights for itself, which spares a barrier.
    float weights[WARPS][GROUP_SPAN];

    // Calls meanwhile() as the last products run.
    template <class Products, class Meanwhile>
    DEVICE void add_span(const GatedArguments& a, Accumulator (&state)[DEEP], int stage, bool is_reverse,
                         Meanwhile meanwhile) {
        const SpanGates& own = gates[stage];
        const float decay = own.decay();
        float* const own_weights = weights[warp()];
        Pack<float, GROUP_SPAN / WARP> made;
        UNROLL
        for (int i = 0; i < GROUP_SPAN / WARP; i++) {
            const int t = lane() * (GROUP_SPAN / WARP) + i;
            made.v[i] = is_reverse ? a.scale * own.from_start(t) : own.strength[t] * own.to_end(t);
        }
        ((decltype(made)*)own_weights)[lane()] = made;
        UNROLL
        for (int d = 0; d < DEEP; d++) {
            state[d] = tile_of([&](int e) { return state[d].v[e] * decay; });
        }
        sync_warp();
        // The second half is weighed while the first one's products run.
        Fragment<T> weighed[2][BLOCKS / 2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int i = 0; i < BLOCKS / 2; i++) {
                const int block = half * BLOCKS / 2 + i;
                const auto x = load_fragment<LEFT, true>(values[stage].tile(block * TILE, warp() * TILE));
                weighed[half][i] = to_fragment<T>(by_tokens(to_accumulator(x), own_weights, block));
            }
            Products::begin(state, weighed[half]);
            UNROLL
            for (int i = 0; i < BLOCKS / 2; i++) {
                Products::times_columns(state, weighed[half][i], keys[stage], (half * BLOCKS / 2 + i) * TILE);
            }
            Products::commit();
        }
        meanwhile();
        Products::await(state, weighed);
    }

    template <class Products, int SCAN, class Ring> DEVICE void scan(const GatedArguments& a, Ring& ring, i64 index) {
        using Plan = ScanPlan<SCAN, DEPTH, GROUP_STRIP, 1, GROUP_SPAN, false, false, false>;
        constexpr bool IS_REVERSE = SCAN == REVERSE;
        const ScanJob<Plan> job(a, index);
        const GroupStrip strip(a, job.head * GroupStrip::in_head(a) + job.strip);
        const int key_head = a.q.by_readers.quotient(job.head);
        const i64 first_span = a.first_span<GROUP_SPAN>(job.sequence);
        const int spans = Products::uniform(ceil_div<int>(job.s.length, GROUP_SPAN));
        // Only dstate needs the span that a scan ends on.
        const int turns = IS_REVERSE && a.dstate.address ? spans : spans - 1;
        const auto span_of = [&](int turn) { return IS_REVERSE ? spans - 1 - turn : turn; };
        const auto fetch = [&](int stage, int turn) {
            const int offset = span_of(turn) * GROUP_SPAN;
            const Sequence s = {job.s.batch, job.s.start + offset, lesser(GROUP_SPAN, (int)job.s.length - offset)};
            ring.feed.input(keys[stage], IS_REVERSE ? FEED_Q : FEED_K, s, key_head);
            ring.feed.input(values[stage], IS_REVERSE ? FEED_DY : FEED_V, s, strip.head, strip.left);
            ring.feed.whole(gates[stage], &strip.gates(a, first_span + span_of(turn)));
        };
        ring.start(turns, fetch);
        StripState<Plan> columns = {a, job, (int)warp() * TILE};
        columns.begin();
        NO_UNROLL
        for (int turn = 0; turn < spans; turn++) {
            Fragment<T> rounded[DEEP];
            round_all(rounded, columns.state);
            const auto save = [&] {
                T* const checkpoint = strip.checkpoint<DEPTH>(a, first_span + span_of(turn), IS_REVERSE);
                store_checkpoint(checkpoint + warp() * TILE * DEPTH, rounded);
            };
            if (turn == turns) {
                save();
                break;
            }
            ring.release();
            // With two stages the next one's copies cannot wait.
            if (STAGES == 2) ring.refill(turn, turns, fetch);
            add_span<Products>(a, columns.state, ring.await(), IS_REVERSE, [&] {
                save();
                if (STAGES > 2) ring.refill(turn, turns, fetch);
            });
        }
        columns.end();
    }

    template <class Products, class Feed> DEVICE void run(const GatedArguments& a, Feed& feed) {
        StageRing<STAGES, Feed> ring = {feed};
        FOR_EACH_BLOCK(index, a.span_jobs) {
            if (index % 2) {
                scan<Products, REVERSE>(a, ring, index / 2);
            } else {
                scan<Products, RESIDUALS>(a, ring, index / 2);
            }
            sync_block();
        }
    }
};

}  // namespace xma
